// The latent kernel's shared memory, and how blocks of keys get there.
#pragma once

#include "../../arch/sm90/wgmma.cuh"
#include "stream_k.cuh"

namespace jax_gqa::latent {

constexpr int kHalfChannels = kValueChannels / 2, kRopeChannels = kKeyChannels - kValueChannels;
constexpr int kHalfChunks = kHalfChannels / kChunkChannels, kRopeChunk = 2 * kHalfChunks;
constexpr int kScoreWarps = 4, kOutputWarps = 8;
constexpr int kStages = 3;
constexpr int kRoundSplits = 8;  // that are planned at once
static_assert(kQueryTile == 64 && kKeyTile == kRopeChannels);

// After Q K^T, the block's weights replace the chunk of channels that are no values.
using KeyBlock = StripTile<kKeyTile, kKeyChannels>;

struct Shared {
  KeyBlock keys[kStages];

  // The channels of the queries that registers have no room for.
  StripTile<kQueryTile, kRopeChannels> query_rope;
  SharedSlice query_slice;

  // What the two rows of each quad are multiplied by. A correction announces each block's weights,
  // and a normaliser follows a split's last.
  float2 factors[32];
  Pipeline<1> factor_pipe;

  Split splits[kRoundSplits];
  int split_count;
  StreamKScheduler scheduler;
  Pipeline<1> plan_pipe;  // one step for each round

  Pipeline<kStages> key_pipe;
  StageBarriers<kStages> turns;  // of P V on the tensor cores

  JAX_GQA_INLINE void init_barriers() {
    key_pipe.init(1, kOutputWarps * kTeamSize);
    turns.init(kScoreWarps);
    plan_pipe.init(1, kScoreWarps + kOutputWarps);
    factor_pipe.init(kScoreWarps, kOutputWarps);
  }
};

// No registers are left for a producer, so each output warp also loads a strip of every block.
// The CTAs of a team are a cluster: they take alternate strips, and multicast them.
class KeyLoader {
 public:
  // `warp` counts through both output warpgroups.
  JAX_GQA_INLINE KeyLoader(const Params& params, Shared& shared, int warp)
      : params_(params), shared_(shared), strip_(warp * kTeamSize + block_index() % kTeamSize) {}

  // Fills the pipeline from a new round of splits, whose first step is `step`.
  JAX_GQA_INLINE void start_round(u32 step) {
    split_ = -1, blocks_ = {};
    advance();
#pragma unroll 1
    for (int ahead = 0; ahead < kStages; ++ahead) load_next(step + ahead);
  }

  // If the round has another block, waits for the step's stage and loads it there.
  JAX_GQA_INLINE void load_next(u32 step) {
    if (blocks_.empty()) return;
    if (strip_ < kStrips) {
      const CachePolicy policy(/*passes_through=*/uniform(shared_.splits[split_].reads_keys_once));
      KeyBlock& keys = shared_.keys[shared_.key_pipe.acquire(step)];
      Barrier& full = shared_.key_pipe.full[step];
      if (elected()) {
        if (strip_ < kTeamSize) full.arrive_expecting(sizeof(keys));
        const TmaAddress from(params_.key_map, place_.page, 0, place_.slot, place_.filled,
                              params_.cache.page_size);
        tma_multicast<kTeamSize>(keys.strip(strip_), from, /*channel=*/0, full, policy);
      }
      sync_wave();
    }
    advance();
  }

 private:
  static constexpr int kStrips = kKeyTile / kStripRows;
  static_assert(kStrips <= kOutputWarps);

  struct Place {
    int page, slot, filled;
  };

  // Finds the next block a step before its stage is free, which hides the page table's latency.
  JAX_GQA_INLINE void advance() {
    if (++blocks_.begin >= blocks_.end) {
      if (++split_ == uniform(shared_.split_count)) return;
      const Range blocks = shared_.splits[split_].blocks;
      blocks_ = {uniform(blocks.begin), uniform(blocks.end)};
    }
    place_ = locate(shared_.splits[split_], blocks_.begin * kKeyTile + strip_ * kStripRows);
  }

  // The tensor map holds each page as a sequence of its own, so TMA zeroes unused slots.
  JAX_GQA_INLINE Place locate(const Split& split, int key) const {
    const CacheIndex& cache = params_.cache;
    const int heads_before = kPaged ? 0 : split.rows.sequence * params_.problem.kv_heads;
    const int layer = (heads_before + split.rows.kv_head) * cache.layers + layer_;
    if constexpr (!kPaged) return {layer, key, split.bounds.keys};
    const KVLayout<kCached, kPaged> layout = {&cache};
    const int page = layout.page_of(split.rows.sequence, smaller(key, params_.problem.keys - 1));
    const int slot = u32(key) % cache.page_size;
    return {layer * cache.pages + cache.confined(page), slot,
            layout.stored_slots(split.bounds, key - slot)};
  }

  const Params& params_;
  Shared& shared_;
  const int strip_;  // of each block
  const int layer_ = uniform(params_.cache.chosen_layer());
  int split_;
  Range blocks_;  // that the split has left
  Place place_;
};

}  // namespace jax_gqa::latent
