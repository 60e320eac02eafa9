// The weights' gradient dP = dO V^T, for the backward and score_grad kernels.
#pragma once

#include "step.cuh"

namespace jax_gqa::short_keys {

struct QueriesAndGrads : Queries {
  Tile<kQueryTile, kValueDim> output_grads;

  template <class Params>
  JAX_GQA_INLINE void start_copies(const Params& params, const Step& step) {
    Queries::start_copies(params, step);
    step.start_rows(output_grads, params.output_grad, params.problem.value_dim);
  }
};

// Of a wave's 16 rows and kKeys keys from `first` on, short of dropout's rescale.
template <int kKeys>
JAX_GQA_INLINE Fragment<kKeys> weight_grads(const QueriesAndGrads& rows, int square,
                                            const Keys& keys, const KeptBits& kept, int first = 0) {
  Fragment<kKeys> grads = {};
  add_products<kValueDim / 16>(
      grads, [&](int slice) { return rows.output_grads.left(square, slice); },
      [&](int slice, int across) { return keys.values.right(first / 16 + across, slice); });
  grads.for_each([&](float& grad, int group, int half, int odd) {
    if (!kept.keeps(16 * square, first / 8 + group, half, odd)) grad = 0;
  });
  return grads;
}

}  // namespace jax_gqa::short_keys
