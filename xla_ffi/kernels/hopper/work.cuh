// How a resident block claims items of work, and tells its other warps about them.
#pragma once

#include "fragment.cuh"
#include "params.h"
#include "pipeline.cuh"

namespace jax_gqa {

// A tile of rows, and the blocks of columns that it sees. In the forward pass rows are queries and
// columns are keys; in the backward pass it is the reverse, and `bounds` is transposed.
struct alignas(16) Work {
  Bounds bounds;
  Range blocks;  // ends below 0 when there is no more work
  int first_row;
  int batch;
  int kv_head;
  int head;  // in the backward pass, the first of the group

  JAX_GQA_INLINE i64 flat_head(const Problem& problem) const {
    return i64(batch) * (problem.kv_heads * problem.group) + head;
  }
};

JAX_GQA_INLINE Bounds bounds_of(const Problem& problem, u32 flat_kv_head) {
  return problem.bounds[flat_kv_head].confined(problem.queries, problem.keys);
}

// The scheduler cannot get eight items ahead of the slowest warp, so entries need no release.
class WorkRing {
 public:
  JAX_GQA_INLINE void init() { announced_.init(1); }
  JAX_GQA_INLINE Work& operator[](u32 index) { return entries_[index % kEntries]; }
  JAX_GQA_INLINE void announce(u32 index) { announced_[index].arrive_as_warp(); }

  // A whole warp waits. False when there is no more work.
  JAX_GQA_INLINE bool wait(u32 index) {
    return uniform(entries_[announced_.wait(index)].blocks.end) >= 0;
  }

 private:
  static constexpr int kEntries = 8;
  Work entries_[kEntries];
  StageBarriers<kEntries> announced_;
};

// One warp claims the block's next item that has anything to compute, and announces it as entry
// `index`. describe(flat head, rank) gives an item's Work, with rank 0 the longest of a head's
// tiles. write_empty(work) deals with the items passed over. False when there is no more work.
template <class Describe, class WriteEmpty>
JAX_GQA_INLINE bool claim_work(const Schedule& schedule, WorkRing& ring, u32 index,
                               Describe describe, WriteEmpty write_empty) {
  const u32 items = schedule.heads * schedule.tiles;
  Work& work = ring[index];
  for (bool first = index == 0;; first = false) {
    if (elected()) {
      u32 item = blockIdx.x;
      if (!first) item = items <= gridDim.x ? items : gridDim.x + atomicAdd(schedule.claimed, 1);
      if (item < items) {
        const u32 first_head =
            item / (schedule.section_heads * schedule.tiles) * schedule.section_heads;
        const u32 heads = min(schedule.section_heads, schedule.heads - first_head);
        const u32 in_section = item - first_head * schedule.tiles;
        work = describe(first_head + in_section % heads, in_section / heads);
      } else {
        work.blocks = {0, -1};
      }
    }
    __syncwarp();
    const Range blocks = {uniform(work.blocks.begin), uniform(work.blocks.end)};
    const bool more = blocks.end >= 0;
    if (!more || !blocks.empty()) {
      ring.announce(index);
      return more;
    }
    write_empty(work);
    __syncwarp();
  }
}

// One warp zeroes rows of one head. `channels` is a multiple of 8.
JAX_GQA_INLINE void write_zero_rows(const Strided& array, int batch, int head, Range rows,
                                    int channels) {
#pragma unroll 1
  for (int row = rows.begin + lane() / 8; row < rows.end; row += 4) {
    Element* line = array.row<Element>(batch, head, row);
#pragma unroll 1
    for (int channel = lane() % 8 * 8; channel < channels; channel += 64) {
      *reinterpret_cast<uint4*>(line + channel) = {};
    }
  }
}

}  // namespace jax_gqa
