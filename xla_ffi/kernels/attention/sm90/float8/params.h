// The arguments of the float8 forward pass.
#pragma once

#include "../params.h"

namespace jax_gqa::sm90 {

constexpr int kKeySamples = 64;

// What the rounding kernel leaves for the main one. Padding is 0.
struct Rounded {
  u8* keys;    // [batch, key, kv_head, channel]
  u8* values;  // [batch, kv_head, block, channel, key]; see column_of_float8
  float*
      block_scales;  // [batch, kv_head, block, 2], of keys and values; 0 if tokens have their own
  u8* token_scales;  // [batch, kv_head, block, 2, key]; only where they do
  int blocks;

  JAX_GQA_INLINE i64 flat_block(u32 flat_kv_head, int block) const {
    return i64(flat_kv_head) * blocks + block;
  }
};

struct Float8Params {
  Strided key, value;
  const int* key_samples;  // [batch, kv_heads, sample]: indices of keys, or -1
  float* key_center;       // [batch, kv_heads, channel]; subtracted from every key
  Rounded rounded;
  ForwardParams forward;  // whose maps of keys and values describe the rounded ones

  JAX_GQA_INLINE float* center_of(u32 flat_kv_head, int channels) const {
    return key_center + i64(flat_kv_head) * channels;
  }
};

}  // namespace jax_gqa::sm90
