// One step of both gradient kernels.
#pragma once

#include "../portable/gradients.cuh"
#include "mainloop.cuh"

namespace jax_gqa::tf32 {

// Turns the products into weights and the scores' gradient. terms_at(half, column) gives a
// QueryTerms.
template <class TermsAt>
JAX_GQA_INLINE void differentiate(const Work& work, const Block& block, TermsAt terms_at,
                                  Scores (&products)[2]) {
  differentiate_scores<GradOf::kScaledProducts>(
      work.hooks(block.member, 0), block, [&] { return block.is_full; },
      [&](int group, int half, int odd) { return block.keeps(group, half, odd); }, terms_at,
      products[kForScores], products[kForWeights]);
}

}  // namespace jax_gqa::tf32
