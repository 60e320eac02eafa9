// The forward pass: each query block runs an online softmax over the key blocks that it sees.
#pragma once

#include "tile.h"

namespace jax_gqa::cpu {
namespace {

// One thread's share.
template <class Real>
class Forward {
 public:
  explicit Forward(const AttentionCall& call)
      : call_(call), tile_(call), output_(call.shape.value_dim) {}

  void run(const QueryBlock& block) {
    const int value_dim = call_.shape.value_dim;
    tile_.start(block);
    tile_.query.fill_columns(block);
    clear(output_.columns, {0, value_dim});
    std::fill_n(row_max_, kQueryBlock, -kInfinity<Real>);
    std::fill_n(row_sum_, kQueryBlock, Real(0));

    const Range key_blocks = block.key_blocks();
    for (int key_block = key_blocks.begin; key_block < key_blocks.end; ++key_block) {
      const Range keys = block.keys_in(key_block);
      if (tile_.visibility.hides_all(keys)) continue;
      tile_.move_to(block, keys);
      for (int query = 0; query < block.queries.size(); query += kLanes<Real>) {
        scores_to_weights(keys.size(), query);
      }
      multiply(output_.columns, transposed(tile_.value), tile_.scores,
               {value_dim, block.queries.size(), keys.size()}, carried_);
    }

    if (call_.sinks) add_sink(block);
    write_statistics(block);
    normalise(block);
    output_.write_columns(call_, call_.output, block);
  }

 private:
  // One step of the online softmax, for the vector of queries that starts at `query`.
  void scores_to_weights(int keys, int query) {
    Matrix<Real>& scores = tile_.scores;
    const Vector<Real> old_max = load(row_max_ + query);
    Vector<Real> new_max = old_max;
    for (int key = 0; key < keys; ++key) {
      const Vector<Real> score = load(scores[key] + query);
      new_max = score > new_max ? score : new_max;
    }
    // Until a query has seen a key its maximum is -inf, and -inf - -inf would be NaN.
    const Vector<Real> reference = new_max == -kInfinity<Real> ? Vector<Real>{} : new_max;

    const bool has_dropout = tile_.dropout.active();
    Vector<Real> sum{};
    for (int key = 0; key < keys; ++key) {
      const Vector<Real> weight = exponential<Real>(load(scores[key] + query) - reference);
      sum += weight;
      store(scores[key] + query, has_dropout ? tile_.dropout.apply(weight, key, query) : weight);
    }

    const Vector<Real> carried = exponential<Real>(old_max - reference);
    store(carried_ + query, carried);
    store(row_sum_ + query, load(row_sum_ + query) * carried + sum);
    store(row_max_ + query, new_max);
  }

  // A last step of the online softmax, for a key whose value is 0. Rows that saw no key skip it.
  void add_sink(const QueryBlock& block) {
    const Vector<Real> sink = broadcast(static_cast<const Real*>(call_.sinks)[block.head_index]);
    for (int query = 0; query < block.queries.size(); query += kLanes<Real>) {
      const Vector<Real> old_max = load(row_max_ + query), old_sum = load(row_sum_ + query);
      const Vector<Real> new_max = sink > old_max ? sink : old_max;
      const Vector<Real> carried = exponential<Real>(old_max - new_max);
      const Vector<Real> new_sum = old_sum * carried + exponential<Real>(sink - new_max);
      store(row_max_ + query, new_max);
      store(row_sum_ + query, old_sum == 0 ? old_sum : new_sum);
      output_.multiply_queries(query, carried);
    }
  }

  void write_statistics(const QueryBlock& block) const {
    Real* row_max = block.statistics<Real>(call_.row_max);
    Real* log_sum = block.statistics<Real>(call_.log_sum);
    for (int query = 0; query < block.rows.size(); ++query) {
      const Real sum = query < block.queries.size() ? row_sum_[query] : 0;
      // The maximum passes over NaN, and a row of NaN must not look like one that saw no key.
      row_max[query] = sum == 0 ? -kInfinity<Real> : std::isnan(sum) ? sum : row_max_[query];
      log_sum[query] = sum == 0 ? 0 : std::log(sum);
    }
  }

  void normalise(const QueryBlock& block) {
    for (int query = 0; query < block.queries.size(); query += kLanes<Real>) {
      output_.multiply_queries(query, Real(call_.dropout.rescale) / load(row_sum_ + query));
    }
  }

  const AttentionCall& call_;
  Tile<Real> tile_;
  QuerySide<Real> output_;
  Real row_max_[kQueryBlock];
  Real row_sum_[kQueryBlock];
  Real carried_[kQueryBlock];  // what the sums so far shrink by under the new maximum
};

template <class Real>
void run_forward(const AttentionCall& call, const Workers& workers) {
  const i64 blocks = query_blocks_per_kv_head(call.shape);
  const i64 tasks = call.shape.batch * call.shape.kv_heads * blocks;
  TaskCounter counter;
  workers.run(workers.useful_threads(tasks, multiplications(call.shape)), [&] {
    Forward<Real> pass(call);
    while (const auto task = counter.take(tasks)) {
      pass.run(QueryBlock(call, *task / blocks, *task % blocks));
    }
  });
}

}  // namespace
}  // namespace jax_gqa::cpu
