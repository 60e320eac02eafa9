// The producer warpgroup loads the columns, rounds them, and stores each form that a product needs.
// Two warps take each side. Their registers are one more stage, in which a load's latency passes.
#pragma once

#include "shared.cuh"

namespace jax_gqa::tf32 {

constexpr int kSideThreads = kLanes * ColumnRegisters::kWarps;

// The consumers are still at the last tile, and will load these themselves.
template <class Params>
JAX_GQA_INLINE void prefetch_rows(const Params& params, const Work& work, int member, int side) {
  const auto prefetch = [&](const Lines& lines) {
#pragma unroll 1
    for (int row = work.first_row + thread_index() % kSideThreads;
         row < smaller(work.first_row + kRowTile, lines.real.end); row += kSideThreads) {
      JAX_GQA_UNROLL
      for (int channel = 0; channel < kHeadDim; channel += 32) {
        if (channel < lines.channels) prefetch_to_l2(lines.at(row, channel));
      }
    }
  };
  if (side < kProducts) prefetch(lines_of<true>(params, work, member, side));
  if (kBackward && !kKeysAreRows && side == kForWeights)
    prefetch(work.query_lines(params.output, member, params.problem.value_dim));
}

template <int kSide, class Params>
JAX_GQA_INLINE void produce(const Params& params, Shared& shared) {
  constexpr bool kBringsTerms = kKeysAreRows && kSide == kForWeights;
  u32 count = 0;  // of steps
  const bool claims = kSide == kForScores && warp_in_group() == 0;
  for_each_tile(params, shared, claims, [&](const Work& work, Range members) {
    prefetch_rows(params, work, members.begin, kSide);
    for_each_step(work, members, [&](Step step) {
      const int first = step.block * kColumnBlock;
      ColumnRegisters columns =
          load<kColumnBlock>(lines_of<false>(params, work, step.member, kSide), first);
      const int own = thread_index() % kColumnBlock;
      uint4 terms = {};
      if constexpr (kBringsTerms) {
        const int query = smaller(first + own, params.problem.queries - 1);
        terms = load_once(reinterpret_cast<const uint4*>(params.terms) +
                          work.flat_query(step.member, query));
      }
      if constexpr (kSide < kProducts) {
        columns.write(shared.columns[shared.column_pipe.acquire(count)][kSide]);
        publish_shared_stores();
        shared.column_pipe.full[count].arrive_as_warp();
      }
      if constexpr (kFirstSum <= kSide && kSide < kFirstSum + kSums) {
        const u32 stage = shared.transposed_pipe.acquire(count);
        columns.write_transposed(shared.transposed[stage][kSide - kFirstSum]);
        if (kBringsTerms && thread_index() % kSideThreads < kColumnBlock)
          reinterpret_cast<uint4&>(shared.terms[stage][own]) = terms;
        publish_shared_stores();
        shared.transposed_pipe.full[count].arrive_as_warp();
      }
      ++count;
    });
  });
}

}  // namespace jax_gqa::tf32
