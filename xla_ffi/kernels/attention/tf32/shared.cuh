// What the warps of a TF32 kernel share: their tiles of work, and the pipelines between them.
//
// Rows and columns each have two sides. A product over the channels of one side meets the other
// side's columns, transposed: weights meet values, and the scores' gradient meets keys.
#pragma once

#include "../../arch/sm90/tf32.cuh"
#include "../portable/dropout.cuh"
#include "../portable/work.cuh"

namespace jax_gqa::tf32 {

using namespace portable;

static_assert(kTf32 && kHeadDim == kValueDim && kSquares == 1);

constexpr int kForScores = 0;   // queries and keys
constexpr int kForWeights = 1;  // output gradients and values

JAX_GQA_INLINE constexpr int other_side(int side) { return 1 - side; }

// The first kProducts sides are multiplied over their channels, and kSums from kFirstSum on over
// their columns.
constexpr int kProducts = kBackward ? 2 : 1;
constexpr int kSums = kKeysAreRows ? 2 : 1;
constexpr int kFirstSum = kBackward ? kForScores : kForWeights;

constexpr int kConsumerRows = 64, kConsumers = kRowTile / kConsumerRows;
constexpr int kProducerWarps = 4;

using RowTile = Tf32Tile<kConsumerRows, kHeadDim>;
using ColumnRegisters = Tf32Rows<kColumnBlock, kHeadDim>;
using ConsumerKeptBits = KeptBitsOf<kKeysAreRows ? kColumnBlock : kConsumerRows,
                                    kKeysAreRows ? kConsumerRows : kColumnBlock, kWarpgroupThreads>;

struct Shared {
  RowTile rows[kConsumers][kProducts];
  Tf32Tile<kColumnBlock, kHeadDim> columns[kStages][kProducts];
  Tf32Tile<kHeadDim, kColumnBlock> transposed[kTransposedStages][kSums];
  QueryTerms terms[kTransposedStages][kKeysAreRows ? kColumnBlock : 1];
  ConsumerKeptBits kept[kConsumers][2];  // for even and odd steps
  u32 items[2];
  Pipeline<2> item_pipe;
  Pipeline<kStages> column_pipe;
  Pipeline<kTransposedStages> transposed_pipe;  // with the terms

  JAX_GQA_INLINE void init_barriers() {
    item_pipe.init(1, kWaves + kProducerWarps);
    column_pipe.init(kProducts * ColumnRegisters::kWarps, kWaves);
    transposed_pipe.init(kSums * ColumnRegisters::kWarps, kWaves);
  }
};

// One side of the rows, or of the columns.
template <bool kOfRows, class Params>
JAX_GQA_INLINE Lines lines_of(const Params& params, const Work& work, int member, int side) {
  const int channels = side == kForScores ? params.problem.head_dim : params.problem.value_dim;
  if constexpr (kOfRows == kKeysAreRows) {
    return work.key_lines(side == kForScores ? params.key : params.value, channels);
  } else if constexpr (kBackward) {
    return work.query_lines(side == kForScores ? params.query : params.output_grad, member,
                            channels);
  } else {
    return work.query_lines(params.query, member, channels);
  }
}

// Two warps start to load rows. Where none holds padding, that takes a third of the instructions.
template <int kRows>
JAX_GQA_INLINE Tf32Rows<kRows, kHeadDim> load(const Lines& lines, int first) {
  using Rows = Tf32Rows<kRows, kHeadDim>;
  if (!kSegments && first + kRows <= lines.real.end && lines.channels == kHeadDim) {
    const Element* corner = lines.at(first + Rows::first_row(), Rows::first_channel());
    return Rows([&](int row, int channel) {
      return load_once(
          reinterpret_cast<const uint4*>(row_after(corner, row, lines.row_bytes) + channel));
    });
  }
  const int own_row = afresh(first + Rows::first_row());
  return Rows([&](int row, int channel) {
    return lines.vector(own_row + row, Rows::first_channel() + channel);
  });
}

// Every warp calls visit(work, members) for each tile that the block gets. One warp `claims` them.
template <class Params, class Visit>
JAX_GQA_INLINE void for_each_tile(const Params& params, Shared& shared, bool claims, Visit visit) {
  const Schedule& schedule = params.schedule;
  const int group = params.problem.group;
#pragma unroll 1
  for (u32 count = 0;; ++count) {
    if (claims) {
      u32& next = shared.items[shared.item_pipe.acquire(count)];
      if (elected()) {
        next = schedule.claimed ? atomicAdd(schedule.claimed, 1) : count ? ~0u : block_index();
      }
      shared.item_pipe.full[count].arrive_as_warp();
    }
    const u32 index = uniform(shared.items[shared.item_pipe.wait(count)]);
    shared.item_pipe.release(count);
    if (index >= schedule.all_parts * schedule.tiles) return;
    const Schedule::Item item = schedule.locate(index);
    if constexpr (kKeysAreRows) {
      visit(Work(params, item.part, item.rank), Range{0, group});
    } else {  // under a causal mask the last queries have the most to do
      const int member = item.part % group;
      visit(Work(params, item.part / group, schedule.tiles - 1 - item.rank),
            Range{member, member + 1});
    }
  }
}

template <class Visit>
JAX_GQA_INLINE void for_each_step(const Work& work, Range members, Visit visit) {
#pragma unroll 1
  for (Step step = work.first_step(members); step.block >= work.blocks.last();
       step = work.next_step(members, step)) {
    visit(step);
  }
}

}  // namespace jax_gqa::tf32
