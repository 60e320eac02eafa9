// 16-bit matrices in registers, as Hopper's products take them. A warpgroup holds 64 rows.
#pragma once

#include "../fragment.cuh"
#include "../sm80/mma.cuh"
#include "warp.cuh"

namespace jax_gqa {

constexpr u32 kTwoNans = 0x7fff7fff;  // in either type

// 16-bit elements, laid out as the left operand of a product.
template <int kColumns>
struct PackedFragment {
  static constexpr int kGroups = kColumns / 8;
  u32 words[2 * kGroups];

  JAX_GQA_INLINE u32& pair(int group, int half) { return words[2 * group + half]; }
  JAX_GQA_INLINE u32 pair(int group, int half) const { return words[2 * group + half]; }

  // Reads this thread's two rows from global memory, from `column` on. A null row gives zeros.
  JAX_GQA_INLINE static PackedFragment load(const Element* const (&rows)[2], int column) {
    static_assert(kGroups % 4 == 0);
    PackedFragment loaded;
    JAX_GQA_UNROLL
    for (int i = 0; i < kGroups / 2; ++i) {
      const int group = i / 2 * 4, half = i % 2;
      loaded.set_four(group, half,
                      load_once_if(rows[half], rows[half] + column + 8 * (group + lane() % 4)));
    }
    return loaded;
  }

  // Reads the part that lies within `rows` and `columns` (a multiple of 8). The rest is 0.
  JAX_GQA_INLINE static PackedFragment load(const Element* corner, i64 row_stride, int rows,
                                            int columns) {
    PackedFragment loaded;
    JAX_GQA_UNROLL
    for (int i = 0; i < (kGroups + 3) / 4 * 2; ++i) {
      const int group = i / 2 * 4, half = i % 2, column = 8 * (group + lane() % 4);
      loaded.set_four(group, half,
                      load_once_if(fragment_row(half) < rows && column < columns,
                                   corner + fragment_row(half) * row_stride + column));
    }
    return loaded;
  }

  // Writes that part to global memory.
  JAX_GQA_INLINE void store(Element* corner, i64 row_stride, int rows, int columns) const {
    JAX_GQA_UNROLL
    for (int half = 0; half < 2; ++half) {
      Element* row = corner + fragment_row(half) * row_stride;
      JAX_GQA_UNROLL
      for (int group = 0; group < kGroups; group += 4) {
        const auto word = [&](int i) { return pair(smaller(group + i, kGroups - 1), half); };
        u32 line[4] = {word(0), word(1), word(2), word(3)};
        quad_transpose(line);  // now each lane holds one whole group
        const int column = 8 * (group + lane() % 4);
        if (fragment_row(half) < rows && column < columns) store_vector(row + column, line);
      }
    }
  }

 private:
  // Each lane of a quad brings one whole group.
  JAX_GQA_INLINE void set_four(int group, int half, uint4 own) {
    u32 line[4] = {own.x, own.y, own.z, own.w};
    quad_transpose(line);
    JAX_GQA_UNROLL
    for (int i = 0; i < smaller(4, kGroups - group); ++i) pair(group + i, half) = line[i];
  }
};

template <int kColumns>
JAX_GQA_INLINE PackedFragment<kColumns> packed(const Fragment<kColumns>& fragment) {
  PackedFragment<kColumns> result;
  JAX_GQA_UNROLL
  for (int i = 0; i < kColumns / 4; ++i) {
    result.words[i] = pack<kBfloat16>(fragment.values[2 * i], fragment.values[2 * i + 1]);
  }
  return result;
}

// Both keep the compiler from moving any use of these registers across this point.
template <int kColumns>
JAX_GQA_INLINE void pin(Fragment<kColumns>& fragment) {
  JAX_GQA_UNROLL
  for (int i = 0; i < kColumns / 2; ++i) asm volatile("" : "+f"(fragment.values[i])::"memory");
}

template <int kColumns>
JAX_GQA_INLINE void pin(PackedFragment<kColumns>& fragment) {
  JAX_GQA_UNROLL
  for (int i = 0; i < kColumns / 4; ++i) asm volatile("" : "+r"(fragment.words[i])::"memory");
}

// The reverse of load_matrices.
JAX_GQA_INLINE void store_matrices(u32 address, const u32* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

}  // namespace jax_gqa
