// How a block of a persistent kernel claims items of work, and tells its other warps about them.
#pragma once

#include "block_iterator.cuh"
#include "parts.cuh"

namespace jax_gqa::sm90 {

JAX_GQA_INLINE bool has_window(const Bounds& bounds) {
  return bounds.high - bounds.low <= bounds.keys - bounds.keys / 4;
}

// The scheduler cannot get eight items ahead of the slowest warp, so entries need no release.
class TileScheduler {
 public:
  JAX_GQA_INLINE void init() { announced_.init(1); }
  JAX_GQA_INLINE Work& operator[](u32 index) { return entries_[index % kEntries]; }

  // A whole warp waits. False when there is no more work.
  JAX_GQA_INLINE bool wait(u32 index) {
    return uniform(entries_[announced_.wait(index)].blocks.end) != kNoMore;
  }

  // One warp claims the block's next item that has anything to compute, and announces it as entry
  // `index`. on_empty(work) deals with the items passed over. False when there is no more work.
  // In a pair the first CTA does all that, and sends the entry to the second.
  template <class OnEmpty>
  JAX_GQA_INLINE bool claim(const Problem& problem, const Mods& mods, const Schedule& schedule,
                            u32 index, OnEmpty on_empty) {
    Work& work = (*this)[index];
    if (kPaired && rank_in_pair() == 1) {
      announced_[index].arrive_as_warp_expecting(sizeof(Work));
      return wait(index);
    }
    for (bool first = index == 0;; first = false) {
      if (elected()) describe(work, problem, schedule, next_item(schedule, first));
      sync_wave();
      const bool more = uniform(work.blocks.end) != kNoMore;
      if (kHasTiles && more) reorder(work, mods, schedule);
      if (more) work.trim(problem, mods);
      if (!more || uniform(work.blocks.size()) > 0) {
        if constexpr (kPaired) {
          publish_shared_stores();
          copy_to_peer(&work, &work, sizeof(Work), announced_[index]);
        }
        announced_[afresh(index)].arrive_as_warp();
        return more;
      }
      on_empty(work);
      sync_wave();
    }
  }

  // For an entry that the warp has filled in by other means, unless there is no `more` work.
  JAX_GQA_INLINE bool announce(u32 index, bool more) {
    if (!more && elected()) (*this)[index].blocks.end = kNoMore;
    announced_[index].arrive_as_warp();
    return more;
  }

 private:
  static constexpr int kEntries = 8, kNoMore = -1;

  // Even a block's first item is claimed. A collective may hold a multiprocessor, and the block
  // that waits for it must not keep the longest item waiting too.
  JAX_GQA_INLINE static u32 next_item(const Schedule& schedule, bool first) {
    if (kKeysAreRows || kPaired || schedule.claimed) return atomicAdd(schedule.claimed, 1);
    return first ? blockIdx.x : gridDim.x;
  }

  // Sequences that share a bias too large for L2 run together, and so read it from memory once.
  JAX_GQA_INLINE static u32 kv_head_at(const Problem& problem, u32 place) {
    return kBatchIsMinor ? place % problem.batch * problem.kv_heads + place / problem.batch : place;
  }

  JAX_GQA_INLINE static void describe(Work& work, const Problem& problem, const Schedule& schedule,
                                      u32 item) {
    if (item >= schedule.all_parts * schedule.tiles) {
      work.blocks.end = kNoMore;
      return;
    }
    if constexpr (kKeysAreRows) {
      // The odd section goes last here. Blocks leave it at scattered times, and would then not meet
      // in L2 in any later one; see StepIterator.
      const u32 odd_items = schedule.odd_parts * schedule.tiles;
      item = (item + odd_items) % (schedule.all_parts * schedule.tiles);
    }
    const auto [part, rank, in_section] = schedule.locate(item);
    // Under a causal mask the first keys, and the last queries, have the most to do.
    if constexpr (kKeysAreRows) {
      const u32 first_member = part % schedule.parts * schedule.members;
      work.members = min(schedule.members, problem.group - first_member);
      work.describe(
          problem, kv_head_at(problem, part / schedule.parts) * problem.group + first_member, rank);
      work.rising = in_section / (gridDim.x / kClusterCtas) % 2;
      work.interleaved_heads = has_window(work.bounds) ? 0 : work.members;
    } else {
      const u32 head =
          kv_head_at(problem, part / problem.group) * problem.group + part % problem.group;
      work.describe(problem, kBatchIsMinor ? head : part,
                    schedule.tiles - 1 - rank);  // each head is a part
    }
  }

  // A whole warp puts the tile of the tile_order in the work's place. With kReproducible a tile
  // waits for the lower ones, which must therefore be claimed first.
  JAX_GQA_INLINE static void reorder(Work& work, const Mods& mods, const Schedule& schedule) {
    if (kReproducible || !mods.tile_order) return;
    sync_wave();
    if (elected()) {
      const int chosen =
          __ldg(mods.tile_order + (work.tile_slice(mods) * schedule.tiles + work.tile()));
      work.first_row = clamped(chosen, 0, schedule.tiles - 1) * kRowTile;
      work.blocks = visible_blocks(work.bounds, {work.first_row, work.first_row + kRowTile});
    }
    sync_wave();
  }

  Work entries_[kEntries];
  StageBarriers<kEntries> announced_;
};

}  // namespace jax_gqa::sm90
