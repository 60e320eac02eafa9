// A wave's rows of results, on their way to global memory.
#pragma once

#include "../../arch/bytes.cuh"
#include "../../arch/fragment.cuh"

namespace jax_gqa::portable {

// The whole wave writes pair_of(x, y) for the adjacent elements of one of each lane's rows. A row
// that does not exist has no `channels`.
template <int kChannels, class PairOf>
JAX_GQA_INLINE void write_pairs(Element* line, int channels, Fragment<kChannels>& rows, int half,
                                PairOf pair_of) {
  const auto pair = [&](int group) {
    return pair_of(rows.at(group, half, 0), rows.at(group, half, 1));
  };
  // A quad's pairs would fill half a sector.
  constexpr int kSwapped = kQuadStep == 1 && !kFloat32 && !kByteCache ? kChannels / 32 * 4 : 0;
  JAX_GQA_UNROLL
  for (int first = 0; first < kSwapped; first += 4) {
    u32 words[4];
    JAX_GQA_UNROLL
    for (int i = 0; i < 4; ++i) words[i] = pair(first + i).words[0];
    quad_transpose(words);  // now each lane holds one whole group
    if (const int column = 8 * (first + place_in_quad()); column < channels) {
      store_vector(line + column, words);
    }
  }
  JAX_GQA_UNROLL
  for (int group = kSwapped; group < kChannels / 8; ++group) {
    if (channel_of_pair(group) >= channels) break;
    pair(group).store(line + channel_of_pair(group));
  }
}

// Writes convert(x), rounded, for each element.
template <int kChannels, class Convert>
JAX_GQA_INLINE void write_row(Element* line, int channels, Fragment<kChannels>& rows, int half,
                              Convert convert) {
  write_pairs(line, channels, rows, half,
              [&](float x, float y) { return ElementPair::rounding(convert(x), convert(y)); });
}

}  // namespace jax_gqa::portable
