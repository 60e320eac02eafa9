// Turns this device's buffers into what the arguments of all GPU attention kernels have in common.
#pragma once

#include <string>

#include "attention_call.h"
#include "buffer_checks.h"
#include "kernels/attention/common/mod_arrays.h"
#include "kernels/attention/common/problem.h"

namespace jax_gqa {

// heads * tiles, which kernels count in 32 bits.
u32 tile_count(i64 heads, i64 tiles);

// Kernels move 16 bytes at a time.
void require_whole_vectors(int head_dim, int value_dim);

// Refuses a binary that was compiled for elements of another size.
void require_element_size(const CallFrame& frame, ffi::DataType type);

// These copy a pass's own arrays, which have the same names in every family's arguments.
template <class Params>
void fill_forward(Params& params, const AttentionCall& call) {
  params.output = call.output;
  params.low_bits = call.low_bits;
  params.sinks = static_cast<const float*>(call.sinks);
}

template <class Params>
void fill_backward(Params& params, const AttentionGradCall& call) {
  params.output = call.output;
  params.low_bits = call.low_bits;
  params.output_grad = call.output_grad;
  params.query_grad = call.query_grad;
  params.key_grad = call.key_grad;
  params.value_grad = call.value_grad;
  params.lse_grad = static_cast<const float*>(call.lse_grad);
  params.scale_grad = static_cast<float*>(call.scale_grad);
  params.delta = static_cast<float*>(call.delta);
}

template <class Params>
void fill_tangent(Params& params, const TangentCall& call) {
  fill_forward(params, call);
  params.output_tangent = call.tangents.output;
  params.sink_tangents = static_cast<const float*>(call.tangents.sinks);
  params.score_mod_tangents = call.tangents.score_mod_arrays();
  params.lse_tangent = static_cast<float*>(call.tangents.log_sum);
}

template <class Params>
void fill_score_grad(Params& params, const ScoreGradCall& call) {
  params.delta = static_cast<const float*>(call.delta);
  params.sums = call.sums;
  params.wanted = call.wanted();
}

void require_sums_type(const ScoreGradCall& call);

class ProblemBuilder {
 public:
  // The kernel's traits are the attributes whose names start with `prefix`.
  ProblemBuilder(const CallFrame& frame, const AttentionInputs& call, bool keys_are_rows,
                 const std::string& prefix = "");

  int trait(const char* name) const { return frame_.attribute<int32_t>(prefix_ + name); }

  i64 query_tiles() const { return divide_up(shape_.queries, query_tile); }
  i64 key_tiles() const { return divide_up(shape_.keys, key_tile); }
  u32 tiles_of(const Broadcast& sums, int query_blocks = 1) const;

  // All but the mask and the segments, which each family of kernels takes in its own form.
  Problem problem() const;

  ModArrays mod_arrays() const;

  // The operands `side`_ids and `side`_summaries, if there are segments.
  SegmentTable segment_table(const std::string& side, int tokens, int tile) const;

  // An item takes one tile of `members` of a group's heads.
  Schedule schedule(int members, int resident_blocks) const {
    return schedule(members, resident_blocks, shape_.batch,
                    keys_are_rows_ ? key_tiles() : query_tiles());
  }
  // The same as if there were `batch` sequences of `tiles` each.
  Schedule schedule(int members, int resident_blocks, i64 batch, i64 tiles) const;

  template <class Word>
  Word* workspace(const char* name, i64 words) const {
    return static_cast<Word*>(checked_words(frame_.result(name), name, words));
  }

 protected:
  const CallFrame& frame_;
  const AttentionInputs& call_;
  const AttentionShape& shape_;
  const bool keys_are_rows_;
  const std::string prefix_;

 public:
  const int threads, query_tile, key_tile;

 private:
  static void* checked_words(const ffi::AnyBuffer& buffer, const std::string& name, i64 words);
};

}  // namespace jax_gqa
