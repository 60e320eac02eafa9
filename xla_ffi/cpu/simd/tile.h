// What both passes hold of a query block and one of its key blocks.
#pragma once

#include "dropout.h"
#include "rows.h"
#include "scores.h"

namespace jax_gqa::cpu {
namespace {

// A block of queries' rows of one array, both ways round.
template <class Real>
struct QuerySide {
  explicit QuerySide(int channels)
      : channels(channels),
        rows(kQueryBlock, channels),
        columns(whole_vectors<Real>(channels), kQueryBlock) {}

  // Padding is not read. Zeros fill the last vector.
  void read_rows(ffi::DataType type, const Strided& array, const QueryBlock& block) {
    const int count = block.queries.size();
    HeadRows<Real>(type, array, block.batch, block.head, channels).read(block.queries, rows);
    clear(rows, {count, whole_vectors<Real>(count)});
  }

  void fill_columns(const QueryBlock& block) {
    transpose(rows, whole_vectors<Real>(block.queries.size()), channels, columns);
  }

  // Writes `columns` to the array, but zeros for padding and for queries that see no key.
  void write_columns(const AttentionCall& call, const Strided& array, const QueryBlock& block) {
    const HeadRows<Real> target(call.type, array, block.batch, block.head, channels);
    const Real* row_max = static_cast<const Real*>(call.row_max) + block.first_statistic;
    transpose(columns, channels, block.queries.size(), rows);
    for (int query = 0; query < block.rows.size(); ++query) {
      if (query >= block.queries.size() || row_max[query] == -kInfinity<Real>) {
        target.write_zeros(block.rows.begin + query);
      } else {
        target.write(block.rows.begin + query, rows[query]);
      }
    }
  }

  int channels;
  Matrix<Real> rows;     // [queries, channels]
  Matrix<Real> columns;  // [channels, queries]
};

template <class Real>
struct Tile {
  explicit Tile(const AttentionCall& call)
      : call(call),
        query(call.shape.head_dim),
        key(kKeyBlock, call.shape.head_dim),
        value(kKeyBlock, call.shape.value_dim),
        scores(kKeyBlock, kQueryBlock),
        transform(call),
        dropout(call) {}

  // Fills everything but `query`, which must hold `block`.
  void move_to(const QueryBlock& block, Range keys) {
    const AttentionShape& shape = call.shape;
    HeadRows<Real>(call.type, call.key, block.batch, block.kv_head, shape.head_dim).read(keys, key);
    compute_scores(block, keys, shape.head_dim, key, query.columns, transform, scores);
    if (dropout.active()) dropout.draw(block, keys);
    HeadRows<Real>(call.type, call.value, block.batch, block.kv_head, shape.value_dim)
        .read(keys, value);
  }

  const AttentionCall& call;
  QuerySide<Real> query;
  Matrix<Real> key;     // [keys, D]
  Matrix<Real> value;   // [keys, Dv]
  Matrix<Real> scores;  // [keys, queries]
  ScoreTransform<Real> transform;
  DropoutMask<Real> dropout;
};

}  // namespace
}  // namespace jax_gqa::cpu
