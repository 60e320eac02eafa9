// Each query's terms, which the kernels of the queries' gradient work out first.
#pragma once

#include "../common/precise_output.cuh"
#include "gradients.cuh"

namespace jax_gqa::portable {

constexpr int kRowsOfLane = kSquares * kLaneRows;

// A lane's part of sum(dO * O).
JAX_GQA_INLINE float partial_delta(const BackwardParams& params, const Work& work, int member,
                                   int query) {
  float sum = 0;
  JAX_GQA_UNROLL
  for (int first = 0; first < kValueDim; first += 4 * kCopyElements) {
    const auto read = [&](const Strided& array) {
      return work.query_lines(array, member, params.problem.value_dim)
          .vector(query, first + place_in_quad() * kCopyElements);
    };
    sum += delta_of_vector(read(params.output_grad), read(params.output),
                           kFloat32 ? uint4{} : read(params.low_bits));
  }
  return sum;
}

// Stores the terms of a query, for the other kernels.
JAX_GQA_INLINE void hand_on(const BackwardParams& params, i64 flat_query, const QueryTerms& terms,
                            float delta) {
  params.terms[flat_query] = terms;
  if (params.delta) params.delta[flat_query] = terms.offset == minus_infinity() ? 0 : delta;
}

// The whole wave finds those of its rows, and hands them on.
JAX_GQA_INLINE void find_terms(const BackwardParams& params, const Work& work, int member,
                               QueryTerms (&terms)[kRowsOfLane]) {
  const Problem& problem = params.problem;
  const auto row = [&](int i) { return work.row(i / kLaneRows, i % kLaneRows); };
  // All loads come before any store, so that they are in flight together.
  float deltas[kRowsOfLane];
  JAX_GQA_UNROLL
  for (int i = 0; i < kRowsOfLane; ++i) {
    const i64 flat_query = work.flat_query(member, smaller(row(i), problem.queries - 1));
    deltas[i] = quad_sum(partial_delta(params, work, member, row(i))) -
                (params.lse_grad ? __ldg(params.lse_grad + flat_query) : 0);
    terms[i] = terms_of(work, flat_query, deltas[i]);
  }
  JAX_GQA_UNROLL
  for (int i = 0; i < kRowsOfLane; ++i) {
    if (row(i) >= problem.queries) {
      terms[i] = {0, minus_infinity(), 0};
    } else if (leads_quad()) {
      hand_on(params, work.flat_query(member, row(i)), terms[i], deltas[i]);
    }
  }
}

}  // namespace jax_gqa::portable
