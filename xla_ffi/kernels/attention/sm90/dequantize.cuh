// An 8-bit cache in the forward kernel. TMA brings a block's bytes as if each two were an element,
// and a warpgroup of its own turns them into the tile that the consumers would get from 16 bits.
#pragma once

#include "../../arch/bytes.cuh"
#include "loader.cuh"

namespace jax_gqa::sm90 {

constexpr int kDequantizingWarps = 4;

// The keys, or the values, of one block.
template <int kChannels>
class QuantizedTile {
 public:
  using Bytes = OptionalStages<SharedTile<kKeyTile, kChannels / 2>, kByteCache>;

  JAX_GQA_INLINE void init() { pipe_.init(/*bytes and scales*/ 2, kDequantizingWarps); }

  // A whole warp. Rows that may not be read get a scale of 0.
  JAX_GQA_INLINE void load(Bytes& bytes, const ForwardParams& params, const TensorMap& map,
                           const float* scales, const Work& work, int first_key, u32 step) {
    const KVLayout<kCached, kPaged, kCircular> layout = {&params.cache};
    const CacheIndex& cache = params.cache;
    const Range stored = layout.stored_keys(work.bounds);
    const u32 first_row = layer_of_head(cache, work) * cache.pages * cache.page_size;
    float own[kKeyTile / kLanes];
    JAX_GQA_UNROLL
    for (int i = 0; i < kKeyTile / kLanes; ++i) {
      const int key = first_key + kLanes * i + lane();
      own[i] = stored.contains(key);
      if (kTokenScales && own[i]) {
        own[i] = __ldg(scales + first_row + layout.row_of(layout.page_of(work.batch, key), key));
      }
    }
    load_from_cache(params, map, work, first_key, bytes, pipe_, step, pipe_.full[step]);
    JAX_GQA_UNROLL
    for (int i = 0; i < kKeyTile / kLanes; ++i) scales_[kLanes * i + lane()] = own[i];
    pipe_.full[step].arrive_as_warp();
  }

  // A whole warpgroup fills the step's stage. A thread keeps to one row.
  template <class Tile, int kStages>
  JAX_GQA_INLINE void dequantize(Bytes& bytes, Tile (&stages)[kStages], Pipeline<kStages>& pipe,
                                 u32 step) {
    constexpr int kSharers = kWarpgroupThreads / kKeyTile;
    const int thread = threadIdx.x % kWarpgroupThreads, row = thread % kKeyTile;
    auto& tile = stages[pipe.acquire(step)];
    pipe_.wait(step);
    const float scale = scales_[row];
    const u32 kept = scale == 0 ? 0 : ~0u;  // the bytes of a row that may not be read may be NaN
    const auto scaled = [&](u32 word, int which) {
      const float2 pair = unpack</*kIsBfloat16=*/false>(float16_pair<false>(word & kept, which));
      return pack<kBfloat16>(pair.x * scale, pair.y * scale);
    };
#pragma unroll 2
    for (int i = 0; i < kChannels / 16 / kSharers; ++i) {
      const int unit = i * kSharers + thread / kKeyTile;
      const uint4 x = bytes[0].unit(row, unit);
      tile.unit(row, 2 * unit) = {scaled(x.x, 0), scaled(x.x, 1), scaled(x.y, 0), scaled(x.y, 1)};
      tile.unit(row, 2 * unit + 1) = {scaled(x.z, 0), scaled(x.z, 1), scaled(x.w, 0),
                                      scaled(x.w, 1)};
    }
    publish_shared_stores();
    pipe.full[step].arrive_as_warp();
    pipe_.release(step);
  }

 private:
  float scales_[kKeyTile];
  Pipeline<1> pipe_;
};

}  // namespace jax_gqa::sm90
