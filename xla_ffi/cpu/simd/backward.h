// The backward pass. With weights P, dropout multipliers M and delta = sum(dO O) - d lse per query:
//
//   dV = (P M)^T dO        dS = P (M dO V^T - delta)        dQ = dS K        dK = dS^T Q
//
// Each query block recomputes P and M for the key blocks that it sees. It owns its dQ, and adds its
// terms of dK and dV when its turn comes.
#pragma once

#include "key_sums.h"
#include "tile.h"

namespace jax_gqa::cpu {
namespace {

// One thread's share.
template <class Real>
class Backward {
 public:
  Backward(const AttentionGradCall& call, const KeySums<Real>& key_grad,
           const KeySums<Real>& value_grad)
      : call_(call),
        key_grad_(key_grad),
        value_grad_(value_grad),
        tile_(call),
        output_grad_(call.shape.value_dim),
        query_grad_(call.shape.head_dim),
        output_(kQueryBlock, call.shape.value_dim),
        score_grads_(kKeyBlock, kQueryBlock),
        key_terms_(kKeyBlock, call.shape.head_dim),
        value_terms_(kKeyBlock, call.shape.value_dim) {
    std::fill_n(ones_, kQueryBlock, Real(1));
  }

  void run(i64 kv_index, const QueryBlock& block, RelayStep& relay) {
    const int head_dim = call_.shape.head_dim, value_dim = call_.shape.value_dim;
    const int queries = block.queries.size();
    read_queries(block);
    clear(query_grad_.columns, {0, head_dim});

    const Range key_blocks = block.key_blocks();
    for (int key_block = key_blocks.begin; key_block < key_blocks.end; ++key_block) {
      const Range keys = block.keys_in(key_block);
      tile_.move_to(block, keys);
      multiply(score_grads_, as_is(tile_.value), output_grad_.columns,
               {keys.size(), queries, value_dim});
      for (int query = 0; query < queries; query += kLanes<Real>) {
        pull_back_softmax(keys.size(), query);
      }
      tile_.transform.pull_back(block, keys, score_grads_);
      multiply(query_grad_.columns, transposed(tile_.key), score_grads_,
               {head_dim, queries, keys.size()}, ones_);
      multiply(key_terms_, as_is(score_grads_), tile_.query.rows, {keys.size(), head_dim, queries});
      multiply(value_terms_, as_is(tile_.scores), output_grad_.rows,
               {keys.size(), value_dim, queries});
      relay.in_turn(key_block, [&] {
        key_grad_.add(kv_index, keys, key_terms_);
        value_grad_.add(kv_index, keys, value_terms_);
      });
    }
    query_grad_.write_columns(call_, call_.query_grad, block);
  }

 private:
  void read_queries(const QueryBlock& block) {
    const int value_dim = call_.shape.value_dim;
    tile_.query.read_rows(call_.type, call_.query, block);
    output_grad_.read_rows(call_.type, call_.output_grad, block);
    HeadRows<Real>(call_.type, call_.output, block.batch, block.head, value_dim)
        .read(block.queries, output_);

    for (int query = 0; query < whole_vectors<Real>(block.queries.size()); ++query) {
      const auto statistic = [&](const void* array) {
        return static_cast<const Real*>(array)[block.first_statistic + query];
      };
      if (query < block.queries.size() && statistic(call_.row_max) != -kInfinity<Real>) {
        row_max_[query] = statistic(call_.row_max);
        log_sum_[query] = statistic(call_.log_sum);
        delta_[query] = dot(output_grad_.rows[query], output_[query], value_dim);
        if (call_.lse_grad) delta_[query] -= statistic(call_.lse_grad);
      } else {
        // No key is seen: all weights become 0, and nothing that they multiply may be NaN.
        row_max_[query] = kInfinity<Real>;
        log_sum_[query] = delta_[query] = 0;
        clear(tile_.query.rows, {query, query + 1});
        clear(output_grad_.rows, {query, query + 1});
      }
    }
    tile_.query.fill_columns(block);
    output_grad_.fill_columns(block);
  }

