// What the three backward kernels hand to each other through global memory.
#pragma once

#include "../../../arch/sm90/atomics.cuh"
#include "../row_terms.cuh"

namespace jax_gqa::sm90 {

// One warp's fragment of 16 rows by 64 columns, in an order that needs no shuffling.
struct Slab {
  float4 groups[8][32];  // [group of columns, lane]
};

// Adds the first `groups` of a warp's fragment to consecutive slabs in global memory.
template <int kColumns>
JAX_GQA_INLINE void add_fragment(Slab* sums, Fragment<kColumns>& part, int first_group = 0,
                                 int groups = kColumns / 8) {
  JAX_GQA_UNROLL
  for (int group = 0; group < part.kGroups; ++group) {
    if (group >= groups) break;
    add_to_global(&sums[group / 8].groups[first_group + group % 8][lane()], &part.at(group, 0, 0));
  }
}

constexpr int kHeadChunks = (kHeadDim + kChunkChannels - 1) / kChunkChannels;
constexpr int kValueChunks = (kValueDim + kChunkChannels - 1) / kChunkChannels;
// Those are a CTA's, and these the arrays'.
constexpr int kAllHeadChunks = kChannelParts * kHeadChunks;
constexpr int kAllValueChunks = kChannelParts * kValueChunks;

// dK and then dV of one tile of keys, summed over the parts of a group. Used only if it has
// several.
struct KeyGradSum {
  Slab slabs[kKeyTile / 16][kAllHeadChunks + kAllValueChunks];
};

JAX_GQA_INLINE KeyGradSum* key_grad_sum(const BackwardParams& params, u32 flat_key_tile) {
  return reinterpret_cast<KeyGradSum*>(params.key_grad_sums) + flat_key_tile;
}

// The sum of dS K over the key tiles, for one tile of queries.
struct QueryGradSum {
  Slab slabs[kAllHeadChunks][kQueryTile / 16];
};

// Of a chunk of dQ's sums. Those past the head size are never touched.
JAX_GQA_INLINE int real_groups(int chunk) {
  constexpr int kOfLast = (kHeadDim - 1) % kChunkChannels / 8 + 1;
  return kHeadChunks > 1 && chunk < kHeadChunks - 1 ? 8 : kOfLast;
}

JAX_GQA_INLINE u32 query_tiles(const Problem& problem) {
  return u32(problem.queries + kQueryTile - 1) / kQueryTile;
}

// Indexes the workspaces that follow.
JAX_GQA_INLINE u32 flat_query_tile(const Problem& problem, u32 flat_head, u32 tile) {
  return flat_head * query_tiles(problem) + tile;
}

JAX_GQA_INLINE RowTerms* row_terms(const BackwardParams& params, u32 flat_tile) {
  return reinterpret_cast<RowTerms*>(params.row_terms) + flat_tile;
}

JAX_GQA_INLINE QueryGradSum* query_grad_sum(const BackwardParams& params, u32 flat_tile) {
  return reinterpret_cast<QueryGradSum*>(params.query_grad_sums) + flat_tile;
}

// With kClearsOnDemand; see ensure_cleared.
enum SumState : u32 { kUnused, kClaimed, kCleared };

JAX_GQA_INLINE u32* sum_state(const BackwardParams& params, u32 flat_tile) {
  return params.sum_states + flat_tile;
}

// One more than the last key tile that has added to a warp's part of the sum; 0 before any.
JAX_GQA_INLINE u32* last_adder(const BackwardParams& params, u32 flat_tile, int warp) {
  return params.last_adders + i64(flat_tile) * kAddersPerTile + warp;
}

// With kClearsOnDemand, the first block to reach a tile of dQ's sums zeroes it. That overlaps the
// products, and leaves the zeros in L2 for the additions.
//
// A whole warp returns once the tile has been zeroed. Whoever claims it waits for nothing.
JAX_GQA_INLINE void ensure_cleared(const BackwardParams& params, u32 flat_tile) {
  u32* state = sum_state(params, flat_tile);
  u32 found = kCleared;
  if (elected()) found = replace_if_equal(state, kUnused, kClaimed);
  sync_wave();
  if (any_lane(found == kUnused)) {
    float4* own = reinterpret_cast<float4*>(query_grad_sum(params, flat_tile)) + lane();
#pragma unroll 16
    for (int first = 0; first < sizeof(QueryGradSum) / 16; first += 32) {
      if (first / 32 % 8 < real_groups(first / (16 * kQueryTile))) own[first] = {};
    }
    sync_wave();
    announce_if(elected(), state, kCleared);
  } else if (any_lane(found == kClaimed)) {
    wait_until_equal(state, kCleared);
  }
}

}  // namespace jax_gqa::sm90
