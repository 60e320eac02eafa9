// The buffers of a KV cache, and the call that appends to one, checked and parsed.
// jax_gqa/_cache/ is the other side of this contract.
//
//   key_cache, value_cache    [B, K, C, D], or with `page_table` a pool [K, pages, page size, D].
//                             With `layer`, an axis of L follows K. Always row-major. Of the
//                             tokens' type, float8_e4m3fn or int8. A latent cache has only keys.
//                             B may be several axes, as under vmap.
//   key_scales, value_scales  Optional for an 8-bit cache: float32, its shape less the last axis.
//   layer                     int32 of any shape. The first entry counts.
//   page_table                int32 [..., B, W]. The first [B, W] counts.
//   circular                  An optional bool attribute, for a cache with no page_table.
//
// `layer`, `page_table` and the reader's `token_starts` may be repeated along leading axes, so that
// XLA can shard a call over them.
#pragma once

#include <vector>

#include "call_frame.h"
#include "kernels/cache/append.h"

namespace jax_gqa {

struct CacheBuffers {
  ffi::DataType type;
  bool latent;  // then the values' fields repeat the keys'
  Strided key, value;
  Strided key_scales, value_scales;  // with one channel; null if there are none
  CacheIndex index;
  int keys;  // that a reader can name
  int head_dim, value_dim;
};

// `type` is that of the tokens.
CacheBuffers parse_cache(const CallFrame& frame, ffi::DataType type, i64 batch, int kv_heads);

// An optional int32 operand that is not empty.
const int* parse_repeated_table(const CallFrame& frame, const char* name);

// The memory of the result `new_cache_lengths`, which is aliased to the operand `lengths`.
int* parse_new_lengths(const CallFrame& frame, const CacheIndex& index, i64 batch,
                       std::vector<Copy>& copies);

// The call `cache_append`. All its buffers are row-major.
//
// Operands: the cache's, `lengths` int32 [B] or [B, L], and
//   key, value, query  [B, T, K, D], [B, T, K, Dv] and [B, T, N, D]. A latent cache takes no value.
//                      The query is needed only with `cos` or `query_factors`, or with no key.
//   packed             [B, T, N + 2K, D], in place of all three. With neither it nor a key, the
//                      step is read-only: it has no `new_` results and no `page_owners`.
// and optionally
//   new_lengths        int32 [B]
//   token_starts       int32 [B + 1], in its place. Tokens and positions then lead with [1, T].
//   allowed            bool [B]
//   positions, window  int32 [B, T] and [2]. The bool attribute `causal` defaults to true.
//   cos, sin           [rows, pairs] of any float type, with the bool attribute `interleaved`. The
//                      int32 attribute `rotary_start` is 0, the default, or D - 2 * pairs.
//   key_factors, value_factors, query_factors
//                      float32 [K, D], [K, Dv] and [K, D], for an 8-bit cache with no scales.
//
// Results: `new_cache_lengths`, and `new_` and the name of each of the cache's arrays, each aliased
// to its operand; int32 `bounds` [B, K, 4] and `query_offset` [B, K]; and with `cos` or
// `query_factors`, `rotated_query`.
//
// For a pool on a GPU there is either one more result, the workspace `page_owners` int32 [pages],
// or one less, `new_cache_lengths`. The call `attention_decode` then takes `lengths` and gives
// that.
struct AppendCall {
  ffi::DataType type, table_type, cache_type;
  Append append;
  std::vector<Copy> copies;
};

// These functions throw std::invalid_argument when the buffers disagree.
AppendCall parse_append(const CallFrame& frame, bool advances_lengths = true);

// On the CPU, the call that reads a cache may also have a `new_` result for each of the cache's
// arrays, aliased to its operand and unchanged. They make the next append wait.
std::vector<Copy> parse_unchanged_cache(const CallFrame& frame);

}  // namespace jax_gqa
