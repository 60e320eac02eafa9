// Matrix products on the tensor cores. A warpgroup starts one, goes on, and waits for it later.
#pragma once

#include "tile.cuh"

namespace jax_gqa {

// One instruction: result[64, kColumns] (+)= left[64, 16] @ right[16, kColumns].
// In TF32 the same bytes hold 8 summed indices; see tf32.cuh.
template <int kColumns>
struct Wgmma;

// PTX takes neither arrays nor computed operand numbers, hence the lists.
// clang-format off
#define JAX_GQA_8(d, i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define JAX_GQA_32(d, i) \
  JAX_GQA_8(d, i), JAX_GQA_8(d, i + 8), JAX_GQA_8(d, i + 16), JAX_GQA_8(d, i + 24)
#define JAX_GQA_RESULT_8(d) "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#define JAX_GQA_RESULT_32(d) JAX_GQA_8(d, 0), JAX_GQA_8(d, 8)
#define JAX_GQA_RESULT_64(d) JAX_GQA_32(d, 0)
#define JAX_GQA_RESULT_72(d) JAX_GQA_RESULT_64(d), JAX_GQA_RESULT_8(last)
#define JAX_GQA_RESULT_80(d) JAX_GQA_RESULT_64(d), JAX_GQA_8(d, 32)
#define JAX_GQA_RESULT_96(d) JAX_GQA_RESULT_80(d), JAX_GQA_8(d, 40)
#define JAX_GQA_RESULT_112(d) JAX_GQA_RESULT_96(d), JAX_GQA_8(d, 48)
#define JAX_GQA_RESULT_128(d) JAX_GQA_RESULT_64(d), JAX_GQA_32(d, 32)
#define JAX_GQA_RESULT_136(d) JAX_GQA_RESULT_128(d), JAX_GQA_RESULT_8(last)
#define JAX_GQA_RESULT_192(d) JAX_GQA_RESULT_128(d), JAX_GQA_32(d, 64)
#define JAX_GQA_RESULT_256(d) JAX_GQA_RESULT_192(d), JAX_GQA_32(d, 96)
#define JAX_GQA_NAMES_8 "%0,%1,%2,%3"
#define JAX_GQA_NAMES_32 JAX_GQA_NAMES_8 ",%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define JAX_GQA_NAMES_64 JAX_GQA_NAMES_32 \
  ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define JAX_GQA_NAMES_72 JAX_GQA_NAMES_64 ",%32,%33,%34,%35"
#define JAX_GQA_NAMES_80 JAX_GQA_NAMES_72 ",%36,%37,%38,%39"
#define JAX_GQA_NAMES_96 JAX_GQA_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define JAX_GQA_NAMES_112 JAX_GQA_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define JAX_GQA_NAMES_128 JAX_GQA_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define JAX_GQA_NAMES_136 JAX_GQA_NAMES_128 ",%64,%65,%66,%67"
#define JAX_GQA_NAMES_192 JAX_GQA_NAMES_136 \
  ",%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define JAX_GQA_NAMES_256 JAX_GQA_NAMES_192 \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define JAX_GQA_WGMMA_OF_TYPE(depth, type, N, operands, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k" #depth ".f32." type "." type \
               " {" JAX_GQA_NAMES_##N "}, " operands ";" : JAX_GQA_RESULT_##N(result) : __VA_ARGS__)
#define JAX_GQA_WGMMA(N, operands, transposes, ...) \
  if constexpr (kFloat32) JAX_GQA_WGMMA_OF_TYPE(8, "tf32", N, operands, __VA_ARGS__); \
  else if constexpr (kBfloat16) JAX_GQA_WGMMA_OF_TYPE(16, "bf16", N, operands transposes, __VA_ARGS__); \
  else JAX_GQA_WGMMA_OF_TYPE(16, "f16", N, operands transposes, __VA_ARGS__)

// `a` to `g` are the operand numbers that follow the result's.
#define JAX_GQA_DEFINE_WGMMA(N, a, b, c, d, e, f, g) \
  template <> struct Wgmma<N> { \
    template <int kAdd, int kLeftTransposed, int kRightTransposed> \
    JAX_GQA_INLINE static void from_shared(float* result, u64 left, u64 right) { \
      JAX_GQA_WGMMA(N, "%" #a ", %" #b ", %" #c ", 1, 1", ", %" #d ", %" #e, \
                    "l"(left), "l"(right), "n"(kAdd), "n"(kLeftTransposed), \
                    "n"(kRightTransposed)); \
    } \
    template <int kAdd, int kRightTransposed> \
    JAX_GQA_INLINE static void from_registers(float* result, const u32* left, u64 right) { \
      JAX_GQA_WGMMA(N, "{%" #a ",%" #b ",%" #c ",%" #d "}, %" #e ", %" #f ", 1, 1", ", %" #g, \
                    "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), \
                    "n"(kAdd), "n"(kRightTransposed)); \
    } \
  };

JAX_GQA_DEFINE_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
JAX_GQA_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
JAX_GQA_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
JAX_GQA_DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
JAX_GQA_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
JAX_GQA_DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
JAX_GQA_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
JAX_GQA_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
JAX_GQA_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

// The last eight columns of these are summed apart from the others.
#define JAX_GQA_DEFINE_WGMMA_WITH_LAST(N, operands) \
  template <> struct Wgmma<N> { \
    JAX_GQA_INLINE static void add(float* result, float* last, const u32* left, u64 right) { \
      JAX_GQA_WGMMA(N, operands ", 1, 1, 1", ", 1", "r"(left[0]), "r"(left[1]), "r"(left[2]), \
                    "r"(left[3]), "l"(right)); \
    } \
  };

JAX_GQA_DEFINE_WGMMA_WITH_LAST(72, "{%36,%37,%38,%39}, %40")
JAX_GQA_DEFINE_WGMMA_WITH_LAST(136, "{%68,%69,%70,%71}, %72")
// clang-format on

template <bool kAdd, int kColumns, int kChunkBytes, bool kTransposed, int kEightRowBytes,
          class Right>
JAX_GQA_INLINE void multiply_slice(Fragment<kColumns>& result,
                                   SharedOperand<kChunkBytes, kTransposed, kEightRowBytes> left,
                                   Right right, int slice) {
  Wgmma<kColumns>::template from_shared<kAdd, kTransposed, Right::kTransposed>(
      result.values, left.descriptor(slice), right.descriptor(slice));
}

template <bool kAdd, int kColumns, int kDepth, class Right>
JAX_GQA_INLINE void multiply_slice(Fragment<kColumns>& result, const PackedFragment<kDepth>& left,
                                   Right right, int slice) {
  // The assembler wants each instruction to fit in the registers that a thread has at launch.
  constexpr int kAtOnce = kColumns == 256 && kThreads > 384 ? 128 : kColumns;
  JAX_GQA_UNROLL
  for (int first = 0; first < kColumns; first += kAtOnce) {
    Wgmma<kAtOnce>::template from_registers<kAdd, Right::kTransposed>(
        &result.values[first / 2], &left.words[4 * slice],
        right.from_column(first).descriptor(slice));
  }
}

// A warpgroup's 64 rows of a tile, as the left operand of many products. Those are short of shared
// memory's bandwidth, so spare registers hold the first kHeld channels. No wait needs to name
// them, as the loop over blocks keeps them alive.
template <class Tile, int kHeld>
struct HeldRows {
  JAX_GQA_INLINE void take(const Tile& tile, int first_row) {
    whole = tile.over_channels(first_row);
    JAX_GQA_UNROLL
    for (int slice = 0; slice < kHeld / 16; ++slice) {
      held[slice] = tile.read(first_row + 16 * warp_in_group(), slice);
    }
  }

  SharedOperand<Tile::kChunkBytes, false> whole;
  PackedFragment<16> held[larger(kHeld / 16, 1)];
};

template <bool kAdd, int kColumns, class Tile, int kHeld, class Right>
JAX_GQA_INLINE void multiply_slice(Fragment<kColumns>& result, const HeldRows<Tile, kHeld>& left,
                                   Right right, int slice) {
  if (slice >= kHeld / 16) return multiply_slice<kAdd>(result, left.whole, right, slice);
  Wgmma<kColumns>::template from_registers<kAdd, Right::kTransposed>(
      result.values, left.held[slice].words, right.descriptor(slice));
}

JAX_GQA_INLINE void begin_group() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
JAX_GQA_INLINE void commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kDepth, bool kAdd, int kColumns, class Left, class Right>
JAX_GQA_INLINE void start_wgmma_group(Fragment<kColumns>& result, const Left& left, Right right) {
  begin_group();
  multiply_slice<kAdd>(result, left, right, 0);
  JAX_GQA_UNROLL
  for (int slice = 1; slice < kDepth / 16; ++slice)
    multiply_slice<true>(result, left, right, slice);
  commit_group();
}

// Starts result = left @ right, summing over kDepth indices.
template <int kDepth, int kColumns, class Left, class Right>
JAX_GQA_INLINE void start_product(Fragment<kColumns>& result, const Left& left, Right right) {
  start_wgmma_group<kDepth, false>(result, left, right);
}

// Starts result += left @ right.
template <int kColumns, int kDepth, class Right>
JAX_GQA_INLINE void start_adding_product(Fragment<kColumns>& result, PackedFragment<kDepth>& left,
                                         Right right) {
  pin(result);
  pin(left);
  start_wgmma_group<kDepth, true>(result, left, right);
}

// Waits for all but the last `kPending` products. Name the registers that this frees.
template <int kPending, class... Fragments>
JAX_GQA_INLINE void finish_products(Fragments&... freed) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(freed), ...);
}

// The sums of a left operand's rows, as its product with eight columns of ones.
using RowSums = Fragment<8>;  // the same in every column

// Shaped as 16 rows of a SharedTile's chunk, which serve for every slice of a product.
class alignas(1024) Ones {
 public:
  JAX_GQA_INLINE void fill_as_block() {
    const u32 pair = pack<kBfloat16>(1, 1);
    if (threadIdx.x < kUnits) units_[threadIdx.x] = {pair, pair, pair, pair};
    publish_shared_stores();
  }

  JAX_GQA_INLINE u64 descriptor() const { return SharedOperand<0, true>{address()}.descriptor(0); }

  // As the second chunk of `operand`, which must lie at a lower address.
  template <int kChunkBytes>
  JAX_GQA_INLINE u64 descriptor_beside(SharedOperand<kChunkBytes, true> operand, int slice) const {
    return operand.descriptor(slice, address() - operand.address - operand.offset_of(slice));
  }

 private:
  static constexpr int kUnits = 16 * 8;

  JAX_GQA_INLINE u32 address() const {
    return kPaired ? address_in_block(units_) : shared_address(units_);
  }

  uint4 units_[kUnits];
};

// With `kHasOnes`, a Tile of 128 channels that a third chunk follows, which is all ones.
template <class Tile, bool kHasOnes>
struct TileAndOnes : Tile {
  JAX_GQA_INLINE void fill_ones_as_block() {}
};

template <class Tile>
struct TileAndOnes<Tile, true> : Tile {
  Ones ones[Tile::kRowCount / 16];

  JAX_GQA_INLINE void fill_ones_as_block() {
    for (Ones& rows : ones) rows.fill_as_block();
  }
};

template <int kDepth>
JAX_GQA_INLINE void start_adding_sums(RowSums& sums, PackedFragment<kDepth>& left,
                                      const Ones& ones) {
  pin(sums);
  pin(left);
  begin_group();
  JAX_GQA_UNROLL
  for (int slice = 0; slice < kDepth / 16; ++slice) {
    Wgmma<8>::from_registers<1, 1>(sums.values, &left.words[4 * slice], ones.descriptor());
  }
  commit_group();
}

// The same with result += left @ right, in one instruction for each slice. With 128 columns,
// `right` must be that of a TileAndOnes.
template <int kColumns, int kDepth, class Right>
JAX_GQA_INLINE void start_adding_product_and_sums(Fragment<kColumns>& result, RowSums& sums,
                                                  PackedFragment<kDepth>& left, Right right,
                                                  const Ones& ones) {
  pin(result);
  pin(sums);
  pin(left);
  begin_group();
  JAX_GQA_UNROLL
  for (int slice = 0; slice < kDepth / 16; ++slice) {
    Wgmma<kColumns + 8>::add(
        result.values, sums.values, &left.words[4 * slice],
        kColumns == 64 ? ones.descriptor_beside(right, slice) : right.descriptor(slice));
  }
  commit_group();
}

}  // namespace jax_gqa
