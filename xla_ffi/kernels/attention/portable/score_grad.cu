// The gradient of an array of ScoreMod, such as a bias. A block takes one tile of the result, and
// sums in registers over the heads that share it, and over all queries if the result has one row.
#include "../common/score_grad.cuh"
#include "gradients.cuh"

namespace jax_gqa::portable {

JAX_GQA_INLINE void add_head(const ScoreGradParams& params, const Work& work, int member,
                             Scores (&sums)[kSquares]) {
  GradientShared& shared = shared_memory<GradientShared>();
  const Problem& problem = params.problem;
  GradientRows rows(shared, work, work.key_lines(params.key, problem.head_dim),
                    work.key_lines(params.value, problem.value_dim));
  const auto load = [&](Stage& stage, Step step) {
    stage.start_queries(params, params.output_grad, work, step);
    if (const int column = thread_index(); column < kColumnBlock) {
      const int query = smaller(step.block * kColumnBlock + column, problem.queries - 1);
      const i64 flat_query = work.flat_query(member, query);
      stage.terms[column] = terms_of(work, flat_query, __ldg(params.delta + flat_query));
    }
  };
  const auto add = [&](const Stage& stage, Step step) {
    Scores weights[kSquares], grads[kSquares];
    const auto terms_at = [&](int, int, int column) { return stage.terms[column]; };
    rows.differentiate<GradOf::kScores>(stage, step, terms_at, weights, grads);
    JAX_GQA_UNROLL
    for (int square = 0; square < kSquares; ++square) {
      const ScoreHooks hooks = work.hooks(member, square);
      grads[square].for_each([&](float& grad, int group, int half, int odd) {
        const int query = step.block * kColumnBlock + fragment_column(group) + odd;
        grad = hooks.pull_back(grad, params.wanted, half, query);
        sums[square].at(group, half, odd) += term_of_sum(problem, work.flat_kv_head, grad);
      });
    }
  };
  mainloop(shared.stages, work, {member, member + 1}, [&] { rows.start_loading(); }, load, add);
  sync_block();  // before the next head's copies
}

JAX_GQA_KERNEL(kThreads, kResidentBlocks)
jax_gqa_portable_score_grad(JAX_GQA_PARAMS ScoreGradParams params) {
  const Broadcast& result = params.sums;
  const u32 across = (result.columns + kKeyTile - 1) / kKeyTile;
  const u32 down = (result.rows + kQueryTile - 1) / kQueryTile;
  const int key_tile = block_index() % across, block = block_index() / across % down;
  const u32 slice = block_index() / across / down;

  Scores sums[kSquares] = {};
#pragma unroll 1
  for (u32 turn = 0, sharers = result.sharers(); turn < sharers; ++turn) {
    const u32 flat_head = result.sharer(slice, turn);
    Work work(params, flat_head / params.problem.group, key_tile);
    if (result.rows > 1) work.blocks.keep_only(block);
    add_head(params, work, flat_head % params.problem.group, sums);
  }
  JAX_GQA_UNROLL
  for (int square = 0; square < kSquares; ++square) {
    write_score_grads(params.problem, result, slice,
                      key_tile * kKeyTile + 16 * (kSquares * wave_index() + square),
                      block * kQueryTile, sums[square]);
  }
}

}  // namespace jax_gqa::portable
