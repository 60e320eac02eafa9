// A bias's gradient, for keys that all fit one tile. A block takes a tile of the result, and sums
// in registers over its part of the heads that share it.
#include "weight_grads.cuh"

namespace jax_gqa::short_keys {

struct Rows : QueriesAndGrads {
  float terms[kQueryTile][4];  // row_max, log_sum and delta

  JAX_GQA_INLINE void start_copies(const ScoreGradParams& params, const Step& step) {
    QueriesAndGrads::start_copies(params, step);
    if (const int row = thread_index(); row < kQueryTile) {
      const float* arrays[] = {params.problem.row_max, params.problem.log_sum, params.delta};
      JAX_GQA_UNROLL
      for (int i = 0; i < 3; ++i)
        start_small_copy<4>(&terms[row][i], arrays[i] + step.flat_query(step.row(row)), true);
    }
  }
};

JAX_GQA_KERNEL(kThreads, kResidentBlocks)
jax_gqa_short_score_grad(JAX_GQA_PARAMS ScoreGradParams params) {
  const Problem& problem = params.problem;
  const Broadcast& result = params.sums;
  const u32 slices = result.slices(), place = own_place(params.split), slice = place % slices;
  const u32 first_head = result.sharer(slice, 0), tile = place / slices;
  const auto step_at = [&](u32 index) {
    // With one shared run of axes, the sharers are evenly spaced.
    const u32 head =
        result.run_count <= 3 ? first_head + index * result.runs[0] : result.sharer(slice, index);
    return Step::of(params, params.group.quotient(head), params.group.remainder(head), tile);
  };
  const int square = wave_index();
  Scorer scorer(params.mods, step_at(0), square);

  Scores sums = {};
  const auto add = [&](const Step& step, const Rows& rows, const Keys& keys, const KeptBits& kept) {
    Scores scores = products(rows.queries, square, keys.keys), derivatives;
    scorer.apply<false>(step, scores, derivatives);
    portable::QueryTerms terms[kLaneRows];
    JAX_GQA_UNROLL
    for (int half = 0; half < kLaneRows; ++half) {
      const auto [row_max, log_sum, delta, unused] = rows.terms[16 * square + fragment_row(half)];
      const bool sees_keys = row_max != minus_infinity();
      terms[half] = {sees_keys ? row_max : 0, -log_sum * kLog2E, sees_keys ? delta : 0};
    }
    const float rescale = step.rescale();
    JAX_GQA_UNROLL
    for (int first = 0; first < kKeyTile; first += 16) {  // which spares registers
      weight_grads<16>(rows, square, keys, kept, first)
          .for_each([&](float grad, int group, int half, int odd) {
            group += first / 8;
            const float shifted = scores.at(group, half, odd) - terms[half].shift;
            const float weight = fast_exp2(fmaf(shifted, kLog2E, terms[half].offset));
            grad = (grad * rescale - terms[half].delta) * derivatives.at(group, half, odd);
            sums.at(group, half, odd) += weighted(grad, weight);
          });
    }
  };
  shared_memory<Pipeline<Rows>>().run(params, step_at, add);

  const i64 start = result.slice_start(own_part(params.split) * slices + slice);
  sums.for_each([&](float& sum, int group, int half, int odd) {
    const int query = tile * kQueryTile + 16 * square + fragment_row(half);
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
