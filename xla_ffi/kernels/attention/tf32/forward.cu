// The forward pass in TF32 on Hopper. Rows are one head's queries.
#include "../common/softmax.cuh"
#include "mainloop.cuh"

namespace jax_gqa::tf32 {

JAX_GQA_KERNEL(kThreads, 1) jax_gqa_tf32_forward(JAX_GQA_PARAMS ForwardParams params) {
  run_pass(params, [&](Consumer& consumer, const Work& work, Range members) {
    const Problem& problem = params.problem;
    const int member = members.begin;
    consumer.load_rows(params, work, member);

    OnlineSoftmax<> softmax;
    Sums output[1] = {};
    consumer.mainloop(work, members, output, [&](const Block& block, Scores(&products)[1]) {
      Scores& scores = products[kForScores];
      const ScoreHooks hooks = work.hooks(member, 0);
      hooks.score_mod.cap(scores);
      hooks.add_bias_and_terms(scores, block.first_column());
      apply_score_mod(hooks.aux_reader(), scores, block.first_column());
      hooks.mask.apply(scores, block.first_column(), block.is_full, block.state);
      const Correction correction = softmax.online_softmax(scores, hooks.score_mod.unit());
      if (correction.needed) output[0].scale_rows(correction.factors);
      scores.for_each([&](float& weight, int group, int half, int odd) {
        if (!block.keeps(group, half, odd)) weight = 0;
      });
    });

    JAX_GQA_UNROLL
    for (int half = 0; half < kLaneRows; ++half) {
      const int query = work.row(0, half);
      const bool exists = query < problem.queries;
      const float sink = kSinks ? __ldg(params.sinks + work.flat_head(member)) : 0;
      const RowTotal total = softmax.total(half, sink);
      const float max_logit = softmax.max_logit(half, total);
      if (const i64 entry = work.flat_query(member, query); exists && leads_quad()) {
        problem.row_max[entry] = total.row_max;
        problem.log_sum[entry] = total.log_sum;
        if constexpr (kMaxLogit) params.max_logit[entry] = max_logit;
      }
      write_sums(work.sequence().query_row(params.output, work.head(member), query),
                 exists ? problem.value_dim : 0, output[0], half,
                 [&](float x) { return total.normalised(x, work.dropout().rescale, false); });
    }
  });
}

}  // namespace jax_gqa::tf32
