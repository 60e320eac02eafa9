// What the three backward kernels hand to each other through global memory.
#pragma once

#include "work.cuh"

namespace jax_gqa {

// For each query of a tile. The weight of a score is exp2((score - shift) * log2(e) + offset).
struct alignas(16) RowTerms {
  float offset[kQueryTile];  // -inf for a row that sees no key
  float delta[kQueryTile];   // (sum(dO * O) - the log-sum-exp's gradient) / dropout's rescale
  float shift[kQueryTile];
  u32 shifted;  // whether any shift is not 0, which only huge scores need
};

// One warp's fragment of dQ, 16 queries by 64 channels, in an order that needs no shuffling.
struct QueryGradSlab {
  float4 groups[8][32];  // [group of columns, lane]
};

constexpr int kHeadChunks = (kHeadDim + kChunkChannels - 1) / kChunkChannels;

// The sum of dS K over the key tiles, for one tile of queries.
struct QueryGradSum {
  QueryGradSlab slabs[kHeadChunks][kQueryTile / 16];
};

JAX_GQA_INLINE u32 query_tiles(const Problem& problem) {
  return u32(problem.queries + kQueryTile - 1) / kQueryTile;
}

// Indexes both workspaces.
JAX_GQA_INLINE u32 flat_query_tile(const Problem& problem, u32 flat_head, u32 tile) {
  return flat_head * query_tiles(problem) + tile;
}

JAX_GQA_INLINE RowTerms* row_terms(const BackwardParams& params, u32 flat_tile) {
  return reinterpret_cast<RowTerms*>(params.row_terms) + flat_tile;
}

JAX_GQA_INLINE QueryGradSum* query_grad_sum(const BackwardParams& params, u32 flat_tile) {
  return reinterpret_cast<QueryGradSum*>(params.query_grad_sums) + flat_tile;
}

}  // namespace jax_gqa
