// float8_e4m3fn on the tensor cores. Two elements stand where one of 16 bits would: a row of C
// channels is a SharedTile's of C / 2, and a slice has 32 indices. Neither operand may be
// transposed.
#pragma once

#include "wgmma.cuh"

namespace jax_gqa {

// Four elements in a word, `a` first in memory. NaN stays NaN, but all else stops at 448.
JAX_GQA_INLINE u32 pack_float8(float a, float b, float c, float d) {
  u32 word;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high};}"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}

// The same for the nearest integers from 0 to 255. NaN gives 0. The assembler needs two
// instructions.
JAX_GQA_INLINE u32 pack_integers(float a, float b, float c, float d) {
  u32 word;
  asm("{.reg .s32 a, b, c, d; .reg .b32 high;"
      "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;"
      "cvt.pack.sat.u8.s32.b32 high, d, c, 0; cvt.pack.sat.u8.s32.b32 %0, b, a, high;}"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}

// As the left operand of a product, with kPack for each word. A word must hold four
// adjacent indices, but a thread has pairs of columns. So the right operand takes the order of
// `column_of_float8`, and no lanes swap.
template <u32 kPack(float, float, float, float), int kColumns>
JAX_GQA_INLINE PackedFragment<kColumns / 2> packed_bytes(Fragment<kColumns>& fragment) {
  PackedFragment<kColumns / 2> result;
  JAX_GQA_UNROLL
  for (int i = 0; i < kColumns / 8; ++i) {
    const int group = i / 2 * 2, half = i % 2;
    result.words[i] = kPack(fragment.at(group, half, 0), fragment.at(group, half, 1),
                            fragment.at(group + 1, half, 0), fragment.at(group + 1, half, 1));
  }
  return result;
}

// Of the fragment, for a byte of the `word`th four summed indices.
JAX_GQA_INLINE int column_of_float8(int word, int byte) {
  return word / 4 * 16 + byte / 2 * 8 + word % 4 * 2 + byte % 2;
}

// One instruction: result[64, kColumns] (+)= left[64, 32] @ right[32, kColumns].
template <int kColumns>
struct Float8Wgmma;

// clang-format off
#define JAX_GQA_FLOAT8_WGMMA(N, operands, ...) \
  [[maybe_unused]] float* last = result + N / 2 - 4; \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" JAX_GQA_NAMES_##N "}, " \
               operands ", 1, 1;" : JAX_GQA_RESULT_##N(result) : __VA_ARGS__)

#define JAX_GQA_DEFINE_FLOAT8_WGMMA(N, a, b, c, d, e, f) \
  template <> struct Float8Wgmma<N> { \
    template <int kAdd> \
    JAX_GQA_INLINE static void from_shared(float* result, u64 left, u64 right) { \
      JAX_GQA_FLOAT8_WGMMA(N, "%" #a ", %" #b ", %" #c, "l"(left), "l"(right), "n"(kAdd)); \
    } \
    template <int kAdd> \
    JAX_GQA_INLINE static void from_registers(float* result, const u32* left, u64 right) { \
      JAX_GQA_FLOAT8_WGMMA(N, "{%" #a ",%" #b ",%" #c ",%" #d "}, %" #e ", %" #f, "r"(left[0]), \
                           "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "n"(kAdd)); \
    } \
  };

JAX_GQA_DEFINE_FLOAT8_WGMMA(8, 4, 5, 6, 7, 8, 9)
JAX_GQA_DEFINE_FLOAT8_WGMMA(72, 36, 37, 38, 39, 40, 41)
JAX_GQA_DEFINE_FLOAT8_WGMMA(128, 64, 65, 66, 67, 68, 69)
JAX_GQA_DEFINE_FLOAT8_WGMMA(136, 68, 69, 70, 71, 72, 73)
// clang-format on

// Marks a left operand, and with it the product, as float8. Depths then count pairs.
template <class Left>
struct InFloat8 {
  const Left& pairs;
};

template <bool kAdd, int kColumns, int kDepth, class Right>
JAX_GQA_INLINE void multiply_slice(Fragment<kColumns>& result,
                                   InFloat8<PackedFragment<kDepth>> left, Right right, int slice) {
  Float8Wgmma<kColumns>::template from_registers<kAdd>(result.values, &left.pairs.words[4 * slice],
                                                       right.descriptor(slice));
}

template <bool kAdd, int kColumns, int kChunkBytes, class Right>
JAX_GQA_INLINE void multiply_slice(Fragment<kColumns>& result,
                                   InFloat8<SharedOperand<kChunkBytes, false>> left, Right right,
                                   int slice) {
  Float8Wgmma<kColumns>::template from_shared<kAdd>(result.values, left.pairs.descriptor(slice),
                                                    right.descriptor(slice));
}

// Starts result = left @ right, summing over kDepth indices. The tensor cores keep only 14 bits of
// such a sum, so it must not be long.
template <int kDepth, int kColumns, class Left, class Right>
JAX_GQA_INLINE void start_float8_product(Fragment<kColumns>& result, const Left& left,
                                         Right right) {
  static_assert(!Right::kTransposed);
  start_product<kDepth / 2>(result, InFloat8<Left>{left}, right);
}

}  // namespace jax_gqa
