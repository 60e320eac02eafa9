// Adds dS K to the sums of dQ, which all the blocks of a head share.
#pragma once

#include "backward_shared.cuh"
#include "wgmma.cuh"

namespace jax_gqa {

JAX_GQA_INLINE void wait_until_equal(const u32* word, u32 value) {
  asm volatile(
      "{.reg .pred done; .reg .b32 seen;"
      "retry: ld.acquire.gpu.global.u32 seen, [%0];"
      "setp.eq.u32 done, seen, %1; vote.sync.all.pred done, done, 0xffffffff;"
      "@!done bra.uni retry;}" ::"l"(word),
      "r"(value)
      : "memory");
}

// Follows everything that the warp has written.
JAX_GQA_INLINE void announce_as_warp(u32* word, u32 value) {
  __syncwarp();
  asm volatile(
      "{.reg .pred p; elect.sync _|p, 0xffffffff; @p st.release.gpu.global.u32 [%0], %1;}" ::"l"(
          word),
      "r"(value)
      : "memory");
}

// Where one step's dQ goes. With kReproducible, key tiles add to it in ascending order.
struct QueryGradTarget {
  u32 flat_tile;
  int tile;

  // `warp` counts through both consumers.
  JAX_GQA_INLINE void wait_for_turn(const BackwardParams& params, const Work& work,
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
      wait_until_equal(last_adder(params, flat_tile, warp), previous + 1);
    }
  }

  JAX_GQA_INLINE void end_turn(const BackwardParams& params, const Work& work, int warp) const {
    if constexpr (kReproducible) {
      announce_as_warp(last_adder(params, flat_tile, warp), work.tile() + 1);
    }
  }
};

// 64 queries by 64 channels of one step's dQ, summed over all the tile's keys. A step has one piece
// for each chunk of channels, or with a single chunk, for each 64 queries.
class QueryGradPiece {
 public:
  static constexpr int kCount = kHeadChunks * kQueryTile / 64;
  static_assert(kHeadChunks == 1 || kQueryTile == 64);

  JAX_GQA_INLINE void start(BackwardShared& shared, u32 step, int piece) {
    const auto& score_grads = shared.score_grads[shared.score_pipe.wait(step)];
    start_product<kKeyTile>(part_, score_grads.over_rows(kHeadChunks == 1 ? piece : 0),
                            shared.keys.over_rows(kHeadChunks == 1 ? 0 : piece));
  }

  // Waits for the product, which kLater others have followed.
  template <int kLater>
  JAX_GQA_INLINE void finish() {
    finish_products<kLater>(part_);
  }

  // `slab` is 4 * piece + the warp's place in its warpgroup.
  JAX_GQA_INLINE void add_to(const BackwardParams& params, QueryGradTarget target, int slab) {
    add_fragment(&query_grad_sum(params, target.flat_tile)->slabs[0][0] + slab, part_);
  }

 private:
  Fragment<kChunkChannels> part_;
};

}  // namespace jax_gqa
