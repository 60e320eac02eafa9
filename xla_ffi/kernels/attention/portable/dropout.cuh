// One step's dropout mask, a bit for each weight.
//
// Philox gives a thread 16 queries of one key, which is not how fragments are spread over threads.
// So the mask passes through shared memory.
#pragma once

#include "../common/dropout.cuh"
#include "tile.cuh"

namespace jax_gqa::portable {

template <int kQueries, int kKeys, int kDrawers>
class KeptBitsOf {
 public:
  // kDrawers adjacent threads draw it. Unless kQueries is 16, `first_query` is a multiple of 32.
  JAX_GQA_INLINE void draw(const DropoutSource& source, int first_query, int first_key) {
    const int own = kDrawers == kThreads ? thread_index() : thread_index() % kDrawers;
#pragma unroll 1
    for (int word = own; word < kWordsDown * kKeys; word += kDrawers) {
      const u32 key = first_key + word % kKeys;
      const int query_tile = u32(first_query) / kDropoutTile + word / kKeys;
      u32 bits = 0;
      JAX_GQA_UNROLL
      for (int bit3 = 0; bit3 < 2; ++bit3) {
        const uint4 flags = source.draw(query_tile, key / kDropoutTile, key % kDropoutTile, bit3);
        bits |=
            (nibble(flags.x) | nibble(flags.y) << 4 | nibble(flags.z) << 16 | nibble(flags.w) << 20)
            << 8 * bit3;
      }
      words_[word / kKeys][word % kKeys] = bits >> first_query % kDropoutTile;
    }
  }

  // Of an element of the fragment whose rows start at `first_row` of the tile.
  JAX_GQA_INLINE bool keeps(int first_row, int group, int half, int odd) const {
    if constexpr (!kDropout) return true;
    const u32 column = fragment_column(group) + odd;
    if constexpr (kKeysAreRows) {
      const u32 ahead = column - fragment_column(0);  // a constant
      return words_[ahead / 32][first_row + fragment_row(half)] >> fragment_column(0) >>
                 ahead % 32 &
             1;
    }
    return words_[u32(first_row) / 32][column] & 1u << (u32(first_row) % 32 + fragment_row(half));
  }

 private:
  static constexpr int kWordsDown = (kQueries + 31) / 32;

  // The top bits of four bytes.
  JAX_GQA_INLINE static u32 nibble(u32 flags) { return (flags & 0x80808080u) * 0x00204081u >> 28; }

  alignas(16) u32 words_[kDropout ? kWordsDown : 1][kDropout ? kKeys : 1];
};

using KeptBits = KeptBitsOf<kQueryTile, kKeyTile, kThreads>;

}  // namespace jax_gqa::portable
