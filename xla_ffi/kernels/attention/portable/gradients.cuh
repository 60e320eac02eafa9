// The weights and the scores' gradient of one step, for all the gradient kernels.
#pragma once

#include "mainloop.cuh"

namespace jax_gqa::portable {

struct GradientShared {
  RowRoom<kHeadDim> for_scores;
  RowRoom<kValueDim> for_weights;
  Stage stages[kStages];
};

// A gradient with more channels than a wave can sum is worked out in parts, one after another.
template <int kChannels>
struct Parts {
  static constexpr int kCount = (kChannels + kWidestSums - 1) / kWidestSums;
  static constexpr int kWidth = kChannels / kCount;

  // The whole block calls sum(the first channel) for each part.
  template <class Sum>
  JAX_GQA_INLINE static void for_each(Sum sum) {
    if constexpr (kCount == 1) return sum(0);
#pragma unroll 1
    for (int first = 0; first < kChannels; first += kWidth) {
      sum(first);
      sync_block();  // before the next part's copies
    }
  }
};

// A query that saw no key gets weights of 0, whatever `delta` holds.
JAX_GQA_INLINE QueryTerms terms_of(const Work& work, i64 flat_query, float delta) {
  const Problem& problem = work.inputs.problem;
  const float row_max = __ldg(problem.row_max + flat_query);
  const float log_sum = __ldg(problem.log_sum + flat_query);
  const bool sees_keys = row_max != minus_infinity();
  return {sees_keys ? row_max : 0, sees_keys ? -log_sum * kLog2E : minus_infinity(),
          sees_keys ? delta / work.dropout().rescale : 0};
}

JAX_GQA_INLINE float weight_of(float score, const QueryTerms& terms) {
  return fast_exp2(fmaf(score - terms.shift, kLog2E, terms.offset));
}

// Of an element that ScoreMod and Mask have left.
JAX_GQA_INLINE float weight_of(float x, const ScoreMod& score_mod, const QueryTerms& terms) {
  return weight_of(kHasScoreMod ? x : __fmul_rn(x, score_mod.unit()), terms);
}

// Which gradient a kernel wants besides the weights. All lack dropout's rescale. kScores are
// what a user's score_mod takes, and kFinalScores what it gives.
enum class GradOf { kNothing, kFinalScores, kScores, kScaledProducts };

// Turns the two products of a wave's 16 rows into weights, with dropout applied, and the wanted
// gradient. With kFinalScores, `scores` become those that the score_mod took instead.
// keeps(group, half, odd) is dropout's mask, and terms_at(half, column) gives a QueryTerms.
template <GradOf kWanted, class IsFull, class Keeps, class TermsAt>
JAX_GQA_INLINE void differentiate_scores(const ScoreHooks& hooks, Step step, IsFull is_full,
                                         Keeps keeps, TermsAt terms_at, Scores& scores,
                                         Scores& grads) {
  constexpr bool kHasGrads = kWanted != GradOf::kNothing;
  hooks.score_mod.cap(scores);
  if constexpr (kHasGrads) {
    grads.for_each([&](float& grad, int group, int half, int odd) {
      if (!keeps(group, half, odd)) grad = 0;
      grad -= terms_at(half, fragment_column(group) + odd).delta;
      if (ScoreMod::kHasDerivative && kWanted == GradOf::kScaledProducts) {
        grad *= hooks.score_mod.cap_derivative(scores.at(group, half, odd));
      }
    });
  }
  hooks.add_bias_and_terms(scores, step.block * kColumnBlock);
  [[maybe_unused]] const Scores taken = scores;
  if constexpr (kWanted == GradOf::kScores || kWanted == GradOf::kScaledProducts) {
    apply_score_mod(hooks.aux_reader(), scores, step.block * kColumnBlock, grads);
  } else {
    apply_score_mod(hooks.aux_reader(), scores, step.block * kColumnBlock);
  }
  hooks.mask.apply(scores, step.block * kColumnBlock, is_full(), step.state);
  scores.for_each([&](float& x, int group, int half, int odd) {
    const QueryTerms terms = terms_at(half, fragment_column(group) + odd);
    x = weight_of(x, hooks.score_mod, terms);
    if constexpr (kHasGrads) {
      float& grad = grads.at(group, half, odd);
      grad = weighted(grad, x);
    }
    if (!keeps(group, half, odd)) x = 0;
  });
  if constexpr (kWanted == GradOf::kFinalScores) scores = taken;
}

// A tile's queries and output gradients, or its keys and values.
class GradientRows {
 public:
  JAX_GQA_INLINE GradientRows(GradientShared& shared, const Work& work, const Lines& for_scores,
                              const Lines& for_weights)
      : work_(work),
        for_scores_(shared.for_scores, for_scores, work.first_row, work.wave_row),
        for_weights_(shared.for_weights, for_weights, work.first_row, work.wave_row) {}

  JAX_GQA_INLINE void start_loading() {
    for_scores_.start_loading();
    for_weights_.start_loading();
  }

  // Both products, and then differentiate_scores with terms_at(square, half, column).
  template <GradOf kWanted, class TermsAt>
  JAX_GQA_INLINE void differentiate(const Stage& stage, Step step, TermsAt terms_at,
                                    Scores (&weights)[kSquares], Scores (&grads)[kSquares]) const {
    constexpr bool kHasGrads = kWanted != GradOf::kNothing;
    multiply_over_channels(weights, for_scores_, stage.for_scores);
    if constexpr (kHasGrads) multiply_over_channels(grads, for_weights_, stage.for_weights);
    JAX_GQA_UNROLL
    for (int square = 0; square < kSquares; ++square) {
      const int first_row = work_.wave_row + 16 * square;
      differentiate_scores<kWanted>(
          work_.hooks(step.member, square), step, [&] { return work_.blocks.is_full(step.block); },
          [&](int group, int half, int odd) {
            return stage.kept.keeps(first_row, group, half, odd);
          },
          [&](int half, int column) { return terms_at(square, half, column); }, weights[square],
          grads[square]);
    }
  }

 private:
  const Work& work_;
  RowOperand<kHeadDim> for_scores_;
  RowOperand<kValueDim> for_weights_;
};

}  // namespace jax_gqa::portable
