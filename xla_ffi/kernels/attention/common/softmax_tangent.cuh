// The tangent of the softmax, for both families' tangent kernels.
#pragma once

#include "../../arch/math.cuh"
#include "block_info.cuh"
#include "precise_output.cuh"

namespace jax_gqa {

// For a wave's 16 rows. What a row's S' have in common, as from an offset in the keys or their
// tangents, cancels in O'. The rounding of P S' would not, so an early mean is subtracted first.
//
// The forward pass rounds a row's maximum times log2(e). Where that is large, the recomputed
// weights miss a sum of 1 by more than lse' may show, so a wave that `normalises` divides by their
// sum.
template <bool kSumsRounded = true>
class SoftmaxTangent {
 public:
  // It will get the scores' tangents in multiples of `tangent_unit`.
  JAX_GQA_INLINE explicit SoftmaxTangent(float tangent_unit = 1) : tangent_unit_(tangent_unit) {
    JAX_GQA_UNROLL
    for (int half = 0; half < kLaneRows; ++half) gain_[half] = kHasGain ? 0x1p60f : 1;
  }

  // Turns S' into P (S' - mean). That, P and all `sums` of products with them are then in multiples
  // of unit().
  template <class... Sums>
  JAX_GQA_INLINE void apply(Scores& weights, Scores& tangents, bool may_be_hidden, bool normalises,
                            Sums&... sums) {
    if (may_be_hidden) {  // a hidden score's tangent may be NaN
      tangents.for_each([&](float& x, int group, int half, int odd) {
        if (weights.at(group, half, odd) == 0) x = 0;
      });
    }
    tangents.for_each([&](float& x, int group, int half, int odd) {
      lse_tangent_[half] = fmaf(weights.at(group, half, odd), x, lse_tangent_[half]);
    });
    if (normalises || any_lane(fminf(weight_[0], weight_[kLaneRows - 1]) < kNegligible))
      add_weights(weights);
    tangents.for_each([&](float& x, int group, int half, int odd) {
      x = weights.at(group, half, odd) * fmaf(x, tangent_unit_, -mean_[half]);
    });
    if constexpr (kHasGain) amplify(weights, tangents, sums...);
    tangents.for_each([&](float& x, int group, int half, int odd) {
      if (!kSumsRounded || !odd) return;
      const float2 rounded = as_multiplied(tangents.at(group, half, 0), x);
      rounded_sum_[half] += rounded.x + rounded.y;
    });
  }

  JAX_GQA_INLINE float unit(int half) const { return kHasGain ? 1 / gain_[half] : 1; }

  // The whole wave must call these.
  JAX_GQA_INLINE float rounded_sum(int half) const { return quad_sum(rounded_sum_[half]); }
  JAX_GQA_INLINE float lse_tangent(int half, bool normalises, float sink_weight,
                                   float sink_tangent) const {
    const float sum = quad_sum(lse_tangent_[half]) * tangent_unit_ + sink_weight * sink_tangent;
    const float weight = weight_[half] + sink_weight;
    return normalises && weight != 0 ? sum * fast_reciprocal(weight) : sum;
  }

  // lse' - mean, from the sum of P (S' - mean) as the product with V rounded it.
  JAX_GQA_INLINE float factor_of_output(int half, float rounded_sum, float sink_weight,
                                        float sink_tangent) const {
    return rounded_sum * unit(half) + sink_weight * (sink_tangent - mean_[half]);
  }

 private:
  // The mean may move while the keys so far weigh too little to show in the result.
  static constexpr float kNegligible = kFloat32 && !kTf32 ? 0x1p-28f
                                       : kBfloat16        ? 0x1p-12f
                                                          : 0x1p-15f;
  // Among many keys a small tangent's P S' underflows in float16, and has no loss scaling to help.
  static constexpr bool kHasGain = !kFloat32 && !kBfloat16;

  // A row's gain is a power of two, and falls so that its largest operand so far stays in range.
  template <class... Sums>
  JAX_GQA_INLINE void amplify(Scores& weights, Scores& tangents, Sums&... sums) {
    float largest[kLaneRows] = {}, falls[kLaneRows];
    tangents.for_each([&](float& x, int group, int half, int odd) {
      largest[half] = fmaxf(largest[half], fmaxf(fabsf(x), weights.at(group, half, odd)));
    });
    JAX_GQA_UNROLL
    for (int half = 0; half < kLaneRows; ++half) {
      const float amplified = quad_max(largest[half]) * gain_[half];
      const int exponent = __float_as_uint(amplified) >> 23;  // biased by 127
      falls[half] = amplified > 0x1p15f ? __uint_as_float((127 + 140 - exponent) << 23) : 1;
      gain_[half] *= falls[half];
      rounded_sum_[half] *= falls[half];
    }
    if (any_lane(fminf(falls[0], falls[kLaneRows - 1]) < 1)) (sums.scale_rows(falls), ...);
    weights.scale_rows(gain_);
    tangents.scale_rows(gain_);
  }

  JAX_GQA_INLINE void add_weights(Scores& weights) {
    float sums[kLaneRows] = {};
    weights.for_each([&](float& weight, int, int half, int) { sums[half] += weight; });
    JAX_GQA_UNROLL
    for (int half = 0; half < kLaneRows; ++half) {
      const float weight = weight_[half] + quad_sum(sums[half]), sum = quad_sum(lse_tangent_[half]);
      if (weight_[half] < kNegligible)
        mean_[half] = weight > 0x1p-100f ? sum * tangent_unit_ * fast_reciprocal(weight) : 0;
      weight_[half] = weight;
    }
  }

  float tangent_unit_;
  float weight_[kLaneRows] = {};  // of the first keys, or of all if it normalises
  float mean_[kLaneRows] = {};    // of the first keys
  float gain_[kLaneRows];
  float lse_tangent_[kLaneRows] = {}, rounded_sum_[kLaneRows] = {};  // this thread's part
};

}  // namespace jax_gqa
