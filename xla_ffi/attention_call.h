// An attention call, checked and parsed for the CPU and GPU handlers.
// jax_gqa/_attention/spec.py is the other side of this contract.
#pragma once

#include <vector>

#include "buffer_checks.h"
#include "kernels/attention/common/aux_arrays.h"
#include "kernels/attention/common/bounds.h"
#include "kernels/attention/common/philox.h"
#include "kernels/attention/common/score_mod.h"
#include "kernels/attention/common/tiles.h"
#include "kernels/cache/kv_layout.h"

namespace jax_gqa {

// The sizes on this device. All leading axes are flattened into `batch`.
struct AttentionShape {
  i64 batch;
  int kv_heads;
  int group;    // query heads for each KV head; query head n reads KV head n / group
  int queries;  // of packed tokens, those of the whole batch
  int keys;     // of a cache, its capacity; of a circular one, twice that
  int head_dim;
  int value_dim;

  i64 heads() const { return i64(kv_heads) * group; }
};

struct Aux : AuxArrays {
  AuxKind kinds[kMostAux];
};

// "Wide" arrays are float64 for float64 inputs, else float32. Optional arrays are null when absent.
//
// With p = i + query_offset, the score of query i and key j is
//   cap(scale * q.k) + bias - slope * |p - j|,   cap(x) = softcap * tanh(x / softcap).
// A score_mod follows. The score is hidden unless the bounds, the mask, the segments and a mask_mod
// all allow it.
//
// A row's log-sum-exp is row_max + log_sum, sink included. They are kept apart because the sum
// loses log_sum when scores are huge. row_max may lag the true maximum by a few units. A row that
// sees no key has row_max = -inf and log_sum = 0, sink or not. In ring attention, the output and
// statistics that the backward pass gets cover more keys than the call has, so a finite row_max
// does not mean that the row sees one of them.
//
// The forward pass may take the buffers of a cache (cache_call.h) for key and value. Then:
// - Key j is row cache.row(batch, j). A key that no query sees may be on a page that is gone.
// - A sequence whose bounds have kRefused queries gets NaN output, and any statistics.
// - `packed` [B, T, N + 2K, D] may stand for the query.
// - With a page table, the other buffers lead with [K, B], because a pool can be sharded over heads
//   only. Their layouts must keep the batch axis major in memory.
// - With `token_starts`, the query, the output and the statistics have a batch axis of 1, and a
//   batch stride of 0. Query i of sequence b is their row token_starts[b] + i, and row i of its aux
//   arrays and tiles. Only the rows of real queries are written, so none of a refused sequence.
// - With per-token scales, q.k is multiplied by the key's before all else, and a weight by its
//   value's after the row's sum is taken. Those of keys that are not read may be NaN.
struct AttentionInputs {
  ffi::DataType type;
  AttentionShape shape;
  Strided query, key, value;
  CacheIndex cache;          // all zeros for plain arrays
  ffi::DataType cache_type;  // of key and value: `type`, or in a cache also F8E4M3FN or S8
  // Optional, for an 8-bit cache. A row's entry is its offset in the cache over its `row_stride`.
  const float* key_scales;
  const float* value_scales;
  bool latent;              // `value` is `key`, of which it has the first value_dim channels
  const int* token_starts;  // optional [batch + 1]; may hold anything
  bool batch_invariant;     // a row's bits may depend only on its query and the keys that it sees
  const Bounds* bounds;     // [batch, kv_heads], alike for all heads of a sequence
  const DropoutStream* stream;  // optional [batch, heads]
  DropoutRule dropout;
  const DropoutRule* dropout_rules;  // optional [batch, kv_heads]; replaces `dropout`

  double scale;
  const void* scales;  // optional wide [batch, kv_heads]; replaces `scale`
  double softcap;      // 0 for none
  Broadcast bias;      // optional
  ffi::DataType bias_type;
  const void* slopes;        // optional wide [batch, heads]
  const int* query_offsets;  // [batch, kv_heads], with slopes; within 2^30 of 0

  Broadcast mask;  // optional; a byte for each score, 0 to hide it
  // Optional [batch, kv_heads, queries] and [batch, kv_heads, keys]. Equal ids see each other.
  // Padding, whose rows may hold NaN, is -1 among queries and -2 among keys.
  const int* query_segments;
  const int* key_segments;

