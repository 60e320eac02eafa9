// What the main backward kernel's warps have in common: shared memory, the order of the steps, and
// how gradients leave.
#pragma once

#include "../../../arch/sm90/wgmma.cuh"
#include "../tile_scheduler.cuh"
#include "order.cuh"

namespace jax_gqa::sm90 {

constexpr int kConsumerWarps = 8;  // those that work out P and dS
static_assert(kKeyTile <= 128 && kQueryTile <= 128);

// The producing warps other than the loader. Each assists at every third step.
constexpr int kAssistants = 3;
static_assert(kDropoutStages == kAssistants);

// Whether an assistant says when a step's dQ may be added.
constexpr bool kGatesSums = kClearsOnDemand || kProducersMayKeepOrder;

constexpr int kOwnKeys = kKeyTile / kKeyParts;

// Whether one load brings queries to both parts of the keys. With segments, a CTA must clear its
// own tiles' padding.
constexpr bool kMulticasts = kKeyParts > 1 && !kSegments;

// What a CTA needs of the other half of the keys, for its own channels of dQ.
struct PeerTiles {
  static constexpr int kChunks = (kHeadChunks + 1) / 2;
  JAX_GQA_INLINE static int first_chunk() { return key_part() * (kHeadChunks - kChunks); }

  SharedTile<kOwnKeys, kChunks * kChunkChannels> keys;
  SharedTile<kOwnKeys, kQueryTile> score_grads[kScoreGradStages];
};

using PartialSums = PairSums<kQueryTile, /*kSlots=*/1>;  // of the scores and of dP, in turn

// Each warp has its own part of these.
struct WideBuffers {
  static constexpr int kStagedGroups = 4;  // half a Slab

  Slab handed_weights[4];
  float4 query_grads[kSumStages][4][kStagedGroups][kLanes];  // on their way to the sum
};

struct BackwardShared {
  SharedTile<kOwnKeys, kHeadDim> keys;
  SharedTile<kOwnKeys, kValueDim> values;
  SharedTile<kQueryTile, kHeadDim> queries[kQueryStages];
  SharedTile<kQueryTile, kValueDim> output_grads[kOutputGradStages];
  SharedTile<kOwnKeys, kQueryTile> score_grads[kScoreGradStages];
  union {  // no kernel has two of these, and an empty member would cost the next its alignment
    BiasTiles::Stages bias_stages;
    OptionalStages<PeerTiles, kKeyParts - 1> peer;
    OptionalStages<PartialSums::Slots, kChannelParts - 1> partial_sums;
  };
  OptionalStages<WideBuffers, kWide> wide;
  OptionalStages<BackwardDropout, kDropout * kDropoutStages> dropout;
  RowTerms row_terms[kQueryStages];

  TileScheduler scheduler;
  Barrier landed;
  Pipeline<1> key_pipe;  // one step for each item of work
  Pipeline<kQueryStages> query_pipe;
  Pipeline<kOutputGradStages> output_grad_pipe;
  Pipeline<kScoreGradStages> score_pipe;  // this and the next serve the wide consumers
  Pipeline<1> weight_pipe;
  Pipeline<kDropoutStages> dropout_pipe;
  Pipeline<kAssistants> sum_gate;
  BiasTiles bias;
  OptionalStages<PartialSums, kChannelParts - 1> pair_sums;

  JAX_GQA_INLINE void init_barriers() {
    scheduler.init();
    landed.init(1);
    constexpr int kReaders = kConsumerWarps * (1 + kMulticasts);
    key_pipe.init(1 + kKeyParts, kConsumerWarps + 4 * kWide);  // values, and each part's keys
    query_pipe.init(2, kReaders);                              // queries and their terms
    output_grad_pipe.init(1, kReaders);
    score_pipe.init(kOwnKeys / 16, kKeyTile / 16);
    weight_pipe.init(4, 4);
    dropout_pipe.init(1, kConsumerWarps);
    sum_gate.init(1, kConsumerWarps);
    bias.init();
    if constexpr (kChannelParts > 1) pair_sums[0].init();
  }

