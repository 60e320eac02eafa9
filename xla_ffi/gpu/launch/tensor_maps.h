// Describes arrays to TMA, as kernels/arch/sm90/tensor_map.h expects.
#pragma once

#include <cstring>

#include "failure.h"
#include "gpu/driver.h"
#include "kernels/arch/sm90/tensor_map.h"

namespace jax_gqa::sm90 {

constexpr i64 kElementBytes = 2;

// `array` is [batch, heads, rows, channels]. One copy takes `tile_rows` rows of `tile_heads` heads.
inline TensorMap tensor_map(const Strided& array, i64 batch, i64 heads, i64 rows, i64 channels,
                            int tile_rows, int tile_heads = 1) {
  require(array.batch_stride == rows * array.row_stride, "the Hopper kernels take whole tokens");
  require(batch * rows < i64(1) << 31,
          "the Hopper kernels take fewer than 2^31 rows on a device: batch x length, or all of a "
          "cache's slots in all heads and layers");
  const uint64_t row_bytes = array.row_stride * kElementBytes;
  const uint64_t rewind_bytes = (u64(1) << 34) - row_bytes;  // times kMapRows is 2^64 less the rows
  const uint64_t sizes[] = {u64(channels), kMapRows, u64(batch * rows + 1), kMapRows + 1,
                            u64(heads)};
  const uint64_t strides[] = {row_bytes, row_bytes, rewind_bytes,
                              u64(array.head_stride * kElementBytes)};
  const uint32_t box[] = {kChunkChannels, u32(tile_rows), 1, 1, u32(tile_heads)};
  const uint32_t steps[] = {1, 1, 1, 1, 1};
  // The driver needs an aligned address, which GCC does not always give to a function's result.
  alignas(128) char encoded[sizeof(TensorMap)];
  cuda::driver().cuTensorMapEncodeTiled(reinterpret_cast<CUtensorMap_st*>(encoded),
                                        cuda::kMapUint16, 5, array.data, sizes, strides, box, steps,
                                        cuda::kMapNotInterleaved, cuda::kMapSwizzle128,
                                        cuda::kMapPromote128, cuda::kMapFillZeros);
  TensorMap map;
  std::memcpy(&map, encoded, sizeof(map));
  return map;
}

}  // namespace jax_gqa::sm90
