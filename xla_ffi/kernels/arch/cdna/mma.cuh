// Products of 16 x 16 squares on AMD's matrix cores (MFMA). See ../mma.cuh.
//
// The instruction gives a lane four rows of one column. Handing it the operands in reverse order
// makes that four columns of one row, which is also how it takes an operand.
#pragma once

#include "../wave.cuh"

namespace jax_gqa {

constexpr bool kHasSquareLoads = false;

template <bool kAsRight, bool kTransposed, bool kSwizzles = true>
JAX_GQA_INLINE void load_square(u32*, const void*, int, int, int) {}

// gfx90a's float16 instruction takes anything below 6e-5 as 0, and most weights of a long row are.
#ifdef __gfx90a__
constexpr bool kFlushesFloat16 = true;
#else
constexpr bool kFlushesFloat16 = false;
#endif

using FourSums = float __attribute__((vector_size(16)));

template <bool kAsBfloat16>
JAX_GQA_INLINE void add_16_bit_product(float* result, const u32* left, const u32* right) {
  using FourBfloat16 = short __attribute__((vector_size(8)));
  using FourFloat16 = _Float16 __attribute__((vector_size(8)));
  const u64 a = u64(left[1]) << 32 | left[0], b = u64(right[1]) << 32 | right[0];
  FourSums sums = {result[0], result[1], result[2], result[3]};
  if constexpr (kAsBfloat16) {
    sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(
        __builtin_bit_cast(FourBfloat16, b), __builtin_bit_cast(FourBfloat16, a), sums, 0, 0, 0);
  } else if constexpr (kFlushesFloat16) {
    JAX_GQA_UNROLL
    for (int i = 0; i < 4; ++i) {
      sums = __builtin_amdgcn_mfma_f32_16x16x4f32(
          unpack<kAsBfloat16>(b >> 16 * i).x, unpack<kAsBfloat16>(a >> 16 * i).x, sums, 0, 0, 0);
    }
  } else {
    sums = __builtin_amdgcn_mfma_f32_16x16x16f16(__builtin_bit_cast(FourFloat16, b),
                                                 __builtin_bit_cast(FourFloat16, a), sums, 0, 0, 0);
  }
  JAX_GQA_UNROLL
  for (int i = 0; i < 4; ++i) result[i] = sums[i];
}

// Always in full precision. Summing each square apart keeps the rounding of long sums small.
JAX_GQA_INLINE void add_float32_product(float* result, const u32* left, const u32* right) {
  FourSums sums = {};
  JAX_GQA_UNROLL
  for (int i = 0; i < 4; ++i) {
    sums = __builtin_amdgcn_mfma_f32_16x16x4f32(__uint_as_float(right[i]), __uint_as_float(left[i]),
                                                sums, 0, 0, 0);
  }
  JAX_GQA_UNROLL
  for (int i = 0; i < 4; ++i) result[i] += sums[i];
}

}  // namespace jax_gqa
