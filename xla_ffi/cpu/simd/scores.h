// From q.k to the scores that the softmax sees, and back. Both passes go through these hooks.
//
// A tile is [keys, queries]; entry [j][i] is key keys.begin + j and query block.queries.begin + i.
#pragma once

#include "product.h"

namespace jax_gqa::cpu {
namespace {

// The score transform and its derivative, in place.
template <class Real>
class ScoreTransform {
 public:
  explicit ScoreTransform(const AttentionCall& call) : scale_(Real(call.scale)) {}

  // q.k -> scores
  void apply(const QueryBlock& block, Range keys, Matrix<Real>& tile) const {
    rescale(block, keys, tile);
  }

  // The gradient of the scores last made by `apply` -> the gradient of q.k
  void pull_back(const QueryBlock& block, Range keys, Matrix<Real>& tile) const {
    rescale(block, keys, tile);
  }

 private:
  void rescale(const QueryBlock& block, Range keys, Matrix<Real>& tile) const {
    const Vector<Real> scale = broadcast(scale_);
    for (int key = 0; key < keys.size(); ++key) {
      for (int query = 0; query < block.queries.size(); query += kLanes<Real>) {
        store(tile[key] + query, load(tile[key] + query) * scale);
      }
    }
  }

  Real scale_;
};

// The visibility test: scores that their query may not see become -inf, whatever they were.
template <class Real>
void hide_invisible(const QueryBlock& block, Range keys, Matrix<Real>& tile) {
  const Range seen_by_all = block.bounds.keys_of_all(block.queries);
  if (seen_by_all.contains(keys.begin) && seen_by_all.contains(keys.end - 1)) return;
  const Bounds by_key = block.bounds.transposed();
  for (int key = 0; key < keys.size(); ++key) {
    const Range seeing = by_key.keys_of(keys.begin + key);
    const Real begin = Real(seeing.begin - block.queries.begin);
    const Real end = Real(seeing.end - block.queries.begin);
    for (int query = 0; query < block.queries.size(); query += kLanes<Real>) {
      const Vector<Real> index = lane_numbers<Real>() + Real(query);
      const Vector<Real> hidden = broadcast(-kInfinity<Real>);
      const Vector<Real> from_begin = index >= begin ? load(tile[key] + query) : hidden;
      store(tile[key] + query, index < end ? from_begin : hidden);
    }
  }
}

// The backward pass needs the forward pass's scores bit for bit: at 1e9, one rounding more or less
// is a factor of e^32. So there is one copy of this code, and it leaves the scores in memory.
template <class Real>
__attribute__((noinline)) void compute_scores(const QueryBlock& block, Range keys, int head_dim,
                                              const Matrix<Real>& key_rows,
                                              const Matrix<Real>& query_columns,
                                              const ScoreTransform<Real>& transform,
                                              Matrix<Real>& tile) {
  multiply(tile, as_is(key_rows), query_columns, {keys.size(), block.queries.size(), head_dim});
  transform.apply(block, keys, tile);
  hide_invisible(block, keys, tile);
}

}  // namespace
}  // namespace jax_gqa::cpu
