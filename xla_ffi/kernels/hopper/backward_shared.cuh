// The main backward kernel's shared memory, and the order of its steps.
#pragma once

#include "backward_workspace.cuh"
#include "dropout.cuh"
#include "tile.cuh"

namespace jax_gqa {

constexpr int kConsumerWarps = 8;
static_assert(kKeyTile == 128 && kQueryTile <= 128);

struct BackwardShared {
  struct KeyStage {
    SharedTile<kKeyTile, kHeadDim> keys;
    SharedTile<kKeyTile, kValueDim> values;
  } key_stages[kKeyStages];
  SharedTile<kQueryTile, kHeadDim> queries[kQueryStages];
  SharedTile<kQueryTile, kValueDim> output_grads[kOutputGradStages];
  SharedTile<kKeyTile, kQueryTile> score_grads[2];
  OptionalStages<BackwardMask, kDropout * kMaskStages> masks;
  RowTerms row_terms[kQueryStages];

  WorkRing work;
  Pipeline<kKeyStages> key_pipe;  // one step for each item of work
  Pipeline<kQueryStages> query_pipe;
  Pipeline<kOutputGradStages> output_grad_pipe;
  Pipeline<2> score_pipe;
  Pipeline<kMaskStages> mask_pipe;

  JAX_GQA_INLINE void init_barriers() {
    work.init();
    key_pipe.init(1, kConsumerWarps);
    query_pipe.init(1, kConsumerWarps);
    output_grad_pipe.init(1, kConsumerWarps);
    score_pipe.init(kConsumerWarps, kConsumerWarps);
    mask_pipe.init(1, kConsumerWarps);
  }
};

// Calls visit(query tile, head within the group) for each step of an item. Going from the last
// tile to the first keeps the blocks of a causal head on the same queries, which L2 then holds.
template <class Visit>
JAX_GQA_INLINE void for_each_step(const Work& work, const Problem& problem, Visit visit) {
  const int first = uniform(work.blocks.begin);
  int tile = uniform(work.blocks.end) - 1, member = 0;
#pragma unroll 1
  do {
    visit(tile, member);
    if (++member == problem.group) member = 0, --tile;
  } while (tile >= first);
}

}  // namespace jax_gqa
