// Products of 16 x 16 squares on NVIDIA's tensor cores. See ../mma.cuh.
#pragma once

#include "../wave.cuh"

namespace jax_gqa {

constexpr bool kHasSquareLoads = true;

// Four 8 x 8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
JAX_GQA_INLINE void load_matrices(u32* words, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

JAX_GQA_INLINE void load_matrices_transposed(u32* words, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

// A square of 16-bit elements from a swizzled or padded tile; see SharedMatrix. A product wants a
// right operand's words 0 and 2 in adjacent registers, so those are loaded in that order.
template <bool kAsRight, bool kTransposed, bool kSwizzles = true>
JAX_GQA_INLINE void load_square(u32* words, const void* tile, int row_bytes, int down, int across) {
  const int inner = lane() / 8 % 2, outer = lane() / 16;
  const int lower = kAsRight != kTransposed ? outer : inner, unit = inner + outer - lower;
  const u32 own = shared_address(tile) + (8 * lower + lane() % 8) * row_bytes +
                  (kSwizzles ? unit ^ lane() % 8 : unit) * 16;
  const u32 address = kSwizzles
                          ? (own ^ across % 4 * 32) + (across / 4 * 128 + 16 * down * row_bytes)
                          : own + (across * 32 + 16 * down * row_bytes);
  u32 loaded[4];
  if constexpr (kTransposed) {
    load_matrices_transposed(loaded, address);
  } else {
    load_matrices(loaded, address);
  }
  JAX_GQA_UNROLL
  for (int i = 0; i < 4; ++i) words[kAsRight ? i % 2 * 2 + i / 2 : i] = loaded[i];
}

#define JAX_GQA_MMA(shape, type, result, a0, a1, a2, a3, b0, b1)                   \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                 \
      : "+f"((result)[0]), "+f"((result)[1]), "+f"((result)[2]), "+f"((result)[3]) \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))

template <bool kAsBfloat16>
JAX_GQA_INLINE void add_16_bit_product(float* result, const u32* left, const u32* right) {
  JAX_GQA_UNROLL
  for (int group = 0; group < 2; ++group) {
    if constexpr (kAsBfloat16) {
      JAX_GQA_MMA("m16n8k16", "bf16", result + 4 * group, left[0], left[1], left[2], left[3],
                  right[group], right[2 + group]);
    } else {
      JAX_GQA_MMA("m16n8k16", "f16", result + 4 * group, left[0], left[1], left[2], left[3],
                  right[group], right[2 + group]);
    }
  }
}

// The instruction takes a lane's two summed indices to be four apart. Any order gives the same sum.
JAX_GQA_INLINE void add_tf32_product(float* result, const u32* left, const u32* right) {
  JAX_GQA_UNROLL
  for (int i = 0; i < 4; ++i) {
    const u32 *a = left + i / 2 * 4, *b = right + i / 2 * 4 + i % 2 * 2;
    JAX_GQA_MMA("m16n8k8", "tf32", result + i % 2 * 4, a[0], a[2], a[1], a[3], b[0], b[1]);
  }
}

#undef JAX_GQA_MMA

// float32 elements as the sum of two TF32 ones.
struct Tf32Parts {
  u32 high[8], low[8];

  JAX_GQA_INLINE explicit Tf32Parts(const u32* words) {
    JAX_GQA_UNROLL
    for (int i = 0; i < 8; ++i) {
      const float whole = __uint_as_float(words[i]), rounded = rounded_to_tf32(whole);
      high[i] = __float_as_uint(rounded);
      low[i] = __float_as_uint(rounded_to_tf32(whole - rounded));
    }
  }
};

JAX_GQA_INLINE void add_float32_product(float* result, const u32* left, const u32* right) {
  const Tf32Parts a(left), b(right);
  if constexpr (!kFullPrecision) return add_tf32_product(result, a.high, b.high);
  // The tensor cores truncate their sums, so long ones are formed outside. Keeping the two small
  // terms apart gives K Q^T the same bits as Q K^T.
  float large[8] = {}, small[2][8] = {};
  add_tf32_product(large, a.high, b.high);
  add_tf32_product(small[0], a.high, b.low);
  add_tf32_product(small[1], a.low, b.high);
  JAX_GQA_UNROLL
  for (int i = 0; i < 8; ++i) result[i] += large[i] + (small[0][i] + small[1][i]);
}

}  // namespace jax_gqa
