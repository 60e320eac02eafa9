// The first hook: from q.k to the scores that the softmax sees, and back.
//
// A tile is [keys, queries]; entry [j][i] is key keys.begin + j and query block.queries.begin + i.
#pragma once

#include "broadcast_tile.h"
#include "transcendental.h"

namespace jax_gqa::cpu {
namespace {

// Each term is a pass of its own over a tile that is in the first-level cache, so a term that is
// off costs one branch for each tile.
template <class Real>
class ScoreTransform {
 public:
  explicit ScoreTransform(const AttentionInputs& call)
      : call_(call),
        softcap_(Real(call.softcap)),
        tanh_(softcap_ != 0 ? kKeyBlock : 0, kQueryBlock),
        bias_(call.bias, call.bias_type) {}

  void start(const QueryBlock& block) {
    constexpr int kFarthestOffset = 1 << 30;
    queries_ = block.queries.size();
    scale_ =
        call_.scales ? static_cast<const Real*>(call_.scales)[block.kv_index] : Real(call_.scale);
    bias_.start(block);
    if (call_.slopes) {
      slope_ = static_cast<const Real*>(call_.slopes)[block.head_index];
      const int offset = call_.query_offsets[block.kv_index];
      first_position_ = block.queries.begin + clamped(offset, -kFarthestOffset, kFarthestOffset);
    }
  }

  Real scale() const { return scale_; }

  // q.k -> scores
  void apply(Range keys, Matrix<Real>& tile) {
    rescale(keys, tile);
    if (softcap_ != 0) cap(keys, tile);
    if (bias_.present()) add_bias(keys, tile);
    if (call_.slopes) subtract_distances(keys, tile);
  }

  // The gradient of the scores last made by `apply` -> the gradient of scale * q.k. The scale is
  // left to the caller, who needs the sums without it for the scale's own gradient.
  void pull_back(Range keys, Matrix<Real>& tile) const {
    if (softcap_ == 0) return;
    for (int key = 0; key < keys.size(); ++key) {
      for (int query = 0; query < queries_; query += kLanes<Real>) {
        const Vector<Real> tanh = load(tanh_[key] + query);
        store(tile[key] + query, load(tile[key] + query) * ((1 - tanh) * (1 + tanh)));
      }
    }
  }

  // The gradient of the scores -> each score's term of the slope's gradient
  void pull_back_to_slope(Range keys, Matrix<Real>& tile) const {
    for (int key = 0; key < keys.size(); ++key) {
      for (int query = 0; query < queries_; query += kLanes<Real>) {
        store(tile[key] + query, -load(tile[key] + query) * distances(keys.begin + key, query));
      }
    }
  }

 private:
  void rescale(Range keys, Matrix<Real>& tile) const {
    const Vector<Real> scale = broadcast(scale_);
    for (int key = 0; key < keys.size(); ++key) {
      for (int query = 0; query < queries_; query += kLanes<Real>) {
        store(tile[key] + query, load(tile[key] + query) * scale);
      }
    }
  }

  void cap(Range keys, Matrix<Real>& tile) {
    const Real softcap = softcap_, inverse = 1 / softcap;
    for (int key = 0; key < keys.size(); ++key) {
      for (int query = 0; query < queries_; query += kLanes<Real>) {
        const Vector<Real> tanh = hyperbolic_tangent<Real>(load(tile[key] + query) * inverse);
        store(tanh_[key] + query, tanh);
        store(tile[key] + query, tanh * softcap);
      }
    }
  }

  void add_bias(Range keys, Matrix<Real>& tile) {
    const Matrix<Real>& bias = bias_.read(keys);
    for (int key = 0; key < keys.size(); ++key) {
      for (int query = 0; query < queries_; query += kLanes<Real>) {
        store(tile[key] + query, load(tile[key] + query) + load(bias[key] + query));
      }
    }
  }

  void subtract_distances(Range keys, Matrix<Real>& tile) const {
    const Vector<Real> slope = broadcast(slope_);
    for (int key = 0; key < keys.size(); ++key) {
      for (int query = 0; query < queries_; query += kLanes<Real>) {
        store(tile[key] + query,
              load(tile[key] + query) - slope * distances(keys.begin + key, query));
      }
    }
  }

  // |p - j| for the vector of queries that starts at `query`. Positions may be too large for a
  // float32 to hold, so they are subtracted as integers.
  JAX_GQA_INLINE Vector<Real> distances(int key, int query) const {
    const auto ahead = lane_numbers<int, kLanes<Real>>() + (first_position_ + query - key);
    return magnitude<Real>(__builtin_convertvector(ahead, Vector<Real>));
  }

  const AttentionInputs& call_;
  Real softcap_;
  Matrix<Real> tanh_;  // [keys, queries], kept for the derivative
  BroadcastTile<Real> bias_;
  int queries_ = 0;
  int first_position_ = 0;
  Real scale_ = 0;
  Real slope_ = 0;
};

}  // namespace
}  // namespace jax_gqa::cpu
