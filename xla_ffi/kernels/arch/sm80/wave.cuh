// The wave layer for NVIDIA GPUs from sm_80. See ../wave.cuh.
#pragma once

#include "../base.h"

#define JAX_GQA_KERNEL(threads, resident_blocks) \
  extern "C" __global__ void __launch_bounds__(threads, resident_blocks)
#define JAX_GQA_PARAMS const __grid_constant__

namespace jax_gqa {

constexpr int kLanes = 32, kLaneRows = 2;
constexpr int kQuadStep = 1;  // from one lane of a quad to the next
constexpr u32 kAllLanes = ~0u;

extern __shared__ __align__(1024) u8 block_memory[];

JAX_GQA_INLINE u32 thread_index() { return threadIdx.x; }
JAX_GQA_INLINE u32 block_threads() { return blockDim.x; }
JAX_GQA_INLINE u32 block_index() { return blockIdx.x; }
JAX_GQA_INLINE int lane() { return threadIdx.x % 32; }

// `value`, but what follows from it is worked out where it is used, not kept in registers.
JAX_GQA_INLINE u32 afresh(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

// `pointer`, but kept in registers. The compiler would work it out again at every step of a loop.
template <class Value>
JAX_GQA_INLINE Value* held(Value* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

JAX_GQA_INLINE int fragment_row(int half) { return lane() / 4 + 8 * half; }
JAX_GQA_INLINE int fragment_column(int group) { return lane() % 4 * 2 + 8 * group; }
// fragment_column(group) - fragment_column(0)
JAX_GQA_INLINE constexpr int column_step(int group) { return 8 * group; }

JAX_GQA_INLINE void sync_wave() { __syncwarp(); }
JAX_GQA_INLINE void sync_block() { __syncthreads(); }
JAX_GQA_INLINE bool all_in_block(bool holds) { return __syncthreads_and(holds); }

// From sm_90, the blocks of a cluster run at once and can wait for each other.
#define JAX_GQA_CLUSTER_KERNEL(threads, blocks) JAX_GQA_KERNEL(threads, 1) __cluster_dims__(blocks)

JAX_GQA_INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

template <class Word>
JAX_GQA_INLINE Word shuffle(Word value, int source) {
  return __shfl_sync(kAllLanes, value, source);
}
JAX_GQA_INLINE float shuffle_xor(float value, int bits) {
  return __shfl_xor_sync(kAllLanes, value, bits);
}

// Tells the compiler that all lanes hold the same value, so it may use a uniform register.
template <class Word>
JAX_GQA_INLINE Word uniform(Word value) {
  return shuffle(value, 0);
}

JAX_GQA_INLINE bool any_lane(bool holds) { return __any_sync(kAllLanes, holds); }

// kLanes if there is none.
JAX_GQA_INLINE int first_lane(bool holds) { return __clz(__brev(__ballot_sync(kAllLanes, holds))); }

// Two 16-bit elements in a word, `low` first in memory.
template <bool kAsBfloat16>
JAX_GQA_INLINE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kAsBfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <bool kAsBfloat16>
JAX_GQA_INLINE float2 unpack(u32 pair) {
  float2 values = {__uint_as_float(pair << 16), __uint_as_float(pair & ~0xffffu)};
  if constexpr (!kAsBfloat16) {
    asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
  }
  return values;
}

JAX_GQA_INLINE u32 upper_halves(u32 low, u32 high) { return __byte_perm(low, high, 0x7632); }

// Byte i is the one that hexadecimal digit i of `order` names: 0 to 3 of `low`, 4 to 7 of `high`.
JAX_GQA_INLINE u32 permuted_bytes(u32 low, u32 high, u32 order) {
  return __byte_perm(low, high, order);
}

// Each word holds two float16.
JAX_GQA_INLINE u32 float16_sums(u32 a, u32 b) {
  u32 sums;
  asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sums) : "r"(a), "r"(b));
  return sums;
}
JAX_GQA_INLINE u32 float16_products(u32 a, u32 b) {
  u32 products;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(products) : "r"(a), "r"(b));
  return products;
}

constexpr bool kHasTf32 = true;

// Ties go to even on Hopper, where that is one instruction. Ties away from zero take three.
JAX_GQA_INLINE float rounded_to_tf32(float x) {
  u32 bits;
  if constexpr (__CUDA_ARCH__ == 900) {
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  } else {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  }
  return __uint_as_float(bits);
}

constexpr bool kHasFloat8Conversions = __CUDA_ARCH__ >= 890;

