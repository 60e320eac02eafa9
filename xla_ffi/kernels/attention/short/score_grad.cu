// A bias's gradient, for keys that all fit one tile. A block takes a tile of the result, and sums
// in registers over its part of the heads that share it.
#include "step.cuh"

namespace jax_gqa::short_keys {

JAX_GQA_KERNEL(kThreads, kResidentBlocks)
jax_gqa_short_score_grad(JAX_GQA_PARAMS ScoreGradParams params) {
  const Problem& problem = params.problem;
  const Broadcast& result = params.sums;
  const u32 slices = result.slices(), place = own_place(params.split), slice = place % slices;
  const auto step_at = [&](u32 index) {
    const u32 flat_head = result.sharer(slice, index);
    return Step::of(params, flat_head / problem.group, flat_head % problem.group, place / slices);
  };
  const int square = wave_index();
  Scorer scorer(params.mods, step_at(0), square);

  Scores sums = {};
  const auto add = [&](const Step& step, const QueriesAndGrads& rows, const Keys& keys,
                       const KeptBits& kept) {
    float row_max[kLaneRows], log_sum[kLaneRows], deltas[kLaneRows];
    JAX_GQA_UNROLL
    for (int half = 0; half < kLaneRows; ++half) {
      const u64 flat_query = step.flat_query(scorer.row(step, half));
      row_max[half] = __ldg(problem.row_max + flat_query);
      log_sum[half] = __ldg(problem.log_sum + flat_query);
      deltas[half] = __ldg(params.delta + flat_query);
    }
    Scores scores = products(rows.queries, square, keys.keys), derivatives;
    Scores grads = products(rows.output_grads, square, keys.values);
    scorer.drop(kept, grads);
    const float rescale = step.rescale();
    scorer.apply<false>(step, scores, derivatives);
    scores.for_each([&](float& score, int group, int half, int odd) {
      const bool sees_keys = row_max[half] != minus_infinity();
      const float shifted = score - (sees_keys ? row_max[half] : 0);
      const float weight = fast_exp2(fmaf(shifted, kLog2E, -log_sum[half] * kLog2E));
      const float grad = grads.at(group, half, odd) * rescale - (sees_keys ? deltas[half] : 0);
      sums.at(group, half, odd) += weighted(grad * derivatives.at(group, half, odd), weight);
    });
  };
  shared_memory<Pipeline<QueriesAndGrads>>().run(params, step_at, add);

  const i64 start = result.slice_start(own_part(params.split) * slices + slice);
  sums.for_each([&](float& sum, int group, int half, int odd) {
    const int query = place / slices * kQueryTile + 16 * square + fragment_row(half);
    const int key = fragment_column(group) + odd;
    if (query >= result.rows || key >= result.columns) return;
    const u64 entry = start + result.nearest(query, key);
    if (params.partials) {
      params.partials[entry] = sum;
    } else {
      store_float<kBias>(result.data, entry, sum);
    }
  });
}

// A quad adds up the partials of an entry.
JAX_GQA_KERNEL(kHelperThreads, 1)
jax_gqa_short_score_grad_sum(JAX_GQA_PARAMS ScoreGradParams params) {
  const u32 entries = params.sums.slice_start(params.sums.slices()), first = place_in_quad();
  const u32 wave = (block_index() * kHelperThreads + thread_index()) / kLanes;
  const u32 entry = wave * (kLanes / 4) + fragment_row(0);
  const u32 parts = entry < entries ? (params.split.parts + 3 - first) / 4 : 0;
  const float sum = quad_sum(
      sum_of_parts(params.partials + u64(first) * entries + entry, parts, u64(4) * entries));
  if (entry < entries && leads_quad()) store_float<kBias>(params.sums.data, entry, sum);
}

}  // namespace jax_gqa::short_keys
