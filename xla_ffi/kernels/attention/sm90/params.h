// The arguments of the Hopper kernels. The handlers fill them in.
#pragma once

#include "../../arch/sm90/tensor_map.h"
#include "../../cache/kv_layout.h"
#include "../common/mod_arrays.h"
#include "../common/problem.h"

namespace jax_gqa::sm90 {

// Finds a head's slice of a shared array with no division, so that no kernel need keep it.
struct SliceStrides {
  u32 of_batch, of_kv_head, of_head;

  // `head` counts through all of a sequence's query heads.
  JAX_GQA_INLINE u32 slice(u32 batch, u32 kv_head, u32 head) const {
    return batch * of_batch + kv_head * of_kv_head + head * of_head;
  }
};

// For a user's functions, and for skipping blocks. Like ModArrays, it must come last.
struct Mods {
  // [slice of the tiles, row tile], or null: the tile that the scheduler takes in this one's place.
  const int* tile_order;
  const u32* edge_bits;  // see tiles/params.h
  u32 slots;
  SliceStrides tile_strides, aux_strides[2 * kMostAux];
  // Its `tiles` are the kernel's own, [row tile, block], and alike for all the heads of an item.
  // The arrays of columns and of diagonals may be read as far as whole tiles reach.
  ModArrays arrays;
};

// For one part of the heads, what comes before a sequence; see forward_splits.cuh.
struct alignas(16) SequenceSplits {
  u32 first_item;
  u32 first_row, first_partial;  // of the rows that are split
  u32 splits;                    // of each of its own tiles
};

constexpr int kMostWaves = 4;  // so at most that many items for each CTA write partial results

struct Splits {
  SequenceSplits* sequences;  // one more than the batch
  float* partials;
  u32 ctas;
};

struct ForwardParams {
  TensorMap query_map, key_map, value_map, output_map, low_bits_map, bias_map;
  Problem problem;
  Schedule schedule;
  Strided output, low_bits;
  u32* claimed_blanks;  // follows the schedule's count; see BlankTiles
  const float* sinks;
  CacheIndex cache;
  int strip_rows;  // of a pool's tensor maps; it divides both a page and a tile of keys
  Splits splits;
  const float *key_scales, *value_scales;  // for each row of an 8-bit cache, or null
  float* max_logit;
  Mods mods;
};

struct BackwardParams {
  TensorMap query_map, key_map, value_map, output_grad_map, bias_map;
  Problem problem;
  Schedule schedule;
  Strided query, output, low_bits, output_grad, query_grad, key_grad, value_grad;
  const float* lse_grad;  // or null
  float* scale_grad;
  float* delta;  // or null
  // See backward/workspace.cuh.
  u32 all_query_tiles;
  float* key_grad_sums;
  float* row_terms;
  float* query_grad_sums;
  u32* sum_states;
  u32* last_adders;
  Mods mods;
};

struct TangentParams {
  TensorMap query_map, key_map, value_map;
  TensorMap query_tangent_map, key_tangent_map, value_tangent_map, output_map, low_bits_map;
  Problem problem;
  Schedule schedule;
  Strided output, low_bits, output_tangent;
  const float *sinks, *sink_tangents;
  ScoreModArrays score_mod_tangents;  // the bias's is optional
  float* lse_tangent;
  Mods mods;
};

struct ScoreGradParams {
  TensorMap query_map, key_map, value_map, output_grad_map;
  Problem problem;
  const float* delta;
  Broadcast sums;      // float32 if it has one row, else of the bias's type
  u32 tiles, sharers;  // of `sums`
  u32* claimed;        // tiles; starts at 0
  ScoreModGrad wanted;
  Mods mods;  // never read
};

// Each of the backward kernel's consumer warps adds to its own part of a tile's dQ.
constexpr int kAddersPerTile = 8;

}  // namespace jax_gqa::sm90
