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

// Of a wave's 16 rows, short of dropout's rescale. To spare registers it holds only kGradKeys
// keys'.
class WeightGrads {
 public:
  JAX_GQA_INLINE WeightGrads(const QueriesAndGrads& rows, int square, const Keys& keys,
                             const KeptBits& kept)
      : rows_(rows), keys_(keys), kept_(kept), square_(square) {}

  // Calls visit(grad, group, half, odd) on each of this lane's elements.
  template <class Visit>
  JAX_GQA_INLINE void for_each(Visit visit) {
    JAX_GQA_UNROLL
    for (int first = 0; first < kKeyTile; first += kGradKeys) {
      multiply(first);
      visit_part(first, visit);
    }
  }

  // The same once more. It starts with the part that it still holds.
  template <class Visit>
  JAX_GQA_INLINE void for_each_again(Visit visit) {
    constexpr int kLast = (kKeyTile - 1) / kGradKeys * kGradKeys;
    JAX_GQA_UNROLL
    for (int first = kLast; first >= 0; first -= kGradKeys) {
      if (first != kLast) multiply(first);
      visit_part(first, visit);
    }
  }

 private:
  JAX_GQA_INLINE void multiply(int first) {
    part_.clear();
    JAX_GQA_UNROLL
    for (int slice = 0; slice < kValueDim / 16; ++slice) {
      const Square rows = rows_.output_grads.left(square_, slice);
      JAX_GQA_UNROLL
      for (int i = 0; i < kGradKeys / 16; ++i) {
        if (first + 16 * i >= kKeyTile) continue;
        add_product(&part_.at(2 * i, 0, 0), rows, keys_.values.right(first / 16 + i, slice));
      }
    }
  }

  template <class Visit>
  JAX_GQA_INLINE void visit_part(int first, Visit visit) {
    part_.for_each([&](float grad, int group, int half, int odd) {
      group += first / 8;
      if (group >= kKeyTile / 8) return;
      visit(kept_.keeps(16 * square_, group, half, odd) ? grad : 0, group, half, odd);
    });
  }

  const QueriesAndGrads& rows_;
  const Keys& keys_;
  const KeptBits& kept_;
  const int square_;
  Fragment<kGradKeys> part_;
};

}  // namespace jax_gqa::short_keys
