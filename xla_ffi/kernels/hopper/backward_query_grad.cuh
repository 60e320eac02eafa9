// Adds dS K to the sums of dQ, which all the blocks of a head share.
#pragma once

#include "backward_shared.cuh"
#include "wgmma.cuh"

namespace jax_gqa {

JAX_GQA_INLINE void add_to_global(float4* sum, const float* terms) {
  asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(sum), "f"(terms[0]),
               "f"(terms[1]), "f"(terms[2]), "f"(terms[3])
               : "memory");
}

// A consumer's half of one step's dQ: 64 queries by 64 channels, summed over all the tile's keys.
class QueryGradPiece {
  static_assert(kHeadChunks * kQueryTile == 128, "each consumer takes one piece");

 public:
  // `warp` counts through both consumers.
  JAX_GQA_INLINE void start(BackwardShared& shared, const BackwardShared::KeyStage& stage, u32 step,
                            int warp) {
    const int consumer = warp / 4;
    const auto& score_grads = shared.score_grads[shared.score_pipe.wait(step)];
    start_product<kKeyTile>(part_, score_grads.over_rows(kHeadChunks == 1 ? consumer : 0),
                            stage.keys.over_rows(kHeadChunks == 1 ? 0 : consumer));
  }

  // Waits for the product, which kLater others have followed, and adds it to `sum`.
  template <int kLater>
  JAX_GQA_INLINE void finish(BackwardShared& shared, QueryGradSum* sum, u32 step, int warp) {
    finish_products<kLater>(part_);
    shared.score_pipe.release(step);
    QueryGradSlab& slab = (&sum->slabs[0][0])[warp];
    JAX_GQA_UNROLL
    for (int group = 0; group < part_.kGroups; ++group) {
      add_to_global(&slab.groups[group][lane()], &part_.at(group, 0, 0));
    }
  }

 private:
  Fragment<kChunkChannels> part_;
};

}  // namespace jax_gqa
