// A matrix of 16-bit elements in shared memory, as TMA and the tensor cores want it.
#pragma once

#include "fragment.cuh"
#include "tma.cuh"

namespace jax_gqa {

// Else NVRTC 13.5 keeps the descriptors of these kernels in registers that they need.
constexpr bool kRebuildsDescriptors =
    kKeysAreRows ? kDropout || kReproducible || kBiasStages > 0 || kHasTiles || kHasScoreMod
                 : kPaired;

// In a cluster, an address also holds its block's rank, which a descriptor has no room for.
JAX_GQA_INLINE u32 address_in_block(const void* pointer) {
  return shared_address(pointer) % (1 << 18);
}

// An operand of a product. It is transposed when the product sums over the tile's rows.
template <int kChunkBytes, bool kSumsOverRows, int kEightRowBytes = 1024>
struct SharedOperand {
  static constexpr int kTransposed = kSumsOverRows;
  u32 address;

  // As a right operand, without its first `column` columns, a multiple of 64.
  JAX_GQA_INLINE SharedOperand from_column(int column) const {
    return {address + (kSumsOverRows ? column / kChunkChannels * kChunkBytes
                                     : column * (kEightRowBytes / 8))};
  }

  // Of the `slice`th 16 summed indices, in bytes.
  JAX_GQA_INLINE static u32 offset_of(int slice) {
    return kSumsOverRows ? slice * 2 * kEightRowBytes : slice / 4 * kChunkBytes + slice % 4 * 32;
  }

  // The wgmma descriptor of that slice.
  JAX_GQA_INLINE u64 descriptor(int slice,
                                u32 chunk_stride = kSumsOverRows ? kChunkBytes : 16) const {
    constexpr u64 kSwizzle128 = u64(1) << 62, kEightRowStride = u64(kEightRowBytes >> 4) << 32;
    const u32 strides_and_offset = (chunk_stride << 12) + (offset_of(slice) >> 4);
    const u32 start = kRebuildsDescriptors ? afresh(address >> 4) : address >> 4;
    return kSwizzle128 | kEightRowStride | (start + strides_and_offset);
  }
};

// Stored in chunks of 64 channels. Within a row's 128 bytes, 16-byte unit u lies at u ^ (row % 8),
// which spreads a column over all banks.
template <int kRows, int kChannels>
class alignas(1024) SharedTile {
 public:
  static constexpr int kRowCount = kRows;
  static constexpr int kChunks = (kChannels + kChunkChannels - 1) / kChunkChannels;
  static constexpr int kChunkBytes = kRows * 128;

  JAX_GQA_INLINE SharedOperand<kChunkBytes, false> over_channels(int first_row = 0) const {
    return {operand_address(0) + first_row * 128};
  }
  JAX_GQA_INLINE SharedOperand<kChunkBytes, true> over_rows(int first_chunk = 0) const {
    return {operand_address(first_chunk)};
  }

  // Counts as one arrival at `done`.
  JAX_GQA_INLINE void load(const TmaAddress& from, Barrier& done, bool read_once = false) {
    done.arrive_expecting(sizeof(bytes_));
    load_strip(0, from, done, read_once);
  }

  // As many rows as the tensor map copies at a time. `done` must already expect their bytes.
  JAX_GQA_INLINE void load_strip(int first_row, const TmaAddress& from, Barrier& done,
                                 bool read_once = false) {
    JAX_GQA_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const u32 to = address(chunk) + first_row * 128;
      if (read_once) {
        tma_multicast<1>(to, from, chunk * kChunkChannels, done,
                         CachePolicy(/*passes_through=*/true));
      } else {
        tma_load(to, from, chunk * kChunkChannels, done);
      }
    }
  }

  // Both CTAs of a pair call this, and each fetches every other chunk for both.
  JAX_GQA_INLINE void load_in_pair(const TmaAddress& from, Barrier& done, int rank) {
    done.arrive_expecting(sizeof(bytes_));
    JAX_GQA_UNROLL
    for (int first = 0; first < kChunks; first += 2) {
      const int chunk = first + rank;
      if (chunk == kChunks) break;
      tma_multicast<2>(address(chunk), from, chunk * kChunkChannels, done,
                       CachePolicy(/*passes_through=*/false));
    }
  }

