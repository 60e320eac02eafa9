// The forward pass for keys that all fit one tile. docs/internals/short-kernels.md explains it.
#include "../common/softmax.cuh"
#include "step.cuh"

namespace jax_gqa::short_keys {

JAX_GQA_KERNEL(kThreads, kResidentBlocks)
jax_gqa_short_forward(JAX_GQA_PARAMS ForwardParams params) {
  const Problem& problem = params.problem;
  const auto step_at = [&](u32 index) { return Step::at(params, own_place(params.split), index); };
  const int square = wave_index();
  Scorer scorer(params.mods, step_at(own_part(params.split)), square);

  const auto attend = [&](const Step& step, const Queries& rows, const Keys& keys,
                          const KeptBits& kept) {
    if (!step.row(16 * square).exists) return;
    Scores scores = products(rows.queries, square, keys.keys), unused;
    OnlineSoftmax<> softmax;
    const float unit = scorer.apply(step, scores, unused);
    softmax.online_softmax(scores, unit);
    scorer.drop(kept, scores);

    ResultRow outputs[kLaneRows], low_bits[kLaneRows];
    RowTotal totals[kLaneRows];
    JAX_GQA_UNROLL
    for (int half = 0; half < kLaneRows; ++half) {
      const Row row = scorer.row(step, half);
      outputs[half] = step.result(params.output, row, problem.value_dim);
      if constexpr (kLowBits) low_bits[half] = step.result(params.low_bits, row, problem.value_dim);
      const u64 flat_query = step.flat_query(row);
      const RowTotal total = totals[half] =
          softmax.total(half, kSinks ? __ldg(params.sinks + step.flat_head(row)) : 0);
      const float max_logit = softmax.max_logit(half, total);
      if (row.exists && leads_quad()) {
        problem.row_max[flat_query] = total.row_max;
        problem.log_sum[flat_query] = total.log_sum;
        if constexpr (kMaxLogit) params.max_logit[flat_query] = max_logit;
      }
    }

    const float rescale = step.rescale();
    Weights(scores).multiply(keys.values, [&](auto& output, int first) {
      JAX_GQA_UNROLL
      for (int half = 0; half < kLaneRows; ++half) {
        const RowTotal& total = totals[half];
        outputs[half].write(first, output, half,
                            [&](float x) { return total.normalised(x, rescale, false); });
        if constexpr (kLowBits) {
          portable::write_pairs(
              low_bits[half].line + first, low_bits[half].channels - first, output, half,
              [&](float x, float y) { return ElementPair{{total.low_bits(x, y, rescale)}}; });
        }
      }
    });
  };
  shared_memory<Pipeline<Queries>>().run(params, step_at, attend);
}

}  // namespace jax_gqa::short_keys
