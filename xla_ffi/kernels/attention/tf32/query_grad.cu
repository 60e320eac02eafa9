// The queries' gradient in TF32 on Hopper. Rows are one head's queries. It also leaves each query's
// terms for key_grad.cu.
#include "../portable/query_terms.cuh"
#include "gradients.cuh"

namespace jax_gqa::tf32 {

// A query's share of the scale's gradient, short of dropout's rescale.
JAX_GQA_INLINE float scale_grad_of(const Lines& queries, int query, Sums& sums, int half) {
  float part = 0;
  for_each_vector(sums, half, [&](int channel, float4 x) {
    const uint4 y = queries.vector(query, channel);
    part += x.x * __uint_as_float(y.x) + x.y * __uint_as_float(y.y) + x.z * __uint_as_float(y.z) +
            x.w * __uint_as_float(y.w);
  });
  return quad_sum(part);
}

JAX_GQA_KERNEL(kThreads, 1) jax_gqa_tf32_query_grad(JAX_GQA_PARAMS BackwardParams params) {
  run_pass(params, [&](Consumer& consumer, const Work& work, Range members) {
    const Problem& problem = params.problem;
    const int member = members.begin;
    QueryTerms terms[kLaneRows];
    find_terms(params, work, member, terms);
    consumer.load_rows(params, work, member);

    Sums sums[1] = {};
    consumer.mainloop(work, members, sums, [&](const Block& block, Scores(&products)[2]) {
      differentiate(work, block, [&](int half, int) { return terms[half]; }, products);
    });

    const float rescale = work.dropout().rescale;
    const float factor = scale_of(problem, work.flat_kv_head) * rescale;
    JAX_GQA_UNROLL
    for (int half = 0; half < kLaneRows; ++half) {
      const int query = work.row(0, half);
      const bool exists = query < problem.queries;
      if constexpr (kTracedScale) {
        const Lines queries = lines_of<true>(params, work, member, kForScores);
        const float share = scale_grad_of(queries, query, sums[0], half) * rescale;
        if (exists && leads_quad()) params.scale_grad[work.flat_query(member, query)] = share;
      }
      write_sums(work.sequence().query_row(params.query_grad, work.head(member), query),
                 exists ? problem.head_dim : 0, sums[0], half, [&](float x) { return x * factor; });
    }
  });
}

}  // namespace jax_gqa::tf32
