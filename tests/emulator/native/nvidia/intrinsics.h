// Makes g++ look like NVRTC. It is read ahead of each kernel source. ptx.py then rewrites inline
// PTX, and the declarations of kernels and of shared memory.
#pragma once

#include "numbers.h"

#define __CUDACC__ 1
#define __device__
#define __host__
#define __noinline__
#define __forceinline__ inline
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define alignas(bytes) __align__(bytes)  // g++ 12 refuses alignas beside an attribute

#define threadIdx (emulator::ptx::here->thread)
#define blockIdx (emulator::ptx::here->block)
#define blockDim (emulator::ptx::here->threads)
#define gridDim (emulator::ptx::here->blocks)

#define EMULATOR_VECTORS(name, Scalar)                                 \
  struct alignas(2 * sizeof(Scalar)) name##2 { Scalar x, y; };         \
  struct alignas(4 * sizeof(Scalar)) name##4 { Scalar x, y, z, w; };   \
  inline name##2 make_##name##2(Scalar x, Scalar y) { return {x, y}; } \
  inline name##4 make_##name##4(Scalar x, Scalar y, Scalar z, Scalar w) { return {x, y, z, w}; }
EMULATOR_VECTORS(float, float)
EMULATOR_VECTORS(int, int)
EMULATOR_VECTORS(uint, unsigned)

extern "C" int printf(const char*, ...);

namespace emulator::ptx {

template <class Params>
void call(void (*kernel)(Params), void** arguments) {
  static_assert(sizeof(Params) <= 4096, "a kernel takes at most 4 KiB of arguments");
  kernel(*static_cast<const Params*>(arguments[0]));
}

EMULATOR_INLINE int own_lane() { return threadIdx.x % kLanes; }

template <class Word>
Word shuffled(u32 members, Word value, int source) {
  const Offers& offers = exchange("shfl", members, as<u64>(value));
  if (!(offers.live >> source & 1)) trap("shfl reads a lane that has ended");
  return as<Word>(offers.values[source]);
}

template <class Word, class Combine>
Word reduced(const char* instruction, u32 members, Word value, Combine combine) {
  const Offers& offers = exchange(instruction, members, value);
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane != own_lane() && offers.live >> lane & 1) value = combine(value, offers.values[lane]);
  }
  return value;
}

inline bool is_elected(u32 members) {
  return own_lane() == __builtin_ctz(exchange("elect", members).live);
}

// movmatrix
inline u32 transposed(u32 word) {
  const Offers& offers = exchange("movmatrix", ~0u, word);
  const int row = own_lane() / 4, first = own_lane() % 4 * 8 + row / 2;
  return permuted(offers.values[first], offers.values[first + 4], row % 2 ? 0x7632 : 0x5410);
}

// One host thread runs all of a launch, so any access is atomic.
template <class Value>
Value replaced(Value* place, Value value) {
  const Value found = *place;
  *place = value;
  found == value ? poll() : note_progress();
  return found;
}