  // Scores become P M, and dO V^T becomes dS, for the vector of queries that starts at `query`.
  void pull_back_softmax(int keys, int query) {
    const Vector<Real> row_max = load(row_max_ + query), log_sum = load(log_sum_ + query);
    const Vector<Real> delta = load(delta_ + query);
    const Vector<Real> rescale = broadcast(Real(call_.dropout.rescale));
    const bool has_dropout = tile_.dropout.active();
    for (int key = 0; key < keys; ++key) {
      Real* score = tile_.scores[key] + query;
      Real* grad = score_grads_[key] + query;
      const Vector<Real> weight = exponential<Real>((load(score) - row_max) - log_sum);
      const Vector<Real> kept = has_dropout ? tile_.dropout.apply(rescale, key, query) : rescale;
      store(score, weight * kept);
      store(grad, weight * (load(grad) * kept - delta));
    }
  }

  // Of two matrix rows, whose padding is zero.
  static Real dot(const Real* left, const Real* right, int count) {
    Vector<Real> sums{};
    for (int i = 0; i < count; i += kLanes<Real>) sums += load(left + i) * load(right + i);
    Real total = 0;
    for (int lane = 0; lane < kLanes<Real>; ++lane) total += sums[lane];
    return total;
  }

  const AttentionGradCall& call_;
  const KeySums<Real>& key_grad_;
  const KeySums<Real>& value_grad_;
  Tile<Real> tile_;
  QuerySide<Real> output_grad_;
  QuerySide<Real> query_grad_;
  Matrix<Real> output_;       // [queries, Dv]
  Matrix<Real> score_grads_;  // [keys, queries]
  Matrix<Real> key_terms_;    // [keys, D]
  Matrix<Real> value_terms_;  // [keys, Dv]
  Real row_max_[kQueryBlock];
  Real log_sum_[kQueryBlock];
  Real delta_[kQueryBlock];
  Real ones_[kQueryBlock];
};

// Each KV head is a relay: clear the sums, one step for each query block, write the results.
// A thread keeps to one KV head while any is untouched, and then joins those that are unfinished.
template <class Real>
void run_backward(const AttentionGradCall& call, const Workers& workers) {
  const AttentionShape& shape = call.shape;
  const KeySums<Real> key_grad(call, call.key_grad, shape.head_dim);
  const KeySums<Real> value_grad(call, call.value_grad, shape.value_dim);
  const i64 relays = shape.batch * shape.kv_heads;
  const i64 blocks = query_blocks_per_kv_head(shape), steps = blocks + 2;
  std::vector<RelayStep::Progress> progress(relays * steps);
  std::vector<TaskCounter> step_counters(relays);

  const int threads = workers.useful_threads(relays * blocks, 2.5 * multiplications(shape));
  const i64 visits = relays * std::clamp<i64>(blocks, 1, threads);
  TaskCounter visit_counter;
  workers.run(threads, [&] {
    Backward<Real> pass(call, key_grad, value_grad);  // may throw, so before a step is taken
    while (const auto visit = visit_counter.take(visits)) {
      const i64 kv_index = *visit % relays;
      while (const auto step = step_counters[kv_index].take(steps)) {
        RelayStep relay(&progress[kv_index * steps], *step);
        const bool first = *step == 0, last = *step == steps - 1;
        if (!first && !last) pass.run(kv_index, QueryBlock(call, kv_index, *step - 1), relay);
        relay.finish([&] {
          for (const KeySums<Real>* sums : {&key_grad, &value_grad}) {
            if (first) sums->clear(kv_index);
            if (last) sums->write_result(kv_index);
          }
        });
      }
    }
  });
}

}  // namespace
}  // namespace jax_gqa::cpu