  JAX_GQA_INLINE static void prefetch(const TmaAddress& from) {
    JAX_GQA_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) tma_prefetch(from, chunk * kChunkChannels);
  }

  JAX_GQA_INLINE void store(const TmaAddress& to) const {
    JAX_GQA_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      tma_store(to, chunk * kChunkChannels, address(chunk));
    }
    commit_stores();
  }

  // A warp writes the 16 rows from `first_row`, a multiple of 8.
  JAX_GQA_INLINE void write_rows(int first_row, const PackedFragment<kChannels>& rows) {
    JAX_GQA_UNROLL
    for (int slice = 0; slice < kChannels / 16; ++slice) {
      store_matrices(lane_address(first_row, slice), &rows.words[4 * slice]);
    }
  }

  // A warp copies them to global memory, as far as they lie within `rows` and `channels`.
  JAX_GQA_INLINE void copy_rows(int first_row, Element* corner, u32 row_stride, int rows,
                                int channels) const {
    const u32 own_row = afresh(lane()) / 8, unit = lane() % 8;
    JAX_GQA_UNROLL
    for (u32 i = 0; i < 4 * kChunks; ++i) {
      const u32 row = i / kChunks * 4 + own_row, chunk = i % kChunks;
      const u32 offset = chunk * kChunkBytes + (first_row + row) * 128 + (unit ^ row % 8) * 16;
      const uint4 bits = *reinterpret_cast<const uint4*>(bytes_ + offset);
      const int channel = chunk * kChunkChannels + 8 * unit;
      if (int(row) < rows && channel < channels) {
        *reinterpret_cast<uint4*>(corner + u64(row) * row_stride + channel) = bits;
      }
    }
  }

  // A warp reads 16 rows by the `slice`th 16 channels.
  JAX_GQA_INLINE PackedFragment<16> read(int first_row, int slice) const {
    PackedFragment<16> square;
    load_matrices(square.words, lane_address(first_row, slice));
    return square;
  }

  // The same square with channels as its rows. `slice` is below 4.
  JAX_GQA_INLINE PackedFragment<16> read_transposed(int first_row, int slice) const {
    PackedFragment<16> square;
    const int row = lane() % 8 + lane() / 16 * 8, unit = 2 * slice + lane() / 8 % 2;
    load_matrices_transposed(square.words,
                             address(0) + row * 128 + (unit ^ lane() % 8) * 16 + first_row * 128);
    return square;
  }

  // The `index`th 16 bytes of a row.
  JAX_GQA_INLINE uint4& unit(int row, int index) {
    return *reinterpret_cast<uint4*>(bytes_ + index / 8 * kChunkBytes + row * 128 +
                                     (index ^ row) % 8 * 16);
  }

  JAX_GQA_INLINE void clear_row(int row) {
#pragma unroll 1
    for (int index = 0; index < 8 * kChunks; ++index) unit(row, index) = {};
  }

 private:
  JAX_GQA_INLINE u32 address(int chunk) const {
    return shared_address(bytes_) + chunk * kChunkBytes;
  }

  JAX_GQA_INLINE u32 operand_address(int chunk) const {
    if constexpr (kPaired) return address_in_block(bytes_) + chunk * kChunkBytes;
    return address(chunk);
  }

  // The tile's alignment lets one XOR move from slice to slice, so only `first` takes a register.
  JAX_GQA_INLINE u32 lane_address(int first_row, int slice) const {
    const u32 first =
        address(0) + (first_row + lane() % 16) * 128 + (lane() / 16 ^ lane() % 8) * 16;
    return (first ^ slice % 4 * 32) + slice / 4 * kChunkBytes;
  }

  u8 bytes_[kChunks * kChunkBytes];
};

// Swizzled as a SharedTile, but in strips of eight rows whose chunks lie side by side. One copy
// then brings whole rows, however wide they are.
template <int kRows, int kChannels>
class alignas(1024) StripTile {
 public:
  static constexpr int kChunkBytes = 8 * 128, kStripBytes = 8 * 2 * kChannels;

  JAX_GQA_INLINE SharedOperand<kChunkBytes, false, kStripBytes> over_channels(
      int first_chunk = 0) const {
    return {address_in_block(bytes_) + first_chunk * kChunkBytes};
  }
  JAX_GQA_INLINE SharedOperand<kChunkBytes, true, kStripBytes> over_rows(int first_chunk) const {
    return {over_channels(first_chunk).address};
  }

  // The address for TMA.
  JAX_GQA_INLINE u32 strip(int index) const { return shared_address(bytes_) + index * kStripBytes; }

  // A warp writes one chunk of the 16 rows from `first_row`, a multiple of 8.
  JAX_GQA_INLINE void write_rows(int first_row, int chunk,
                                 const PackedFragment<kChunkChannels>& rows) {
    const u32 row = lane() % 8;
    const u32 first = strip(first_row / 8 + lane() / 8 % 2) + chunk * kChunkBytes + row * 128 +
                      (lane() / 16 ^ row) * 16;
    JAX_GQA_UNROLL
    for (int slice = 0; slice < 4; ++slice)
      store_matrices(first ^ slice * 32, &rows.words[4 * slice]);
  }

 private:
  u8 bytes_[kRows / 8 * kStripBytes];
};

// A warpgroup's 64 rows by 16 channels, as a left operand. It is too narrow to swizzle.
class alignas(128) SharedSlice {
 public:
  // A warp writes the 16 rows from `first_row`, as four words of a PackedFragment hold them.
  JAX_GQA_INLINE void write_rows(int first_row, const u32* words) {
    store_matrices(shared_address(&units_[lane() / 16][first_row + lane() % 16]), words);
  }

  JAX_GQA_INLINE u64 descriptor() const {
    constexpr u64 kEightRowStride = 8 * sizeof(uint4), kEightChannelStride = sizeof(units_[0]);
    return kEightRowStride >> 4 << 32 | kEightChannelStride >> 4 << 16 |
           address_in_block(units_) >> 4;
  }

 private:
  uint4 units_[2][64];
};

}  // namespace jax_gqa
