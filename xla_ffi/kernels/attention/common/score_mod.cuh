// From products to scores, and the derivatives of that, for every GPU kernel:
//
//   score = softcap * tanh(scale * q.k / softcap) + bias - slope * |query + query_offset - key|
//
// The last term is ALiBi, and a user's score_mod follows. Options are constants, so one that is off
// leaves no instruction.
#pragma once

#include "../../arch/math.cuh"
#include "aux_reader.cuh"

namespace jax_gqa {

JAX_GQA_INLINE float scale_of(const Problem& problem, u32 flat_kv_head) {
  return kTracedScale ? __ldg(problem.score_mod.scales + flat_kv_head) : problem.scale;
}

JAX_GQA_INLINE float bias_at(const Broadcast& bias, u32 slice, int query, int key) {
  const char* start =
      static_cast<const char*>(bias.data) + bias.slice_start(slice) * bytes_of(kBias);
  return load_float<kBias>(start, bias.nearest(query, key));
}

// Of this thread's elements, NaN aside.
template <int kColumns>
JAX_GQA_INLINE float largest_magnitude(Fragment<kColumns>& fragment) {
  float largest[2] = {};
  fragment.for_each(
      [&](float& x, int, int half, int) { largest[half] = fmaxf(largest[half], fabsf(x)); });
  return fmaxf(largest[0], largest[1]);
}

// x = tanh(factor * x), to float32's precision. `largest` is the fragment's largest_magnitude. Most
// blocks need only the polynomial, and leave the exponential unit to the softmax.
template <int kColumns>
JAX_GQA_INLINE void tanh_of_scaled(Fragment<kColumns>& fragment, float factor, float largest) {
  if (any_lane(largest * fabsf(factor) > kPolynomialLimit)) {
    // This form cancels near 0, so small arguments keep the polynomial, whatever lies beside them.
    fragment.for_each([&](float& x, int, int, int) {
      const float y = x * factor;
      const float far = fmaf(-2, fast_reciprocal(1 + fast_exp2(2 * kLog2E * y)), 1);
      x = select(fabsf(y) > kPolynomialLimit, far, polynomial_tanh(y));
    });
  } else {
    fragment.for_each([&](float& x, int, int, int) { x = polynomial_tanh(x * factor); });
  }
}

// A kernel applies cap, add_bias, add_terms and apply_score_mod, in that order, and then its Mask.
class ScoreMod {
 public:
  // Whether add_terms does anything. For a user's function it applies the scale.
  static constexpr bool kHasTerms = kAlibi || kHasScoreMod;
  // Whether the backward passes need cap_derivative. A bias and the terms only add to a score.
  static constexpr bool kHasDerivative = kSoftcap;
  // Whether nothing comes between the softcap and the exponent.
  static constexpr bool kCapsAlone = kSoftcap && !kBias && !kHasTerms;

  // What the terms need to know of a sequence, and of a query head. Kernels keep them in registers.
  struct Sequence {
    int query_offset;
  };
  struct Head {
    float slope;
  };

  JAX_GQA_INLINE ScoreMod(const Problem& problem, u32 flat_kv_head)
      : problem_(problem), scale_(scale_of(problem, flat_kv_head)) {}

  JAX_GQA_INLINE Sequence load_sequence(u32 flat_kv_head) const {
    return {kAlibi ? __ldg(problem_.score_mod.query_offsets + flat_kv_head) : 0};
  }

  // Of the query head that is `member` after `flat_head`.
  JAX_GQA_INLINE Head load_head(const u32& flat_head, int member = 0) const {
    return {kAlibi ? __ldg(problem_.score_mod.slopes + flat_head + member) : 0};
  }

  // In the end a score is an element times this positive number. Leaving it out of the elements
  // lets it share the exponent's multiplication.
  JAX_GQA_INLINE float unit() const { return kBias || kHasTerms ? 1 : capped_unit(); }

  JAX_GQA_INLINE float scale() const { return scale_; }

  // A product times this is the argument of the softcap's tanh.
  JAX_GQA_INLINE float tanh_factor() const { return scale_ * fast_reciprocal(problem_.softcap); }

  // With a softcap, this leaves the tanh itself.
  JAX_GQA_INLINE void cap(Scores& products) const {
    if constexpr (kSoftcap) {
      tanh_of_scaled(products, tanh_factor(), largest_magnitude(products));
    } else if constexpr (kPrescale) {
      products.for_each([&](float& x, int, int, int) { x = __fmul_rn(x, scale_); });
    }
  }

  // Each family fetches the bias in its own way.
  JAX_GQA_INLINE float add_bias(float x, float bias) const { return fmaf(x, capped_unit(), bias); }

