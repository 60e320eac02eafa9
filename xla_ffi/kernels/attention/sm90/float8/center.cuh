// What a head's keys have in common. `_key_center` in _attention/float8.py is the same, and says
// why.
#pragma once

#include "rounding.cuh"

namespace jax_gqa::sm90 {

struct SampledKeys {
  uint4 units[kKeySamples][kHeadDim / 8];
  float lengths[kKeySamples];  // infinite for a sample that cannot be used
};

// A quad loads each sample.
JAX_GQA_INLINE void load_samples(const Float8Params& params, u32 flat_kv_head,
                                 SampledKeys& samples) {
  static_assert(kHelperThreads == 4 * kKeySamples);
  const Problem& problem = params.forward.problem;
  const int sample = threadIdx.x / 4;
  const u32 key = __ldg(params.key_samples + i64(flat_kv_head) * kKeySamples + sample);
  const Element* row = params.key.row<Element>(flat_kv_head / problem.kv_heads,
                                               flat_kv_head % problem.kv_heads, key);
  float length = 0;
  JAX_GQA_UNROLL
  for (int first = 0; first < kHeadDim / 8; first += 4) {
    const int unit = first + place_in_quad();
    const uint4 bits =
        load_once_if(key < u32(problem.keys) && 8 * unit < problem.head_dim, row + 8 * unit);
    samples.units[sample][unit] = bits;
    Channels::of(bits).map([&](float x, int) { return length += fabsf(x); });
  }
  length = quad_sum(length);
  if (leads_quad())
    samples.lengths[sample] = length > 0 && length < 0x1p120f ? length : -minus_infinity();
}

// A CTA takes one head.
JAX_GQA_INLINE void find_center(const Float8Params& params, u32 flat_kv_head,
                                SampledKeys& samples) {
  load_samples(params, flat_kv_head, samples);
  sync_block();
  if (threadIdx.x >= kHeadDim) return;
  float shortest = kLargestFloat, anchor = kLargestFloat;
  for (const float length : samples.lengths) {
    anchor = fminf(anchor, fmaxf(shortest, length));
    shortest = fminf(shortest, length);
  }
  float sum = 0, count = 0;
  for (int i = 0; i < kKeySamples; ++i) {
    const bool chosen = anchor <= samples.lengths[i] && samples.lengths[i] / 2 <= anchor;
    const float x =
        unpack<kBfloat16>(reinterpret_cast<const Element*>(samples.units[i])[threadIdx.x]).x;
    sum += chosen ? x : 0;
    count += chosen;
  }
  params.center_of(flat_kv_head, kHeadDim)[threadIdx.x] = sum / fmaxf(count, 1);
}

}  // namespace jax_gqa::sm90
