// How a pair of CTAs shares an item of work. docs/internals/wide-heads.md explains both ways.
//
// With two kChannelParts, each CTA has kHeadDim and kValueDim of the arrays' channels. With two
// kKeyParts, each has half of the backward pass's tile of keys, and with two kQueryParts, of the
// tangent's queries.
#pragma once

#include "../../arch/sm90/pair.cuh"

namespace jax_gqa::sm90 {

static_assert(kChannelParts * kKeyParts * kQueryParts == kClusterCtas);

JAX_GQA_INLINE int channel_part() { return kChannelParts > 1 ? rank_in_pair() : 0; }
JAX_GQA_INLINE int key_part() { return kKeyParts > 1 ? rank_in_pair() : 0; }
JAX_GQA_INLINE int query_part() { return kQueryParts > 1 ? rank_in_pair() : 0; }

JAX_GQA_INLINE int first_head_channel() { return channel_part() * kHeadDim; }
JAX_GQA_INLINE int first_value_channel() { return channel_part() * kValueDim; }

}  // namespace jax_gqa::sm90
