// The main backward kernel's shared memory, and the order of its steps.
#pragma once

#include "backward_workspace.cuh"
#include "scheduler.cuh"

namespace jax_gqa {

constexpr int kConsumerWarps = 8;
constexpr bool kWide = kKeyTile == 64;  // see backward_wide.cuh
static_assert(kKeyTile <= 128 && kQueryTile <= 128);

struct BackwardShared {
  SharedTile<kKeyTile, kHeadDim> keys;
  SharedTile<kKeyTile, kValueDim> values;
  SharedTile<kQueryTile, kHeadDim> queries[kQueryStages];
  SharedTile<kQueryTile, kValueDim> output_grads[kOutputGradStages];
  SharedTile<kKeyTile, kQueryTile> score_grads[2];
  BiasTiles::Stages bias_stages;
  OptionalStages<Slab, kWide * 4> handed_weights;  // one for each warp
  OptionalStages<BackwardMask, kDropout * kMaskStages> masks;
  RowTerms row_terms[kQueryStages];

  WorkRing work;
  Barrier landed;
  Pipeline<1> key_pipe;  // one step for each item of work
  Pipeline<kQueryStages> query_pipe;
  Pipeline<kOutputGradStages> output_grad_pipe;
  Pipeline<2> score_pipe;
  Pipeline<1> weight_pipe;
  Pipeline<kMaskStages> mask_pipe;
  BiasTiles bias;

  JAX_GQA_INLINE void init_barriers() {
    work.init();
    landed.init(1);
    key_pipe.init(2, kConsumerWarps);    // keys and values
    query_pipe.init(2, kConsumerWarps);  // queries and their terms
    output_grad_pipe.init(1, kConsumerWarps);
    score_pipe.init(kKeyTile / 16, kConsumerWarps);
    weight_pipe.init(4, 4);
    mask_pipe.init(1, kConsumerWarps);
    bias.init();
  }

  // The dropout flags of a warp's 16 keys.
  JAX_GQA_INLINE BackwardMask::Flags take_flags(u32 step, int warp_row) {
    BackwardMask::Flags flags = {};
    if constexpr (kDropout) {
      flags = masks[mask_pipe.wait(step)].read(warp_row);
      mask_pipe.release(step);
    }
    return flags;
  }
};

// Calls visit(walk, head within the group) for each step of an item, in an order that brings the
// running blocks to the same queries at nearly the same time, while L2 holds them. Under a causal
// mask all start at the last tile of queries, and stay together by taking each tile's heads in
// turn. Under a window each starts further on, and trails the least by finishing a head first.
template <class Visit>
JAX_GQA_INLINE void for_each_step(const Work& work, const Problem& problem, Visit visit) {
  const Bounds& bounds = work.bounds;
  const bool head_by_head = uniform(int(bounds.high - bounds.low <= bounds.keys / 2));
  BlockWalk walk(work);
#pragma unroll 1
  for (int member = 0;;) {
    visit(walk, member);
    if (!head_by_head) {
      if (++member < problem.group) continue;
      member = 0;
    }
    if (walk.advance(problem, work)) continue;
    if (!head_by_head || ++member == problem.group) break;
    walk = BlockWalk(work);
  }
}

// Writes a warp's 16 rows of dK or dV straight from registers, so the next keys can load meanwhile.
template <int kChannels>
JAX_GQA_INLINE void write_key_rows(const Strided& array, const Problem& problem, const Work& work,
                                   int warp_row, Fragment<kChannels>& grad, float factor,
                                   int channels) {
  const int row = work.first_row + warp_row;
  const float rescaled = factor * problem.dropout.rescale;
  grad.scale_rows({rescaled, rescaled});
  grad.packed().store(array.row<Element>(work.batch, work.kv_head, row), array.row_stride,
                      problem.keys - row, channels);
}

}  // namespace jax_gqa
