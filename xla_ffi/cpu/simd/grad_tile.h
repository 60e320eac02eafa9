// A tile's weights and its scores' gradient, recomputed from the forward pass's statistics.
// With weights P and dropout multipliers M:  dS = P (M dO V^T - delta).
#pragma once

#include "tile.h"

namespace jax_gqa::cpu {
namespace {

template <class Real>
class GradTile {
 public:
  GradTile(const AttentionInputs& call, const Strided& output_grad_array)
      : tile(call),
        output_grad(call.shape.value_dim),
        score_grads(kKeyBlock, kQueryBlock),
        call_(call),
        output_grad_array_(output_grad_array) {}

  // `delta_of(query)` is asked only about queries that see a key, and may use `output_grad.rows`.
  template <class DeltaOf>
  void start(const QueryBlock& block, DeltaOf delta_of) {
    tile.start(block);
    output_grad.read_rows(call_.type, output_grad_array_, block);
    for (int query = 0; query < whole_vectors<Real>(block.queries.size()); ++query) {
      if (sees_keys<Real>(call_, block, query)) {
        row_max_[query] = block.statistics<Real>(call_.row_max)[query];
        log_sum_[query] = block.statistics<Real>(call_.log_sum)[query];
        delta_[query] = delta_of(query);
      } else {
        // All weights become 0, and nothing that they multiply may be NaN.
        row_max_[query] = kInfinity<Real>;
        log_sum_[query] = delta_[query] = 0;
        clear(tile.query.rows, {query, query + 1});
        clear(output_grad.rows, {query, query + 1});
      }
    }
    tile.query.fill_columns(block);
    output_grad.fill_columns(block);
  }

  // Leaves P M in `tile.scores` and dS in `score_grads`.
  void move_to(const QueryBlock& block, Range keys) {
    tile.move_to(block, keys);
    multiply(score_grads, as_is(tile.value), output_grad.columns,
             {keys.size(), block.queries.size(), call_.shape.value_dim});
    for (int query = 0; query < block.queries.size(); query += kLanes<Real>) {
      pull_back_softmax(keys.size(), query);
    }
  }

  Tile<Real> tile;
  QuerySide<Real> output_grad;
  Matrix<Real> score_grads;  // [keys, queries]

 private:
  // Scores become P M, and dO V^T becomes dS, for the vector of queries that starts at `query`.
  void pull_back_softmax(int keys, int query) {
    const Vector<Real> row_max = load(row_max_ + query), log_sum = load(log_sum_ + query);
    const Vector<Real> delta = load(delta_ + query);
    const Vector<Real> rescale = broadcast(Real(call_.dropout.rescale));
    const bool has_dropout = tile.dropout.active();
    for (int key = 0; key < keys; ++key) {
      Real* score = tile.scores[key] + query;
      Real* grad = score_grads[key] + query;
      const Vector<Real> weight = exponential<Real>((load(score) - row_max) - log_sum);
      const Vector<Real> kept = has_dropout ? tile.dropout.apply(rescale, key, query) : rescale;
      store(score, weight * kept);
      store(grad, weight * (load(grad) * kept - delta));
    }
  }

  const AttentionInputs& call_;
  const Strided& output_grad_array_;
  Real row_max_[kQueryBlock];
  Real log_sum_[kQueryBlock];
  Real delta_[kQueryBlock];
};

}  // namespace
}  // namespace jax_gqa::cpu
