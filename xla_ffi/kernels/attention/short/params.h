// The arguments of the kernels for short sequences. The handlers fill them in.
#pragma once

#include "../../arch/divisor.h"
#include "../portable/params.h"

namespace jax_gqa::short_keys {

// A block has one of `places`, and of that place's `steps` takes one in every `parts`. Adjacent
// blocks have adjacent places, so together they read whole tokens.
//
//   Kernel                      A place is                     A step is
//   with kOneTile               a KV head                      a sequence
//   without                     a KV head of a sequence        a tile of rows
//   score_grad                  a tile of the result           a head that shares it
struct Split {
  Divisor places;
  u32 parts, steps;
};

struct Inputs : portable::Inputs {
  Split split;
  Divisor kv_heads;
  Divisor packed_heads;  // row r is token r / packed_heads of head r % packed_heads
};

struct ForwardParams : Inputs {
  Strided output, low_bits;
  const float* sinks;
  float* max_logit;
  ModArrays mods;
};

struct BackwardParams : Inputs {
  Strided output_grad, query_grad, key_grad, value_grad;
  const float* lse_grad;  // or null
  float* delta;           // or null
  float* partials;        // [parts, batch, kv_heads, keys, head_dim + value_dim], or null
  ModArrays mods;
};

struct ScoreGradParams : Inputs {
  Strided output_grad;
  const float* delta;
  Divisor group;
  Broadcast sums;
  float* partials;  // [parts, *sums], or null
  ModArrays mods;
};

}  // namespace jax_gqa::short_keys
