// The wave layer's matrix products: result += left @ right^T, for squares of 16 x 16.
#pragma once

#include "elements.cuh"

#ifdef __HIP__
#include "cdna/mma.cuh"
#else
#include "sm80/mma.cuh"
#endif

namespace jax_gqa {

// The values of kCacheType, as CacheType in backends/gpu.py numbers them.
constexpr int kFloat8Cache = 1, kInt8Cache = 2;
constexpr bool kByteCache = kCacheType == kFloat8Cache || kCacheType == kInt8Cache;

// Operands are elements, but that float16 takes bfloat16's place beside bytes; see bytes.cuh.
JAX_GQA_INLINE ElementPair operand_pair(float first, float second) {
  if constexpr (kByteCache && !kFloat32) return {{pack<false>(first, second)}};
  return ElementPair::rounding(first, second);
}

// A square of elements. A product sums over the columns of both its operands.
struct Square {
  ElementPair pairs[2 * kLaneRows];

  // pair_at(half, group) gives this lane's elements.
  template <class PairAt>
  JAX_GQA_INLINE static Square of(PairAt pair_at) {
    Square square;
    JAX_GQA_UNROLL
    for (int i = 0; i < 2 * kLaneRows; ++i) square.pairs[i] = pair_at(i % kLaneRows, i / kLaneRows);
    return square;
  }

  // What a SharedMatrix loads is one operand, as it stands.
  JAX_GQA_INLINE const Square& operand(int) const { return *this; }
};

// Elements in shared memory, laid out so that a column spreads over the banks. Where the GPU loads
// whole squares, 16-byte unit u of a row lies at u ^ (row % 8): padding would cost its asynchronous
// copies 4% of the memory's speed. Elsewhere each row has 16 spare bytes.
constexpr bool kSwizzled = kHasSquareLoads && !kFloat32;

template <int kRows, int kColumns, bool kSwizzles = kSwizzled>
class alignas(kSwizzles ? 128 : 16) SharedMatrix {
 public:
  static constexpr int kOperandsPerLoad = 1;

  // A square as an operand of a product. Both indices count squares.
  JAX_GQA_INLINE Square left(int down, int across) const {
    return read<false, false>(down, across);
  }
  JAX_GQA_INLINE Square right(int down, int across) const {
    return read<true, false>(down, across);
  }
  JAX_GQA_INLINE Square transposed_left(int down, int across) const {
    return read<false, true>(down, across);
  }
  JAX_GQA_INLINE Square transposed_right(int down, int across) const {
    return read<true, true>(down, across);
  }

  // Unit `unit`, which is below 8, of the 128 bytes that start at `first_column`.
  JAX_GQA_INLINE void* place_of(int row, int first_column, u32 unit) {
    return &elements_[row][first_column + (kSwizzles ? unit ^ u32(row) % 8 : unit) * kUnit];
  }

  // `column` is even.
  JAX_GQA_INLINE ElementPair& pair(int row, u32 column) {
    void* unit = place_of(row, column / (8 * kUnit) * (8 * kUnit), column / kUnit % 8);
    return static_cast<ElementPair*>(unit)[column % kUnit / 2];
  }

  // Makes `square` what left(down, across) gives.
  JAX_GQA_INLINE void write(int down, int across, const Square& square) {
    JAX_GQA_UNROLL
    for (int i = 0; i < 2 * kLaneRows; ++i) {
      pair(16 * down + fragment_row(i % kLaneRows), 16 * across + fragment_column(i / kLaneRows)) =
          square.pairs[i];
    }
  }

 private:
  static constexpr int kUnit = 16 / sizeof(Element);
  static constexpr int kPitch = kSwizzles ? (kColumns + 63) / 64 * 64 : kColumns + kUnit;

  template <bool kAsRight, bool kTransposed>
  JAX_GQA_INLINE Square read(int down, int across) const {
    if constexpr (kSwizzled) {
      u32 words[4];
      load_square<kAsRight, kTransposed, kSwizzles>(words, elements_, sizeof(elements_[0]), down,
                                                    across);
      return Square::of(
          [&](int half, int group) { return ElementPair{{words[2 * group + half]}}; });
    } else {
      return Square::of([&](int half, int group) {
        const int row = fragment_row(half), column = fragment_column(group);
        if (!kTransposed) return ElementPair::at(&elements_[16 * down + row][16 * across + column]);
        return ElementPair::joining(elements_[16 * down + column][16 * across + row],
                                    elements_[16 * down + column + 1][16 * across + row]);
      });
    }
  }

  Element elements_[kRows][kPitch];
};

// `result` is two groups of a Fragment.
JAX_GQA_INLINE void add_product(float* result, const Square& left, const Square& right) {
  constexpr int kPairWords = sizeof(ElementPair) / 4, kWords = sizeof(Square) / 4;
  u32 a[kWords], b[kWords];
  JAX_GQA_UNROLL
  for (int i = 0; i < kWords; ++i) {
    a[i] = left.pairs[i / kPairWords].words[i % kPairWords];
    b[i] = right.pairs[i / kPairWords].words[i % kPairWords];
  }
  if constexpr (kFloat32) {
    add_float32_product(result, a, b);
  } else {
    add_16_bit_product<kBfloat16 && !kByteCache>(result, a, b);
  }
}

}  // namespace jax_gqa