  // The dropout flags of a warp's 16 keys.
  JAX_GQA_INLINE BackwardDropout::Flags read_flags(u32 step, int warp_row) {
    if constexpr (kDropout) return dropout[dropout_pipe.wait(step)].read(warp_row);
    return {};
  }

  JAX_GQA_INLINE void release_flags(u32 step) {
    if constexpr (kDropout) dropout_pipe.release(step);
  }

  // A consumer's warp waits until it may add the dQ of `step`.
  JAX_GQA_INLINE void wait_to_add(const BackwardParams& params, const Work& work, u32 step,
                                  QueryGradTarget target, int warp) {
    if (consumers_keep_order(work)) target.wait_for_earlier_keys(params, work, warp);
    if constexpr (kGatesSums) {
      sum_gate.wait(step);
      sum_gate.release(step);
    }
  }
};

// A warp's place among the steps of an item. Their order brings the running blocks to the same
// queries at nearly the same time, while L2 holds them.
//
// Under a causal mask, a first round of items starts together at the last tile of queries, and
// stays together by taking each tile's heads in turn. Those items end one after another, just as
// far apart as the next round's diagonals lie. So that round stays together by rising from its
// diagonals. Under a window each item starts further on, and trails the least by finishing a head
// first.
class StepIterator {
 public:
  JAX_GQA_INLINE StepIterator(const BackwardParams& params, const Work& work)
      : blocks_(params.problem, params.mods, work) {}

  JAX_GQA_INLINE const BlockIterator& blocks() const { return blocks_; }
  JAX_GQA_INLINE int member() const { return member_; }  // the head, within the item's

  // False if this was the last step. `interleaved_heads` is the work's, which a caller may hold.
  JAX_GQA_INLINE bool advance(const BackwardParams& params, const Work& work,
                              int interleaved_heads) {
    if (interleaved_heads > 0) {
      if (++member_ < interleaved_heads) return true;
      member_ = 0;
    }
    if (blocks_.advance(params.problem, params.mods, work)) return true;
    if (interleaved_heads > 0 || ++member_ == uniform(work.members)) return false;
    blocks_ = BlockIterator(params.problem, params.mods, work);
    return true;
  }

 private:
  BlockIterator blocks_;
  int member_ = 0;
};

// Calls visit(blocks, member) for each step of an item.
template <class Visit>
JAX_GQA_INLINE void for_each_step(const BackwardParams& params, const Work& work, Visit visit) {
  StepIterator steps(params, work);
#pragma unroll 1
  do {
    visit(steps.blocks(), steps.member());
  } while (steps.advance(params, work, uniform(work.interleaved_heads)));
}

// Writes a warp's 16 rows of dV, or of dK, straight from registers, so that the next keys can load
// meanwhile. If other items have other heads of the group, it adds to their sum instead.
template <bool kOfValues, int kChannels>
JAX_GQA_INLINE void write_key_rows(const BackwardParams& params, const Work& work, int warp_row,
                                   Fragment<kChannels>& grad) {
  const Problem& problem = params.problem;
  const float factor = (kOfValues ? 1 : scale_of(problem, work.flat_kv_head)) *
                       dropout_of(problem, work.flat_kv_head).rescale;
  grad.scale_rows({factor, factor});
  const int first = channel_part() * kChannels;
  if (params.schedule.parts > 1) {
    KeyGradSum& sum =
        *key_grad_sum(params, work.flat_kv_head * params.schedule.tiles + work.tile());
    add_fragment(
        &sum.slabs[warp_row / 16][(kOfValues ? kAllHeadChunks : 0) + first / kChunkChannels], grad);
    return;
  }
  const Strided& array = kOfValues ? params.value_grad : params.key_grad;
  const int row = work.first_row + warp_row;
  packed(grad).store(work.sequence(problem).key_row(array, work.kv_head, row) + first,
                     array.row_stride, problem.keys - row,
                     (kOfValues ? problem.value_dim : problem.head_dim) - first);
}

}  // namespace jax_gqa::sm90
