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

// Calls visit(walk, head within the group) for each step of an item. Going from the last tile of
// queries to the first keeps the blocks of a causal head on the same queries, which L2 then holds.
template <class Visit>
JAX_GQA_INLINE void for_each_step(const Work& work, const Problem& problem, Visit visit) {
  BlockWalk walk(work);
  int member = 0;
#pragma unroll 1
  do {
    visit(walk, member);
    if (++member == problem.group) member = 0;
  } while (member != 0 || walk.advance(problem, work));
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
