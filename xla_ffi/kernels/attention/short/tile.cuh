// Tiles in shared memory, and products with them.
#pragma once

#include "../portable/results.cuh"
#include "params.h"

namespace jax_gqa::short_keys {

constexpr int kKeySquares = kKeyTile / 16;

// Swizzling would round a row up to 128 bytes, and so leave room for fewer blocks.
template <int kRows, int kChannels>
struct Tile : SharedMatrix<kRows, kChannels, kSwizzled && kChannels % 64 == 0> {
  // The whole block starts to copy row_at(r) to each row r. Where that is not real, and past
  // `channels`, it writes zeros, since a weight of 0 does not hide a NaN.
  template <class RowAt>
  JAX_GQA_INLINE void start_copies(int channels, RowAt row_at) {
    constexpr int kUnit = 16 / sizeof(Element), kUnits = kChannels / kUnit;
    constexpr int kRowLanes = kUnits < 6 ? kUnits : 8, kAtOnce = kThreads / kRowLanes;
    const u32 thread = afresh(thread_index()) % kThreads, unit = thread % kRowLanes;
    JAX_GQA_UNROLL
    for (int first_row = 0; first_row < kRows; first_row += kAtOnce) {
      const int row = first_row + thread / kRowLanes;
      if (first_row + kAtOnce > kRows && row >= kRows) break;
      const auto [line, is_real] = row_at(row);
      JAX_GQA_UNROLL
      for (int first = 0; first < kChannels; first += kRowLanes * kUnit) {
        const int channel = first + unit * kUnit;
        if (channel >= kChannels) break;
        start_copy(this->place_of(row, first, unit), line + channel, is_real && channel < channels);
      }
    }
  }
};

// The sum over kDepth slices of left(slice) @ right(slice, across)^T, for each square of columns.
template <int kDepth, int kColumns, class Left, class Right>
JAX_GQA_INLINE void add_products(Fragment<kColumns>& sums, Left left, Right right) {
  JAX_GQA_UNROLL
  for (int slice = 0; slice < kDepth; ++slice) {
    const Square rows = left(slice);
    JAX_GQA_UNROLL
    for (int across = 0; across < kColumns / 16; ++across)
      add_product(&sums.at(2 * across, 0, 0), rows, right(slice, across));
  }
}

// A square of `rows` @ keys^T
template <int kChannels>
JAX_GQA_INLINE Fragment<kKeyTile> products(const Tile<kQueryTile, kChannels>& rows, int square,
                                           const Tile<kKeyTile, kChannels>& keys) {
  Fragment<kKeyTile> sums = {};
  add_products<kChannels / 16>(
      sums, [&](int slice) { return rows.left(square, slice); },
      [&](int slice, int across) { return keys.right(across, slice); });
  return sums;
}

// A number for each key of a wave's rows, rounded to operands.
struct Weights {
  Square squares[kKeySquares];

  JAX_GQA_INLINE explicit Weights(Fragment<kKeyTile>& exact) {
    JAX_GQA_UNROLL
    for (int i = 0; i < kKeySquares; ++i) {
      squares[i] = Square::of([&](int half, int group) {
        return operand_pair(exact.at(2 * i + group, half, 0), exact.at(2 * i + group, half, 1));
      });
    }
  }

  JAX_GQA_INLINE void write(Tile<kQueryTile, kKeyTile>& tile, int square) const {
    JAX_GQA_UNROLL
    for (int i = 0; i < kKeySquares; ++i) tile.write(square, i, squares[i]);
  }

  // Calls take(a part of weights @ tile, its first channel). The parts spare registers.
  template <int kFirst = 0, int kChannels, class Take>
  JAX_GQA_INLINE void multiply(const Tile<kKeyTile, kChannels>& tile, Take take) const {
    Fragment<smaller(kChannels - kFirst, 32)> sums = {};
    add_products<kKeySquares>(
        sums, [&](int slice) { return squares[slice]; },
        [&](int slice, int across) { return tile.transposed_right(slice, kFirst / 16 + across); });
    take(sums, kFirst);
    if constexpr (kFirst + 32 < kChannels) multiply<kFirst + 32>(tile, take);
  }
};

}  // namespace jax_gqa::short_keys
