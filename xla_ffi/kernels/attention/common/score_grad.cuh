// The end of both families' score_grad kernels.
#pragma once

#include "block_info.cuh"
#include "dropout.cuh"

namespace jax_gqa {

// A traced rescale may differ among the heads of a sum, so it goes into each term.
JAX_GQA_INLINE float term_of_sum(const Problem& problem, u32 flat_kv_head, float grad) {
  return kTracedDropout ? grad * dropout_of(problem, flat_kv_head).rescale : grad;
}

// Writes a wave's sums of dS [key, query] to a slice of `result`, adding up the queries if that has
// one row.
JAX_GQA_INLINE void write_score_grads(const Problem& problem, const Broadcast& result, u32 slice,
                                      int first_key, int first_query, Scores& sums) {
  const float rescale = kTracedDropout ? 1 : problem.dropout.rescale;
  if (result.rows == 1) {
    float totals[kLaneRows] = {};
    sums.for_each([&](float& sum, int, int half, int) { totals[half] += sum; });
    JAX_GQA_UNROLL
    for (int half = 0; half < kLaneRows; ++half) {
      const float total = quad_sum(totals[half]) * rescale;
      const int key = first_key + fragment_row(half);
      if (leads_quad() && key < result.columns) result.slice<float>(slice)[key] = total;
    }
    return;
  }
  // A thread's entries lie at constant steps from its first.
  const int query = first_query + fragment_column(0), key = first_key + fragment_row(0);
  const i64 first = result.slice_start(slice) + i64(query) * result.columns + key;
  char* corner = static_cast<char*>(result.data) + first * bytes_of(kBias);
  sums.for_each([&](float& sum, int group, int half, int odd) {
    const int down = fragment_column(group) - fragment_column(0) + odd;
    const int across = fragment_row(half) - fragment_row(0);
    if ((down < result.rows - query) & (across < result.columns - key))
      store_float<kBias>(corner, u64(down) * u32(result.columns) + across, sum * rescale);
  });
}

}  // namespace jax_gqa
