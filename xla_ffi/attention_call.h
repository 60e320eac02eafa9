// An attention call, checked and decoded for the CPU and GPU handlers.
// jax_gqa/_attention/buffers.py is the other side of this contract.
#pragma once

#include "call_frame.h"
#include "kernels/common/philox.h"
#include "kernels/common/visibility.h"

namespace jax_gqa {

// The sizes on this device. All leading axes are flattened into `batch`.
struct AttentionShape {
  i64 batch;
  int kv_heads;
  int group;  // query heads for each KV head; query head n reads KV head n / group
  int queries;
  int keys;
  int head_dim;
  int value_dim;

  i64 heads() const { return i64(kv_heads) * group; }
};

// Statistics are float64 for float64 inputs, else float32, laid out [batch, heads, queries].
// A row's log-sum-exp is row_max + log_sum. They are kept apart because the sum loses log_sum
// when scores are huge. row_max may lag the true maximum by a few units. A row that sees no key
// has row_max = -inf and log_sum = 0.
struct AttentionCall {
  ffi::DataType type;
  AttentionShape shape;
  Strided query, key, value;
  const Bounds* bounds;         // [batch, kv_heads]
  const DropoutStream* stream;  // [batch, heads], or null without dropout
  DropoutRule dropout;
  double scale;

  // Written by the forward pass, read by the backward pass.
  Strided output;
  void* row_max;
  void* log_sum;
};

struct AttentionGradCall : AttentionCall {
  Strided output_grad;
  const void* lse_grad;  // like the statistics, or null
  Strided query_grad, key_grad, value_grad;
};

// Both throw std::invalid_argument when the buffers disagree.
AttentionCall decode_forward(const CallFrame& frame);
AttentionGradCall decode_backward(const CallFrame& frame);

}  // namespace jax_gqa
