// The operands of Hopper's products in TF32.
//
// An element takes the room of two 16-bit ones, so tiles, descriptors and the functions of
// wgmma.cuh serve with twice the count of summed indices. Three things differ:
// - The tensor cores truncate, so every operand is rounded first.
// - A tile's summed index must come last, so a product over its rows needs a transposed copy.
// - A lane's two summed indices are four apart in a left operand, but adjacent in a result. The
//   transposed copy makes up for that: of each eight rows it has the even ones first.
#pragma once

#include "wgmma.cuh"

namespace jax_gqa {

template <int kRows, int kColumns>
using Tf32Tile = SharedTile<kRows, 2 * kColumns>;

JAX_GQA_INLINE u32 tf32_bits(float x) { return __float_as_uint(rounded_to_tf32(x)); }

// As the left operand of a product with a transposed copy.
template <int kColumns>
JAX_GQA_INLINE PackedFragment<2 * kColumns> tf32_operand(Fragment<kColumns>& fragment) {
  PackedFragment<2 * kColumns> operand;
  fragment.for_each([&](float& x, int group, int half, int odd) {
    operand.pair(2 * group + odd, half) = tf32_bits(x);
  });
  return operand;
}

// Rows on their way from global to shared memory, in the registers of two adjacent warps.
//
// Of each 32 x 32 elements a thread holds 4 x 4, so it moves 16 bytes at a time in either form.
// Eight lanes hold 128 bytes of a row. Their channels would meet in the banks of a transposed copy,
// so that has each 32 in another order, which for_each_vector undoes.
template <int kRows, int kChannels>
class Tf32Rows {
 public:
  static constexpr int kWarps = 2;

  // This thread's.
  JAX_GQA_INLINE static u32 first_row() { return octet() / 2 * 8 + octet() % 2; }
  JAX_GQA_INLINE static u32 first_channel() { return 4 * place(); }

  Tf32Rows() = default;

  // vector_at(row, channel) gives four float32. Both indices count from this thread's first.
  template <class VectorAt>
  JAX_GQA_INLINE explicit Tf32Rows(VectorAt vector_at) {
    for_each([&](uint4& x, int down, int across, int i) {
      x = vector_at(32 * down + 2 * i, 32 * across);
    });
  }

  // Both round. The swizzle repeats every eight rows, so most of an address is a constant.
  template <class Tile>
  JAX_GQA_INLINE void write(Tile& tile, u32 skipped_rows = 0) {
    for_each([&](uint4& x, int down, int across, int i) {
      uint4* first = &tile.unit(first_row() + 2 * i, place());
      first[kLineUnits * (skipped_rows + 32 * down + Tile::kRowCount * across)] =
          rounded(x.x, x.y, x.z, x.w);
    });
  }

  JAX_GQA_INLINE void write_transposed(Tf32Tile<kChannels, kRows>& tile) {
    for_each([&](uint4&, int down, int across, int i) {
      const auto word = [&](int of_row) {
        const uint4& x = vectors_[down][across][of_row];
        return i == 0 ? x.x : i == 1 ? x.y : i == 2 ? x.z : x.w;
      };
      uint4* first = &tile.unit(place() % 4 * 2 + place() / 4, octet());
      first[kLineUnits * (32 * across + 8 * i + kChannels * down)] =
          rounded(word(0), word(1), word(2), word(3));
    });
  }

 private:
  template <class... Words>
  JAX_GQA_INLINE static uint4 rounded(Words... words) {
    return {tf32_bits(__uint_as_float(words))...};
  }

  JAX_GQA_INLINE static u32 place() { return thread_index() % 8; }
  JAX_GQA_INLINE static u32 octet() { return thread_index() / 8 % 8; }

  template <class Visit>
  JAX_GQA_INLINE void for_each(Visit visit) {
    JAX_GQA_UNROLL
    for (int n = 0; n < kRows / 32 * kAcross * 4; ++n) {
      const int down = n / kAcross / 4, i = n / kAcross % 4, across = n % kAcross;
      visit(vectors_[down][across][i], down, across, i);
    }
  }

  static constexpr int kAcross = kChannels / 32;
  static constexpr int kLineUnits = 128 / sizeof(uint4);  // in a row of a tile's chunk

  uint4 vectors_[kRows / 32][kAcross][4];
};

// Calls visit(channel, values) for each four adjacent channels in one of this lane's rows of a
// product with a transposed copy.
template <int kChannels, class Visit>
JAX_GQA_INLINE void for_each_vector(Fragment<kChannels>& sums, int half, Visit visit) {
  JAX_GQA_UNROLL
  for (int n = 0; n < kChannels / 16; ++n) {
    const auto at = [&](int i) { return sums.at(n / 2 * 4 + i, half, n % 2); };
    visit(16 * n + 4 * place_in_quad(), float4{at(0), at(1), at(2), at(3)});
  }
}

}  // namespace jax_gqa
