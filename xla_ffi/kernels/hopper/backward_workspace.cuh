// What the three backward kernels hand to each other through global memory.
#pragma once

#include "row_terms.cuh"

namespace jax_gqa {

// One warp's fragment of 16 rows by 64 columns, in an order that needs no shuffling.
struct Slab {
  float4 groups[8][32];  // [group of columns, lane]
};

constexpr int kHeadChunks = (kHeadDim + kChunkChannels - 1) / kChunkChannels;

// The sum of dS K over the key tiles, for one tile of queries.
struct QueryGradSum {
  Slab slabs[kHeadChunks][kQueryTile / 16];
};

JAX_GQA_INLINE u32 query_tiles(const Problem& problem) {
  return u32(problem.queries + kQueryTile - 1) / kQueryTile;
}

// Indexes all the workspaces.
JAX_GQA_INLINE u32 flat_query_tile(const Problem& problem, u32 flat_head, u32 tile) {
  return flat_head * query_tiles(problem) + tile;
}

JAX_GQA_INLINE RowTerms* row_terms(const BackwardParams& params, u32 flat_tile) {
  return reinterpret_cast<RowTerms*>(params.row_terms) + flat_tile;
}

JAX_GQA_INLINE QueryGradSum* query_grad_sum(const BackwardParams& params, u32 flat_tile) {
  return reinterpret_cast<QueryGradSum*>(params.query_grad_sums) + flat_tile;
}

// One more than the last key tile whose consumer warp `warp` has added to the sum; 0 before any.
JAX_GQA_INLINE u32* last_adder(const BackwardParams& params, u32 flat_tile, int warp) {
  return params.last_adders + i64(flat_tile) * kAddersPerTile + warp;
}

}  // namespace jax_gqa
