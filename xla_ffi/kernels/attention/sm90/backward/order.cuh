// With kReproducible, key tiles add to each tile of dQ in ascending order. Each waits until the one
// before it has announced its addition. That is the last one that visits those queries at all.
#pragma once

#include "workspace.cuh"

namespace jax_gqa::sm90 {

constexpr bool kWide = larger(kHeadDim, kValueDim) > 128;  // see wide.cuh
constexpr bool kProducersMayKeepOrder = kReproducible && !kWide;

// Waiting and announcing each hold up a consumer. The producing warps can spare the time, but they
// learn of an addition late. That is hidden only where a tile's heads follow each other
// (StepIterator). The answer is the same for all the keys of a head.
JAX_GQA_INLINE bool producers_keep_order(const Work& work) {
  return kProducersMayKeepOrder && uniform(work.interleaved_heads) > 1;
}

JAX_GQA_INLINE bool consumers_keep_order(const Work& work) {
  return kReproducible && !producers_keep_order(work);
}

// Where one step's dQ goes. `warp` counts through all that add to it, and is 0 for the producers.
struct QueryGradTarget {
  u32 flat_tile;
  int tile;

  JAX_GQA_INLINE void wait_for_earlier_keys(const BackwardParams& params, const Work& work,
                                            int warp) const {
    const Range queries = {tile * kQueryTile, (tile + 1) * kQueryTile};
    const int first = work.bounds.transposed().keys_of_any(queries).begin / kKeyTile;
    const Range earlier = {uniform(first), uniform(work.tile())};
    int previous = earlier.empty() ? -1 : earlier.end - 1;
    if constexpr (kHasTiles) {
      previous = work.last_visitor(params.problem, params.mods, earlier, tile);
    } else if constexpr (kSegments) {
      previous = last_match(work.column_summaries(params.problem) + tile,
                            work.row_summaries(params.problem), earlier);
    }
    wait_until_equal(last_adder(params, flat_tile, warp), previous + 1);
  }

  JAX_GQA_INLINE void let_later_keys_add(const BackwardParams& params, const Work& work,
                                         int warp) const {
    if (consumers_keep_order(work)) {
      sync_wave();
      announce_if(elected(), last_adder(params, flat_tile, warp), work.tile() + 1);
    }
  }
};

// The additions that the loading warp has yet to announce. Each lane remembers one step.
class PendingAdditions {
 public:
  JAX_GQA_INLINE void expect(const Work& work, u32 step, u32 flat_tile) {
    if (producers_keep_order(work) && lane() == step % 32) {
      step_ = step, flat_tile_ = flat_tile, adder_ = work.tile() + 1;
    }
  }

  // The consumers must have added the dQ of every step before this one.
  JAX_GQA_INLINE void announce_before(const BackwardParams& params, u32 step) {
    if constexpr (kProducersMayKeepOrder) {
      const bool added = adder_ != 0 && int(step - step_) > 0;
      announce_if(added, last_adder(params, flat_tile_, 0), adder_);
      if (added) adder_ = 0;
    }
  }

 private:
  u32 step_ = 0, flat_tile_ = 0, adder_ = 0;
};

}  // namespace jax_gqa::sm90