inline namespace intrinsics {

EMULATOR_INLINE u32 __float_as_uint(float x) { return as<u32>(x); }
EMULATOR_INLINE int __float_as_int(float x) { return as<int>(x); }
EMULATOR_INLINE float __uint_as_float(u32 x) { return as<float>(x); }
EMULATOR_INLINE float __int_as_float(int x) { return as<float>(x); }

EMULATOR_INLINE float fabsf(float x) { return __builtin_fabsf(x); }
EMULATOR_INLINE float ceilf(float x) { return __builtin_ceilf(x); }
EMULATOR_INLINE float floorf(float x) { return __builtin_floorf(x); }
EMULATOR_INLINE float rintf(float x) { return __builtin_rintf(x); }
EMULATOR_INLINE float truncf(float x) { return __builtin_truncf(x); }
EMULATOR_INLINE float sqrtf(float x) { return __builtin_sqrtf(x); }
EMULATOR_INLINE float exp2f(float x) { return __builtin_exp2f(x); }
EMULATOR_INLINE float log2f(float x) { return __builtin_log2f(x); }
EMULATOR_INLINE float copysignf(float x, float y) { return __builtin_copysignf(x, y); }
EMULATOR_INLINE float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
EMULATOR_INLINE float fmaxf(float x, float y) { return greater(x, y); }
EMULATOR_INLINE float fminf(float x, float y) { return lesser(x, y); }
EMULATOR_INLINE float __saturatef(float x) { return saturated(x); }
EMULATOR_INLINE float __fadd_rn(float x, float y) { return x + y; }
EMULATOR_INLINE float __fmul_rn(float x, float y) { return x * y; }
EMULATOR_INLINE float __frcp_rn(float x) { return 1 / x; }
EMULATOR_INLINE float __fdividef(float x, float y) { return fabsf(y) > 0x1p126f ? x * 0 : x / y; }
EMULATOR_INLINE float __expf(float x) { return __builtin_expf(x); }
EMULATOR_INLINE float __logf(float x) { return __builtin_logf(x); }
EMULATOR_INLINE float __log2f(float x) { return __builtin_log2f(x); }

template <class A, class B>
EMULATOR_INLINE auto min(A a, B b) {
  return decltype(a + b)(b < a ? b : a);
}
template <class A, class B>
EMULATOR_INLINE auto max(A a, B b) {
  return decltype(a + b)(b > a ? b : a);
}
EMULATOR_INLINE int abs(int x) { return __builtin_abs(x); }

EMULATOR_INLINE int __popc(u32 x) { return __builtin_popcount(x); }
EMULATOR_INLINE int __popcll(u64 x) { return __builtin_popcountll(x); }
EMULATOR_INLINE int __ffs(int x) { return __builtin_ffs(x); }
EMULATOR_INLINE int __clz(int x) { return x ? __builtin_clz(x) : 32; }
EMULATOR_INLINE u32 __umulhi(u32 a, u32 b) { return u64(a) * b >> 32; }
inline u32 __brev(u32 x) {
  u32 reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed |= (x >> bit & 1) << (31 - bit);
  return reversed;
}
inline u32 __byte_perm(u32 low, u32 high, u32 order) { return permuted(low, high, order & 0x7777); }
inline u32 __funnelshift_lc(u32 low, u32 high, u32 shift) {
  return (u64(high) << 32 | low) << min(shift, 32u) >> 32;
}
inline u32 __funnelshift_l(u32 low, u32 high, u32 shift) {
  return __funnelshift_lc(low, high, shift % 32);
}
inline u32 __funnelshift_r(u32 low, u32 high, u32 shift) {
  return (u64(high) << 32 | low) >> shift % 32;
}

template <class Value>
EMULATOR_INLINE Value __ldg(const Value* place) {
  if (u64(place) % alignof(Value)) trap("a misaligned load");
  return *place;
}
template <class Value>
EMULATOR_INLINE Value __ldcg(const Value* place) {
  return __ldg(place);
}
inline u64 __cvta_generic_to_global(const void* pointer) { return u64(pointer); }
inline u64 __cvta_generic_to_shared(const void* pointer) { return shared_address(pointer); }

template <class Value, class Term>
Value atomicAdd(Value* sum, Term term) {
  const Value found = *sum;
  if constexpr (!__is_same(Value, float)) return replaced(sum, Value(found + term));
  *sum += term;
  return found;
}
template <class Value, class Term>
Value atomicMax(Value* place, Term term) {
  return replaced(place, Value(max(*place, Value(term))));
}
template <class Value, class Term>
Value atomicMin(Value* place, Term term) {
  return replaced(place, Value(min(*place, Value(term))));
}
template <class Value, class Term>
Value atomicOr(Value* place, Term term) {
  return replaced(place, Value(*place | term));
}
template <class Value, class Term>
Value atomicExch(Value* place, Term term) {
  return replaced(place, Value(term));
}
template <class Value, class Term>
Value atomicCAS(Value* place, Term expected, Term value) {
  return replaced(place, *place == Value(expected) ? Value(value) : *place);
}

inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __nanosleep(u32) { poll(); }
inline void __trap() { trap("the kernel trapped"); }

inline void __syncwarp(u32 members = ~0u) { exchange("bar.warp", members); }
inline void __syncthreads() { meet_at_barrier(0, kWholeBlock, true); }
inline int __syncthreads_count(int x) { return meet_at_barrier(0, kWholeBlock, true, x).ayes; }
inline int __syncthreads_or(int x) { return __syncthreads_count(x) != 0; }
inline int __syncthreads_and(int x) { return __syncthreads_count(!x) == 0; }

template <class Word>
auto __shfl_sync(u32 members, Word value, int source, int width = kLanes) {
  return shuffled(members, +value, (own_lane() & -width) | (source & (width - 1)));
}
template <class Word>
auto __shfl_xor_sync(u32 members, Word value, int bits) {
  return shuffled(members, +value, (own_lane() ^ bits) % kLanes);
}
template <class Word>
auto __shfl_up_sync(u32 members, Word value, int step) {
  return shuffled(members, +value, own_lane() - (own_lane() < step ? 0 : step));
}
template <class Word>
auto __shfl_down_sync(u32 members, Word value, int step) {
  return shuffled(members, +value, own_lane() + (own_lane() + step < kLanes ? step : 0));
}

inline u32 __ballot_sync(u32 members, int holds) {
  return reduced("vote", members, u32(holds != 0) << own_lane(),
                 [](u32 a, u32 b) { return a | b; });
}
inline int __any_sync(u32 members, int holds) { return __ballot_sync(members, holds) != 0; }
inline int __all_sync(u32 members, int holds) { return __ballot_sync(members, !holds) == 0; }

#define EMULATOR_REDUCTION(name, result)                                        \
  template <class Word>                                                         \
  Word __reduce_##name##_sync(u32 members, Word x) {                            \
    return reduced("redux", members, x, [](Word a, Word b) { return result; }); \
  }
EMULATOR_REDUCTION(add, a + b)
EMULATOR_REDUCTION(min, min(a, b))
EMULATOR_REDUCTION(max, max(a, b))
EMULATOR_REDUCTION(or, a | b)
EMULATOR_REDUCTION(and, (a & b))

}  // namespace intrinsics

EMULATOR_ASM_FUNCTIONS  // which ptx.py fills in

}  // namespace emulator::ptx

using namespace emulator::ptx::intrinsics;
