// What Hopper adds to the wave layer.
#pragma once

#include "../wave.cuh"

namespace jax_gqa {

constexpr int kWarpgroupThreads = 128;

// The tests ask for this build where compute-sanitizer would not follow the usual one.
#ifdef JAX_GQA_UNDER_SANITIZER
constexpr bool kUnderSanitizer = true;
#else
constexpr bool kUnderSanitizer = false;
#endif

// Whether the main kernel's CTAs run in pairs; see pair.cuh.
#ifdef JAX_GQA_PAIRED
constexpr bool kPaired = true;
#else
constexpr bool kPaired = false;
#endif

JAX_GQA_INLINE int warp_in_group() { return uniform(threadIdx.x / 32 % 4); }
JAX_GQA_INLINE int warpgroup() { return uniform(threadIdx.x / kWarpgroupThreads); }

// True in one lane of a converged warp, the same one each time.
JAX_GQA_INLINE bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

JAX_GQA_INLINE u32 ballot(bool holds) { return __ballot_sync(kAllLanes, holds); }
JAX_GQA_INLINE bool all_lanes(bool holds) { return __all_sync(kAllLanes, holds); }
JAX_GQA_INLINE bool any_in_block(bool holds) { return __syncthreads_or(holds); }

template <class Integer>
JAX_GQA_INLINE Integer smallest_in_warp(Integer value) {
  return __reduce_min_sync(kAllLanes, value);
}

template <class Integer>
JAX_GQA_INLINE Integer largest_in_warp(Integer value) {
  return __reduce_max_sync(kAllLanes, value);
}

JAX_GQA_INLINE u32 sum_in_warp(u32 value) { return __reduce_add_sync(kAllLanes, value); }

// Gives this warpgroup's threads `kCount` registers each, from or to the block's pool.
template <int kCount>
JAX_GQA_INLINE void set_registers() {
  constexpr int kAtLaunch = 65536 / kThreads / 8 * 8;
  if constexpr (kAtLaunch > 255) {
    return;  // each already has all that a thread can
  } else if constexpr (kCount > kAtLaunch) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
  }
}

// Each nibble of `selector` picks a byte of (high, low). With 8 added, it spreads that byte's sign.
JAX_GQA_INLINE u32 select_bytes(u32 low, u32 high, u32 selector) {
  u32 selected;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(selected) : "r"(low), "r"(high), "r"(selector));
  return selected;
}

// `word`, with the top bit of each byte taken from `tops`.
JAX_GQA_INLINE u32 with_top_bits(u32 word, u32 tops) {
  u32 merged;
  asm("lop3.b32 %0, %1, %2, 0x80808080, 0xE4;" : "=r"(merged) : "r"(tops), "r"(word));
  return merged;
}

// A word with its lowest `count` bits set, or all if `count` is above 32.
JAX_GQA_INLINE u32 lowest_bits(int count) { return __funnelshift_lc(~0u, 0, count); }

JAX_GQA_INLINE void prefetch_to_l1(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(global)));
}

JAX_GQA_INLINE void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(global)));
}

// Its relative error is up to 1.1e-5.
JAX_GQA_INLINE float hardware_tanh(float y) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(y));
  return y;
}

}  // namespace jax_gqa