  // A call has a score_mod or a mask_mod if it has that one's kinds, even if they are empty.
  std::optional<Aux> score_aux, mask_aux;
  Broadcast tiles;  // optional; a state for each tile. Without it, every tile is an edge

  // Wide [batch, heads, queries]. Written by the forward pass, read by the others.
  void* row_max;
  void* log_sum;

  // For the CPU kernels.
  const DropoutRule& dropout_of(i64 kv_index) const {
    return dropout_rules ? dropout_rules[kv_index] : dropout;
  }

  // For the GPU kernels, whose wide type is float32.
  ScoreModArrays score_mod_arrays() const {
    return {static_cast<const float*>(scales), static_cast<const float*>(slopes), query_offsets,
            bias};
  }
};

struct AttentionCall : AttentionInputs {
  const void* sinks;  // optional wide [batch, heads]; only the forward pass needs them
  Strided output;     // written by the forward pass, read by the backward pass
  // The same, for 16-bit types; see low_bits.h. Optional in the forward pass.
  Strided low_bits;
  // Optional float32 [batch, heads, queries]: each row's largest visible score, exactly. The
  // kernels that decode or split keys have none.
  float* max_logit;
  // The operands `given_output`, `given_row_max` and `given_log_sum` are optional, and hold what
  // the rows that are not written keep.
  std::vector<Copy> copies;
};

struct AttentionGradCall : AttentionCall {
  Strided output_grad;
  const void* lse_grad;  // optional, like the statistics
  Strided query_grad, key_grad, value_grad;
  void* scale_grad;  // with `scales`: each row's part of its gradient, like the statistics
  // Optional, like the statistics: sum(output_grad * output) - lse_grad, or 0 for a row that sees
  // no key. In a ring it may also be 0 for a row that sees none of this call's.
  void* delta;
};

// Forward mode. With weights P, dropout multipliers M and the scores' tangent S':
//   lse' = sum(P S'), sink included        O' = (M P S') V + (M P) V' - lse' O
struct TangentCall : AttentionCall {
  // The same call with each array's tangent in its place, and the log-sum-exp's in that of log_sum.
  // Only the bias's may be absent. Aux arrays have none.
  AttentionCall tangents;
};

// Sums the scores' gradient, weight * (the weight's gradient - delta), over the heads that share a
// slice of `sums`, and over the queries if it has one row. It always has a column for each key.
struct ScoreGradCall : AttentionInputs {
  Strided output_grad;
  const void* delta;  // like the statistics
  bool of_slopes;     // multiply each term by -|p - j|
  Broadcast sums;
  ffi::DataType sums_type;

  ScoreModGrad wanted() const { return {of_slopes}; }
};

// Sums the gradient of score_mod's result, times its derivatives, into each head's own arrays.
struct AuxGradCall : AttentionInputs {
  Strided output_grad;
  const void* delta;       // like the statistics
  float* grads[kMostAux];  // [batch, heads, L], or null for an array that has no gradient
};

// All throw std::invalid_argument when the buffers disagree. Without `has_bounds`, the call's
// `bounds` is null; see gpu/launch/portable.cc.
AttentionCall parse_forward(const CallFrame& frame, bool has_bounds = true);
AttentionGradCall parse_backward(const CallFrame& frame, bool has_output = true);
TangentCall parse_tangent(const CallFrame& frame);
ScoreGradCall parse_score_grad(const CallFrame& frame);
AuxGradCall parse_aux_grad(const CallFrame& frame);

// A buffer [*heads, rows, columns] in which any axis of `heads`, [..., K, G], may have size 1.
// Unless it `has_rows`, it is [*heads, columns].
Broadcast parse_broadcast(const CallFrame& frame, const Shape& heads, const ffi::AnyBuffer& buffer,
                          const char* name, bool has_rows = true);
// The same, for the heads of the call's query.
Broadcast parse_broadcast(const CallFrame& frame, const ffi::AnyBuffer& buffer, const char* name,
                          bool has_rows = true);

// `field` is score_aux or mask_aux. Its attribute has a letter for the kind of each array.
std::optional<Aux> parse_aux(const CallFrame& frame, const Shape& heads, int queries, int keys,
                             const std::string& field);

}  // namespace jax_gqa
