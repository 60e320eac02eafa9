// From products to scores, for both passes: the score transform and the visibility test.
#pragma once

#include "fragment.cuh"
#include "work.cuh"

namespace jax_gqa {

constexpr float kLog2E = 1.44269504088896341f;
constexpr float kLargestFloat = 3.40282346638528860e38f;

// Beyond this, rounding max * log2(e) would visibly shift a row's weights, so the maximum is
// subtracted before the scores are scaled.
constexpr float kHugeScore = 512;

JAX_GQA_INLINE float minus_infinity() { return __uint_as_float(0xff800000u); }

JAX_GQA_INLINE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Afterwards, a score is an element times score_unit(). Leaving that positive factor out lets it
// share the exponent's multiplication.
template <int kColumns>
JAX_GQA_INLINE void transform_scores(Fragment<kColumns>& products, const Problem& problem) {
  if constexpr (kPrescale) {
    products.for_each([&](float& x, int, int, int) { x = __fmul_rn(x, problem.scale); });
  }
}

JAX_GQA_INLINE float score_unit(const Problem& problem) { return kPrescale ? 1 : problem.scale; }

// Bit 2 * group + odd is set for those of this thread's columns that lie before `column`.
JAX_GQA_INLINE u32 columns_before(int column) {
  const int ahead = column - fragment_column(0);
  const int count = larger(2 * (ahead >> 3) + smaller(ahead & 7, 2), 0);
  return __funnelshift_lc(~0u, 0, count);
}

// Sets to -inf what a warp's 16 rows from `first_row` do not see.
template <int kColumns>
JAX_GQA_INLINE void hide_invisible(Fragment<kColumns>& scores, const Bounds& bounds, int first_row,
                                   int first_column) {
  static_assert(kColumns <= 128, "a thread's columns must fit in one word");
  u32 visible[2];
  JAX_GQA_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Range seen = bounds.keys_of(first_row + fragment_row(half));
    visible[half] =
        columns_before(seen.end - first_column) & ~columns_before(seen.begin - first_column);
  }
  scores.for_each([&](float& score, int group, int half, int odd) {
    if (!(visible[half] >> (2 * group + odd) & 1)) score = minus_infinity();
  });
}

// The blocks in which a warp's 16 rows from `first_row` see every column.
JAX_GQA_INLINE Range fully_visible_blocks(const Work& work, int first_row, int block_columns) {
  return work.bounds.keys_of_all({first_row, first_row + 16}).blocks_covered(block_columns);
}

}  // namespace jax_gqa