  // The terms that depend on where a score lies. `index` is a family's ScoreIndex: it has query()
  // and key(), which count within the sequence, and distance(offset) = |query + offset - key|.
  template <class Index>
  JAX_GQA_INLINE float add_terms(float x, const Sequence& sequence, const Head& head,
                                 const Index& index) const {
    const float distance = kAlibi ? index.distance(sequence.query_offset) : 0;
    // A user's function that adds to the score may fuse that with this product.
    float score = kBias || !kHasTerms ? x
                  : kAlibi            ? __fmul_rn(x, capped_unit())
                                      : x * capped_unit();
    if constexpr (kAlibi) score = fmaf(-head.slope, distance, score);
    return score;
  }

  // The derivative of the score by the scaled product, from the tanh that `cap` left.
  JAX_GQA_INLINE static float cap_derivative(float tanh) { return fmaf(-tanh, tanh, 1); }

  // As `unit`, for the scores' tangents.
  JAX_GQA_INLINE float tangent_unit() const { return kScalesTangents ? 1 : scale_; }

  // `cap`, which also turns the products' tangents into those of the capped scores.
  JAX_GQA_INLINE void cap(Scores& products, Scores& tangents, const ScoreModArrays& of_arrays,
                          u32 flat_kv_head) const {
    const float of_scale = kTracedScale ? __ldg(of_arrays.scales + flat_kv_head) : 0;
    tangents.for_each([&](float& x, int group, int half, int odd) {
      if constexpr (kScalesTangents) x *= scale_;
      if constexpr (kTracedScale) x = fmaf(products.at(group, half, odd), of_scale, x);
    });
    cap(products);
    tangents.for_each([&](float& x, int group, int half, int odd) {
      if constexpr (kHasDerivative) x *= cap_derivative(products.at(group, half, odd));
    });
  }

  // Adds what the bias and the terms bring to a score's tangent.
  template <class Index>
  JAX_GQA_INLINE static float add_tangents(float tangent, const ScoreModArrays& tangents,
                                           u32 flat_head, u32 bias_slice, const Sequence& sequence,
                                           const Index& index) {
    if (kBias && tangents.bias.data)
      tangent += bias_at(tangents.bias, bias_slice, index.query(), index.key());
    if constexpr (kAlibi)
      tangent -= __ldg(tangents.slopes + flat_head) * index.distance(sequence.query_offset);
    return tangent;
  }

  // `grad` times the derivative of the score by its entry of the `wanted` array.
  template <class Index>
  JAX_GQA_INLINE static float pull_back(float grad, const ScoreModGrad& wanted,
                                        const Sequence& sequence, const Head& head,
                                        const Index& index) {
    if (kAlibi && wanted.of_slopes) grad *= -index.distance(sequence.query_offset);
    return grad;
  }

 private:
  static constexpr bool kScalesTangents = kTracedScale || kPrescale || kBias || kHasTerms;

  // A score is this times an element that `cap` left.
  JAX_GQA_INLINE float capped_unit() const {
    return kSoftcap ? problem_.softcap : kPrescale ? 1 : scale_;
  }

  const Problem& problem_;
  float scale_;
};

JAX_GQA_INLINE void apply_score_mod(const AuxReader<UserScoreMod>& reader, Scores& scores,
                                    int first_column) {
  if constexpr (kHasScoreMod) {
    reader.for_each(scores, first_column, [](float& x, const auto& aux, int, int, int) {
      x = UserScoreMod::value(x, aux);
    });
  }
}

// The same, and multiplies `factors` by the derivative. That may make them NaN where a score is
// hidden, so only `weighted` may take them.
JAX_GQA_INLINE void apply_score_mod(const AuxReader<UserScoreMod>& reader, Scores& scores,
                                    int first_column, Scores& factors) {
  if constexpr (!UserScoreMod::kHasDerivative) return apply_score_mod(reader, scores, first_column);
  reader.for_each(scores, first_column,
                  [&](float& x, const auto& aux, int group, int half, int odd) {
                    factors.at(group, half, odd) *= UserScoreMod::derivative(x, aux);
                    x = UserScoreMod::value(x, aux);
                  });
}

// factor * weight, and 0 for a weight of 0.
JAX_GQA_INLINE float weighted(float factor, float weight) {
  return UserScoreMod::kHasDerivative && weight == 0 ? 0 : factor * weight;
}

// Sets the scores that a user's mask_mod hides to -inf.
JAX_GQA_INLINE void apply_mask_mod(const AuxReader<UserMaskMod>& reader, Scores& scores,
                                   int first_column) {
  if constexpr (kHasMaskMod) {
    reader.for_each(scores, first_column, [](float& x, const auto& aux, int, int, int) {
      x = UserMaskMod::value(0, aux) ? x : minus_infinity();
    });
  }
}

}  // namespace jax_gqa