// To float8_e5m2 or float8_e4m3fn. NaN stays NaN, but all else stops at the largest finite number.
template <bool kAsE5m2>
JAX_GQA_INLINE u32 saturated_float8(float x) {
  u16 pair;
  if constexpr (kAsE5m2) {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(x));
  } else {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(x));
  }
  return pair;
}

// Two float16 from the float8_e4m3fn in the lower or upper half of `word`.
JAX_GQA_INLINE u32 widened_float8_pair(u32 word, bool upper) {
  u32 wide[2];
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2;"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
      : "=r"(wide[0]), "=r"(wide[1])
      : "r"(word));
  return wide[upper];
}

JAX_GQA_INLINE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

JAX_GQA_INLINE float fast_log(float x) { return __logf(x); }

JAX_GQA_INLINE float fast_reciprocal(float x) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
  return inverse;
}

JAX_GQA_INLINE float fast_log2(float x) {
  float logarithm;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(logarithm) : "f"(x));
  return logarithm;
}

JAX_GQA_INLINE float fast_rsqrt(float x) {
  float inverse_root;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse_root) : "f"(x));
  return inverse_root;
}

// Unlike fmaxf and fminf, these give NaN if either number is NaN. -0 is less than 0.
JAX_GQA_INLINE float max_or_nan(float a, float b) {
  float largest;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(largest) : "f"(a), "f"(b));
  return largest;
}
JAX_GQA_INLINE float min_or_nan(float a, float b) {
  float smallest;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(smallest) : "f"(a), "f"(b));
  return smallest;
}

// condition ? a : b, never as a branch.
JAX_GQA_INLINE float select(bool condition, float a, float b) {
  float chosen;
  asm("{.reg .pred p; setp.ne.u32 p, %3, 0; selp.f32 %0, %1, %2, p;}"
      : "=f"(chosen)
      : "f"(a), "f"(b), "r"(u32(condition)));
  return chosen;
}

JAX_GQA_INLINE void wide_multiply(u32 word, u32 factor, u32& high, u32& low) {
  asm("{.reg .b64 product; mul.wide.u32 product, %2, %3; mov.b64 {%0, %1}, product;}"
      : "=r"(low), "=r"(high)
      : "r"(word), "r"(factor));
}

JAX_GQA_INLINE u32 shared_address(const void* pointer) {
  return u32(__cvta_generic_to_shared(pointer));
}

// Starts to copy 16 bytes to shared memory. If they are not `wanted`, it writes zeros and reads
// none.
JAX_GQA_INLINE void start_copy(void* destination, const void* source, bool wanted) {
  asm volatile(
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(destination)),
      "l"(source), "r"(wanted ? 16 : 0)
      : "memory");
}

// The same for 4 or 8 bytes.
template <int kBytes>
JAX_GQA_INLINE void start_small_copy(void* destination, const void* source, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(destination)),
               "l"(source), "n"(kBytes), "r"(wanted ? kBytes : 0)
               : "memory");
}

// What L2 does with the data of a copy.
struct CachePolicy {
  u64 bits;

  // If it `passes_through`, L2 gives it up first, and so keeps code and small arrays.
  JAX_GQA_INLINE explicit CachePolicy(bool passes_through) {
    u64 first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    bits = passes_through ? first : normal;
  }
};

JAX_GQA_INLINE void start_copy(void* destination, const void* source, bool wanted,
                               CachePolicy policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(
                   shared_address(destination)),
               "l"(source), "r"(wanted ? 16 : 0), "l"(policy.bits)
               : "memory");
}

JAX_GQA_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the last `kPending` of this thread's commits.
template <int kPending>
JAX_GQA_INLINE void finish_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// 16 bytes that are read once. They pass by L1, which then keeps what is read again and again.
JAX_GQA_INLINE uint4 load_once(const uint4* source) {
  uint4 x;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "l"(source));
  return x;
}

// Zeros if they are not `wanted`. Having no branch, many of these can be in flight.
JAX_GQA_INLINE uint4 load_once_if(bool wanted, const void* source) {
  uint4 x = {};
  asm("{.reg .pred p; setp.ne.u32 p, %5, 0;"
      "@p ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];}"
      : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
      : "l"(source), "r"(u32(wanted)));
  return x;
}

// In global or shared memory.
JAX_GQA_INLINE void atomic_add(float* sum, float term) { atomicAdd(sum, term); }

// NVRTC splits some plain stores of a uint4 into four.
JAX_GQA_INLINE void store_vector(void* to, const u32* words) {
  asm volatile("st.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3]));
}

}  // namespace jax_gqa
