// Scales queries, keys and values, and rounds them to float8. _attention/float8.py does the same.
#pragma once

#include "../../../arch/math.cuh"
#include "../../../arch/sm90/float8.cuh"
#include "../block_iterator.cuh"
#include "params.h"

namespace jax_gqa::sm90 {

// The power of two that brings a largest magnitude to between 128 and 256.
struct Scale {
  static constexpr u32 kLeastBits = 1 << 23;
  float value;

  JAX_GQA_INLINE static Scale of(float largest) {
    const int exponent = __float_as_uint(largest) & kInfinityBits;
    return {__uint_as_float(larger(exponent - (7 << 23), kLeastBits))};
  }
  JAX_GQA_INLINE float inverse() const {
    return __uint_as_float((254 << 23) - __float_as_uint(value));
  }
};

// Eight adjacent channels.
struct Channels {
  float values[8];

  JAX_GQA_INLINE static Channels of(uint4 x) {
    const float2 a = unpack<kBfloat16>(x.x), b = unpack<kBfloat16>(x.y);
    const float2 c = unpack<kBfloat16>(x.z), d = unpack<kBfloat16>(x.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
  }
  JAX_GQA_INLINE static Channels at(const float* first) {
    const float4* both = reinterpret_cast<const float4*>(first);
    const float4 a = __ldg(both), b = __ldg(both + 1);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  // With function(value, index) for each.
  template <class Function>
  JAX_GQA_INLINE Channels map(Function function) const {
    Channels mapped;
    JAX_GQA_UNROLL
    for (int i = 0; i < 8; ++i) mapped.values[i] = function(values[i], i);
    return mapped;
  }

  // NaN aside.
  JAX_GQA_INLINE float largest_magnitude() const {
    float largest = 0;
    map([&](float x, int) { return largest = fmaxf(largest, fabsf(x)); });
    return largest;
  }

  JAX_GQA_INLINE uint2 packed() const {
    return {pack_float8(values[0], values[1], values[2], values[3]),
            pack_float8(values[4], values[5], values[6], values[7])};
  }
};

// What a query needs beside its rounded channels: q.k = scale * (their product) + shift.
struct QueryTerms {
  float scale;
  float shift;  // q.center; 0 without kRestoresCenter
};

// A quad rounds one row in place, into the first half of its bytes. The whole warp must call it.
template <class Tile>
JAX_GQA_INLINE QueryTerms round_query(Tile& tile, int row, const float* center) {
  constexpr int kUnits = kHeadDim / 32;        // of each lane, in adjacent pairs
  const u32 first = 2 * (afresh(lane()) % 4);  // or the addresses would be kept for the next tile
  const auto unit_of = [&](int i) { return i / 2 * 8 + first + i % 2; };
  Channels own[kUnits];
  float largest = 0, shift = 0;
  JAX_GQA_UNROLL
  for (int i = 0; i < kUnits; ++i) {
    own[i] = Channels::of(tile.unit(row, unit_of(i)));
    largest = fmaxf(largest, own[i].largest_magnitude());
    if constexpr (kRestoresCenter) {
      const Channels of_center = Channels::at(center + 8 * unit_of(i));
      own[i].map([&](float x, int j) { return shift = fmaf(x, of_center.values[j], shift); });
    }
  }
  largest = quad_max(largest);
  sync_wave();
  const Scale scale = Scale::of(largest);
  const float factor = fmaf(largest, 0, scale.inverse());  // NaN for a row with an infinity
  const auto scaled = [&](float x, int) { return x * factor; };
  JAX_GQA_UNROLL
  for (int i = 0; i < kUnits; i += 2) {
    const uint2 low = own[i].map(scaled).packed(), high = own[i + 1].map(scaled).packed();
    tile.unit(row, unit_of(i) / 2) = {low.x, low.y, high.x, high.y};
  }
  return {scale.value, kRestoresCenter ? quad_sum(shift) : 0};
}

// The tokens of a block share the largest of their scales, unless that is over this many times one
// of them. So no token, seen or hidden, takes bits from another.
constexpr float kMostScaleRatio = 64;

// Where they do not, each has a byte with its exponent. A thread's columns lie together.
struct TokenScales {
  JAX_GQA_INLINE static void store(const Rounded& rounded, i64 entry, int column, Scale scale) {
    const int place = column % 8 / 2 * (kKeyTile / 4) + column / 8 * 2 + column % 2;
    rounded.token_scales[entry * kKeyTile + place] = __float_as_uint(scale.value) >> 23;
  }

  JAX_GQA_INLINE static void multiply_columns(const Rounded& rounded, i64 entry, Scores& scores) {
    const u32* words = reinterpret_cast<const u32*>(rounded.token_scales + entry * kKeyTile) +
                       afresh(place_in_quad()) * (kKeyTile / 16);
    scores.for_each([&](float& x, int group, int, int odd) {
      x *= __uint_as_float(u32(u8(__ldg(words + group / 2) >> 8 * (group % 2 * 2 + odd))) << 23);
    });
  }
};

// A CTA rounds one block of keys or values. A quad takes the four tokens that share the words of
// transposed values, and of those half of each 64 channels.
template <bool kOfValues>
class BlockRounder {
 public:
  using Magnitudes = float[2][kKeyTile];  // each token's largest, in either half of the channels

  JAX_GQA_INLINE BlockRounder(const Float8Params& params, int batch, int kv_head, int block)
      : params_(params),
        problem_(params.forward.problem),
        batch_(batch),
        kv_head_(kv_head),
        block_(block),
        flat_kv_head_(batch * problem_.kv_heads + kv_head),
        flat_block_(params.rounded.flat_block(flat_kv_head_, block)) {}

  JAX_GQA_INLINE void run(Magnitudes& magnitudes) {
    const int length = problem_.bounds_of(flat_kv_head_).keys;
    if (block_ * kKeyTile >= length) return;
    JAX_GQA_UNROLL
    for (int token = 0; token < 4; ++token) load(token, length);
    JAX_GQA_UNROLL
    for (int token = 0; token < 4; ++token) {
      float largest = 0;
      JAX_GQA_UNROLL
      for (const Channels& own : tokens_[token]) largest = fmaxf(largest, own.largest_magnitude());
      largest = quad_max(largest);
      if (leads_quad()) magnitudes[side()][row(token)] = largest;
    }
    sync_block();
    scale(magnitudes);
    kOfValues ? store_values() : store_keys();
  }

 private:
  static constexpr int kUnits = (kOfValues ? kValueDim : kHeadDim) / 64;
  static_assert(kHelperThreads == 2 * kKeyTile);

  JAX_GQA_INLINE static int side() { return threadIdx.x / kKeyTile; }
  JAX_GQA_INLINE static int word() { return threadIdx.x % kKeyTile / 4; }
  JAX_GQA_INLINE static int row(int token) { return column_of_float8(word(), token); }
  JAX_GQA_INLINE static int channel(int unit) {
    return 64 * unit + 32 * side() + 8 * place_in_quad();
  }
  JAX_GQA_INLINE int key(int token) const { return block_ * kKeyTile + row(token); }

  JAX_GQA_INLINE void load(int token, int length) {
    const int* ids = problem_.column_segments.ids + flat_block_ * kKeyTile;
    const bool is_real = key(token) < length && (!kSegments || __ldg(ids + row(token)) >= 0);
    const Strided& array = kOfValues ? params_.value : params_.key;
    const Element* first = array.row<Element>(batch_, kv_head_, key(token));
    const int channels = kOfValues ? problem_.value_dim : problem_.head_dim;
    JAX_GQA_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      Channels& own = tokens_[token][unit];
      own = Channels::of(load_once_if(is_real && channel(unit) < channels, first + channel(unit)));
      if constexpr (!kOfValues) {
        const Channels center =
            Channels::at(params_.center_of(flat_kv_head_, kHeadDim) + channel(unit));
        own = own.map([&](float x, int i) { return is_real ? x - center.values[i] : x; });
      }
    }
  }

  JAX_GQA_INLINE void scale(const Magnitudes& magnitudes) {
    const auto largest_of = [&](int row) { return fmaxf(magnitudes[0][row], magnitudes[1][row]); };
    u32 low = kInfinityBits, high = 0;
    JAX_GQA_UNROLL
    for (int first = 0; first < kKeyTile; first += kLanes) {
      const float largest = largest_of(first + lane());
      const u32 bits = __float_as_uint(Scale::of(largest).value);
      high = larger(high, bits);
      if (largest > 0) low = smaller(low, bits);
    }
    const Scale of_block = {__uint_as_float(largest_in_warp(high))};
    const bool shares = of_block.value <= kMostScaleRatio * __uint_as_float(smallest_in_warp(low));
    const i64 entry = 2 * flat_block_ + kOfValues;
    if (threadIdx.x == 0) params_.rounded.block_scales[entry] = shares ? of_block.value : 0;
    if (!shares && threadIdx.x < kKeyTile) {
      TokenScales::store(params_.rounded, entry, threadIdx.x, Scale::of(largest_of(threadIdx.x)));
    }
    JAX_GQA_UNROLL
    for (int token = 0; token < 4; ++token) {
      const float factor = (shares ? of_block : Scale::of(largest_of(row(token)))).inverse();
      JAX_GQA_UNROLL
      for (Channels& own :
           tokens_[token]) {  // an infinity becomes NaN, since it would round to 448
        own = own.map([&](float x, int) { return fmaf(x, factor, x * 0); });
      }
    }
  }

  JAX_GQA_INLINE void store_keys() const {
    JAX_GQA_UNROLL
    for (int token = 0; token < 4; ++token) {
      if (key(token) >= problem_.keys) continue;
      const i64 flat_key =
          (i64(batch_) * problem_.keys + key(token)) * problem_.kv_heads + kv_head_;
      uint2* first =
          reinterpret_cast<uint2*>(params_.rounded.keys + flat_key * kHeadDim + channel(0));
      JAX_GQA_UNROLL
      for (int unit = 0; unit < kUnits; ++unit) first[8 * unit] = tokens_[token][unit].packed();
    }
  }

  JAX_GQA_INLINE void store_values() const {
    u8* first =
        params_.rounded.values + (flat_block_ * kValueDim + channel(0)) * kKeyTile + 4 * word();
    JAX_GQA_UNROLL
    for (int i = 0; i < 8 * kUnits; ++i) {
      const auto of = [&](int token) { return tokens_[token][i / 8].values[i % 8]; };
      *reinterpret_cast<u32*>(first + (i / 8 * 64 + i % 8) * kKeyTile) =
          pack_float8(of(0), of(1), of(2), of(3));
    }
  }

  const Float8Params& params_;
  const Problem& problem_;
  const int batch_, kv_head_, block_;
  const u32 flat_kv_head_;
  const i64 flat_block_;

  Channels tokens_[4][kUnits];
};

}  // namespace jax_gqa::sm90
