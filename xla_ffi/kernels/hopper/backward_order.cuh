// With kReproducible, key tiles add to each tile of dQ in ascending order. Each waits until the one
// before it has announced its addition.
#pragma once

#include "backward_workspace.cuh"

namespace jax_gqa {

constexpr bool kWide = kKeyTile == 64;  // see backward_wide.cuh

JAX_GQA_INLINE void wait_until_equal(const u32* word, u32 value) {
  asm volatile(
      "{.reg .pred done; .reg .b32 seen;"
      "retry: ld.acquire.gpu.global.u32 seen, [%0];"
      "setp.eq.u32 done, seen, %1; vote.sync.all.pred done, done, 0xffffffff;"
      "@!done bra.uni retry;}" ::"l"(word),
      "r"(value)
      : "memory");
}

// Follows every write that the thread has made, or has waited for at a barrier.
JAX_GQA_INLINE void announce_if(bool wanted, u32* word, u32 value) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.release.gpu.global.u32 [%0], %1;}" ::"l"(word),
      "r"(value), "r"(u32(wanted))
      : "memory");
}

// Announcing takes a fence, which holds up a consumer. The loading warp can spare the time, but it
// learns of an addition late. That is hidden only where a tile's heads follow each other
// (StepWalk). The answer is the same for all the keys of a head.
JAX_GQA_INLINE bool loader_announces(const Work& work) {
  return !kWide && uniform(work.heads_in_turn) > 1;
}

// Where one step's dQ goes. `warp` counts through both consumers.
struct QueryGradTarget {
  u32 flat_tile;
  int tile;

  JAX_GQA_INLINE void wait_for_earlier_keys(const BackwardParams& params, const Work& work,
                                            int warp) const {
    if constexpr (kReproducible) {
      const Range queries = {tile * kQueryTile, (tile + 1) * kQueryTile};
      const int first = work.bounds.transposed().keys_of_any(queries).begin / kKeyTile;
      const Range earlier = {uniform(first), uniform(work.tile())};
      int previous = earlier.empty() ? -1 : earlier.end - 1;
      if constexpr (kSegments) {
        previous = last_match(work.column_summaries(params.problem) + tile,
                              work.row_summaries(params.problem), earlier);
      }
      const int slot = loader_announces(work) ? 0 : warp;
      wait_until_equal(last_adder(params, flat_tile, slot), previous + 1);
    }
  }

  JAX_GQA_INLINE void let_later_keys_add(const BackwardParams& params, const Work& work,
                                         int warp) const {
    if (kReproducible && !loader_announces(work)) {
      __syncwarp();
      announce_if(elected(), last_adder(params, flat_tile, warp), work.tile() + 1);
    }
  }
};

// The additions that the loading warp has yet to announce. Each lane remembers one step.
class PendingAdditions {
 public:
  JAX_GQA_INLINE void expect(const Work& work, u32 step, u32 flat_tile) {
    if (kReproducible && loader_announces(work) && lane() == step % 32) {
      step_ = step, flat_tile_ = flat_tile, adder_ = work.tile() + 1;
    }
  }

  // The consumers must have added the dQ of every step before this one.
  JAX_GQA_INLINE void announce_before(const BackwardParams& params, u32 step) {
    if constexpr (kReproducible && !kWide) {
      const bool added = adder_ != 0 && int(step - step_) > 0;
      announce_if(added, last_adder(params, flat_tile_, 0), adder_);
      if (added) adder_ = 0;
    }
  }

 private:
  u32 step_ = 0, flat_tile_ = 0, adder_ = 0;
};

}  // namespace jax_gqa
