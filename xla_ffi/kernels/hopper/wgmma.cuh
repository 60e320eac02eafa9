// Matrix products on the tensor cores. A warpgroup starts one, goes on, and waits for it later.
#pragma once

#include "tile.cuh"

namespace jax_gqa {

// One instruction: result[64, kColumns] (+)= left[64, 16] @ right[16, kColumns].
template <int kColumns>
struct Wgmma;

// PTX takes neither arrays nor computed operand numbers, hence the lists.
// clang-format off
#define JAX_GQA_8(d, i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define JAX_GQA_32(d, i) \
  JAX_GQA_8(d, i), JAX_GQA_8(d, i + 8), JAX_GQA_8(d, i + 16), JAX_GQA_8(d, i + 24)
#define JAX_GQA_RESULT_64(d) JAX_GQA_32(d, 0)
#define JAX_GQA_RESULT_128(d) JAX_GQA_RESULT_64(d), JAX_GQA_32(d, 32)
#define JAX_GQA_NAMES_64 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define JAX_GQA_NAMES_128 JAX_GQA_NAMES_64 "," \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

#define JAX_GQA_WGMMA_OF_TYPE(type, N, operands, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type \
               " {" JAX_GQA_NAMES_##N "}, " operands ";" : JAX_GQA_RESULT_##N(result) : __VA_ARGS__)
#define JAX_GQA_WGMMA(...) \
  if constexpr (kBfloat16) JAX_GQA_WGMMA_OF_TYPE("bf16", __VA_ARGS__); \
  else JAX_GQA_WGMMA_OF_TYPE("f16", __VA_ARGS__)

// `a` to `g` are the operand numbers that follow the result's.
#define JAX_GQA_DEFINE_WGMMA(N, a, b, c, d, e, f, g) \
  template <> struct Wgmma<N> { \
    template <int kAdd, int kLeftTransposed, int kRightTransposed> \
    JAX_GQA_INLINE static void from_shared(float* result, u64 left, u64 right) { \
      JAX_GQA_WGMMA(N, "%" #a ", %" #b ", %" #c ", 1, 1, %" #d ", %" #e, \
                    "l"(left), "l"(right), "n"(kAdd), "n"(kLeftTransposed), \
                    "n"(kRightTransposed)); \
    } \
    template <int kAdd, int kRightTransposed> \
    JAX_GQA_INLINE static void from_registers(float* result, const u32* left, u64 right) { \
      JAX_GQA_WGMMA(N, "{%" #a ",%" #b ",%" #c ",%" #d "}, %" #e ", %" #f ", 1, 1, %" #g, \
                    "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), \
                    "n"(kAdd), "n"(kRightTransposed)); \
    } \
  };

JAX_GQA_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
JAX_GQA_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
// clang-format on

template <bool kAdd, int kColumns, int kChunkBytes, bool kTransposed, class Right>
JAX_GQA_INLINE void multiply_slice(Fragment<kColumns>& result,
                                   SharedOperand<kChunkBytes, kTransposed> left, Right right,
                                   int slice) {
  Wgmma<kColumns>::template from_shared<kAdd, kTransposed, Right::kTransposed>(
      result.values, left.descriptor(slice), right.descriptor(slice));
}

template <bool kAdd, int kColumns, int kDepth, class Right>
JAX_GQA_INLINE void multiply_slice(Fragment<kColumns>& result, const PackedFragment<kDepth>& left,
                                   Right right, int slice) {
  Wgmma<kColumns>::template from_registers<kAdd, Right::kTransposed>(
      result.values, &left.words[4 * slice], right.descriptor(slice));
}

template <int kDepth, bool kAdd, int kColumns, class Left, class Right>
JAX_GQA_INLINE void start_wgmma_group(Fragment<kColumns>& result, const Left& left, Right right) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  multiply_slice<kAdd>(result, left, right, 0);
  JAX_GQA_UNROLL
  for (int slice = 1; slice < kDepth / 16; ++slice)
    multiply_slice<true>(result, left, right, slice);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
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
  result.pin();
  left.pin();
  start_wgmma_group<kDepth, true>(result, left, right);
}

// Waits for all but the last `kPending` products. Name the registers that this frees.
template <int kPending, class... Fragments>
JAX_GQA_INLINE void finish_products(Fragments&... freed) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (freed.pin(), ...);
}

}  // namespace jax_gqa
