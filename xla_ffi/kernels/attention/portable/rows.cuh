// The rows that a wave keeps while columns stream past.
#pragma once

#include "results.cuh"
#include "scaling.cuh"

namespace jax_gqa::portable {

constexpr int kSquares = kRowTile / kWaves / 16;  // of rows, for each wave

// The values of kRowStorage, as RowStorage in backends/portable.py numbers them.
constexpr int kInRegisters = 0, kInShared = 1, kInGlobal = 2;

template <int kChannels, bool kHasRoom = kRowStorage == kInShared>
struct RowRoom : Tile<kRowTile, kChannels> {};
template <int kChannels>
struct RowRoom<kChannels, false> {};

template <int kChannels>
class RowOperand {
 public:
  // `wave_row` is the wave's first row within the tile.
  JAX_GQA_INLINE RowOperand(RowRoom<kChannels>& room, const Lines& lines, int tile_row,
                            int wave_row)
      : room_(room), lines_(lines), tile_row_(tile_row), first_square_(u32(wave_row) / 16) {}

  // The whole block starts this, and then waits for its copies.
  JAX_GQA_INLINE void start_loading() {
    JAX_GQA_UNROLL
    for (int square = 0; square < kSquares; ++square) scalings_[square].measure(pairs_of(square));
    if constexpr (kRowStorage == kInShared && kByteCache) {
#pragma unroll 4
      for (int i = 0; i < kSlices; ++i) {
        JAX_GQA_UNROLL
        for (int s = 0; s < kSquares; ++s) room_.write(first_square_ + s, i, fetch(s, i));
      }
    } else if constexpr (kRowStorage == kInShared) {
      room_.start_copies(lines_, tile_row_);
    }
    if constexpr (kRowStorage == kInRegisters) {
      JAX_GQA_UNROLL
      for (int i = 0; i < kSquares * kSlices; ++i) held_[i] = fetch(i / kSlices, i % kSlices);
    }
  }

  JAX_GQA_INLINE Square left(int square, int slice) const {
    if constexpr (kRowStorage == kInShared) return room_.left(first_square_ + square, slice);
    return kRowStorage == kInRegisters ? held_[square * kSlices + slice] : fetch(square, slice);
  }

  JAX_GQA_INLINE const QueryScaling& scaling(int square) const { return scalings_[square]; }

 private:
  static constexpr int kSlices = kChannels / 16;

  JAX_GQA_INLINE auto pairs_of(int square) const {
    return [this, square](int half, int channel) {
      return lines_.pair(tile_row_ + 16 * (first_square_ + square) + fragment_row(half), channel);
    };
  }

  JAX_GQA_INLINE Square fetch(int square, int slice) const {
    return scalings_[square].operand(slice, pairs_of(square));
  }

  RowRoom<kChannels>& room_;
  const Lines lines_;
  const int tile_row_, first_square_;
  Square held_[kSquares * kSlices];
  QueryScaling scalings_[kSquares];
};

// A lane's part of the dot product of two rows, which give their pairs by group.
template <int kChannels, class Left, class Right>
JAX_GQA_INLINE float partial_dot(Left left, Right right) {
  float sum = 0;
  JAX_GQA_UNROLL
  for (int group = 0; group < kChannels / 8; ++group) {
    const float2 a = left(group), b = right(group);
    sum += a.x * b.x + a.y * b.y;
  }
  return sum;
}

}  // namespace jax_gqa::portable
