// The loop of every long pass: blocks of columns stream through shared memory, past a tile of rows.
#pragma once

#include "dropout.cuh"
#include "work.cuh"

namespace jax_gqa::portable {

struct Stage : ColumnBlock {
  static_assert(kQueryTile == 16 || kQueryTile % 32 == 0);
  KeptBits kept;
  QueryTerms terms[kKeysAreRows ? kColumnBlock : 1];

  // `part` is that of the values.
  JAX_GQA_INLINE void start_keys(const Inputs& inputs, const Work& work, Step step, int part = 0) {
    const Problem& problem = inputs.problem;
    const int first = step.block * kColumnBlock;
    for_scores.start_copies(work.key_lines(inputs.key, problem.head_dim), first);
    if constexpr (!kLatent)
      values().start_copies(work.key_lines(inputs.value, problem.value_dim).from(part * kValueDim),
                            first);
    if constexpr (kDropout)
      kept.draw({problem, work.flat_head(step.member)}, work.first_row, first);
  }

  JAX_GQA_INLINE void start_scales(const ForwardParams& params, const Work& work, Step step) {
    static_assert(kColumnBlock <= kThreads);
    if (!kTokenScales || thread_index() >= kColumnBlock) return;
    const int key = step.block * kColumnBlock + thread_index();
    const auto of_keys = work.key_lines<float>(params.key_scales, 1);
    start_scale_copies(thread_index(), of_keys.at(key, 0),
                       work.key_lines<float>(params.value_scales, 1).at(key, 0),
                       of_keys.holds(key));
  }

  // All but their terms. A template, because the stages of a cache cannot hold queries.
  template <class Tiles = ColumnTiles<>>
  JAX_GQA_INLINE void start_queries(const Inputs& inputs, const Strided& output_grad,
                                    const Work& work, Step step) {
    const Problem& problem = inputs.problem;
    const int first = step.block * kColumnBlock;
    Tiles& tiles = *this;
    tiles.for_scores.start_copies(work.query_lines(inputs.query, step.member, problem.head_dim),
                                  first);
    tiles.for_weights.start_copies(work.query_lines(output_grad, step.member, problem.value_dim),
                                   first);
    if constexpr (kDropout)
      kept.draw({problem, work.flat_head(step.member)}, first, work.first_row);
  }
};

// The whole block calls start_rows(), and then for each step load(stage, step) and, once all that
// has arrived, compute(stage, step). With no step it calls nothing.
template <class AnyStage, class StartRows, class Load, class Compute>
JAX_GQA_INLINE void mainloop(AnyStage (&stages)[kStages], const Work& work, Range members,
                             StartRows start_rows, Load load, Compute compute) {
  static_assert(kStages == 1 || kStages == 2);
  Step step = work.first_step(members);
  if (step.block < work.blocks.last()) return;
  start_rows();
  load(stages[0], step);
#pragma unroll 1
  for (int stage = 0; step.block >= work.blocks.last(); stage ^= kStages - 1) {
    const Step next = work.next_step(members, step);
    const bool more = next.block >= work.blocks.last();
    commit_copies();
    finish_copies<0>();
    sync_block();
    if (kStages == 2 && more) load(stages[kStages - 1 - stage], next);
    compute(stages[stage], step);
    if (kStages == 1 && more) {
      sync_block();
      load(stages[0], next);
    }
    step = next;
  }
}

}  // namespace jax_gqa::portable
