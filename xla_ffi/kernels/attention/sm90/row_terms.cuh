// What the passes after the forward one need to know of each query, and how they use it.
#pragma once

#include "../common/softmax.cuh"
#include "dropout.cuh"
#include "scores.cuh"

namespace jax_gqa::sm90 {

// For one tile of queries, which are the columns of its fragments.
struct alignas(16) RowTerms {
  // The weight of a score is exp2((score - shift) * log2(e) + offset).
  float offset[kQueryTile];
  float shift[kQueryTile];
  float delta[kQueryTile];  // (sum(dO * O) - the log-sum-exp's gradient) / dropout's rescale
  u32 shifted;              // whether any shift is not 0, which only huge scores need

  JAX_GQA_INLINE static bool needs_shift(float row_max) {
    return row_max != minus_infinity() && fabsf(row_max) > kHugeScore;
  }

  JAX_GQA_INLINE void set_weights(int query, float row_max, float log_sum, bool with_shift) {
    const bool sees_keys = row_max != minus_infinity();
    const float own_shift = with_shift && sees_keys ? row_max : 0;
    offset[query] = sees_keys ? -(row_max - own_shift + log_sum) * kLog2E : minus_infinity();
    shift[query] = own_shift;
  }

  // Scores, in multiples of `unit`, to the weights that the forward pass gave them.
  JAX_GQA_INLINE void recompute_softmax(Scores& scores, float unit) const {
    const bool with_shift = shifted;
    if (with_shift) {
      scores.for_each([&](float& x, int group, int, int odd) {
        x = __fmul_rn(x, unit) - of_column(shift, group, odd);
      });
    }
    const float factor = with_shift ? kLog2E : unit * kLog2E;
    scores.for_each([&](float& x, int group, int, int odd) {
      x = fast_exp2(fmaf(x, factor, of_column(offset, group, odd)));
    });
  }

  // The same for one score. The short form is right only if the tile is not `shifted`.
  JAX_GQA_INLINE float unshifted_weight(float score, float unit, int group, int odd) const {
    return fast_exp2(fmaf(score, unit * kLog2E, of_column(offset, group, odd)));
  }
  JAX_GQA_INLINE float weight(float score, float unit, int group, int odd) const {
    return unshifted_weight(__fmul_rn(score, unit) - of_column(shift, group, odd), 1, group, odd);
  }

  // dP becomes what the weight is multiplied by to give dS, short of dropout's rescale.
  JAX_GQA_INLINE void centre(Scores& weight_grads, BackwardDropout::Flags flags) const {
    flags.for_each([&](bool kept, int group, int half, int odd) {
      float& grad = weight_grads.at(group, half, odd);
      grad = (kept ? grad : 0) - of_column(delta, group, odd);
    });
  }

  JAX_GQA_INLINE static float of_column(const float* terms, int group, int odd) {
    const float2 pair = *reinterpret_cast<const float2*>(terms + fragment_column(group));
    return odd ? pair.y : pair.x;
  }
};

}  // namespace jax_gqa::sm90
