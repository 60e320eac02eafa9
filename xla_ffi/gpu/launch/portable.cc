// Fills in the arguments of the portable and decoding kernels, and launches them.
#include <algorithm>
#include <climits>
#include <string>
#include <utility>

#include "cache_call.h"
#include "kernels/attention/decode/params.h"
#include "passes.h"
#include "problem_builder.h"

namespace jax_gqa::portable {
namespace {

class ParamsBuilder : public ProblemBuilder {
 public:
  using ProblemBuilder::ProblemBuilder;

  template <class Params>
  void fill(Params& params) const {
    fill_inputs(params);
    params.mods = mod_arrays();
  }

  // Launches `blocks_per_item` blocks for each tile of `members` of a group's heads.
  template <class Params>
  void launch_tiles(const Program& program, Params& params, int members,
                    int blocks_per_item = 1) const {
    fill(params);
    const int resident = program.multiprocessors() * trait("resident_blocks");
    // Packed sequences are one line of tiles, of which each may leave its last partly empty.
    const i64 packed_tiles =
        shape_.queries / query_tile + std::min<i64>(shape_.batch, shape_.queries);
    params.schedule = call_.token_starts ? schedule(members, resident, 1, packed_tiles)
                                         : schedule(members, resident);
    const i64 items = params.schedule.all_parts * params.schedule.tiles;
    u32 blocks = tile_count(items, blocks_per_item);
    if (frame_.has_attribute("persistent") && blocks > u32(resident)) {
      blocks = resident;
      params.schedule.claimed = workspace<u32>("claimed", 1);
      program.zero_words(params.schedule.claimed, 1);
    }
    program.launch(0, blocks, threads, params);
  }

  // The forward pass's own arrays. Rows that it will not write get their contents first.
  template <class Params>
  void prepare_forward(const Program& program, Params& params, const AttentionCall& call) const {
    fill_forward(params, call);
    params.key_scales = scales_of(call.key, call.key_scales);
    params.value_scales = scales_of(call.value, call.value_scales);
    for (const Copy& copy : call.copies) program.copy(copy.to, copy.from, copy.bytes);
  }

 private:
  static Strided scales_of(const Strided& cache, const float* scales) {
    return {const_cast<float*>(scales), cache.batch_stride / cache.row_stride,
            cache.head_stride / cache.row_stride, 1};
  }

  void fill_inputs(Inputs& inputs) const;
};

void ParamsBuilder::fill_inputs(Inputs& inputs) const {
  require_element_size(frame_, call_.type);
  const std::pair<const char*, bool> features[] = {
      {"has_float8_cache", call_.cache_type == ffi::F8E4M3FN},
      {"has_int8_cache", call_.cache_type == ffi::S8},
      {"has_token_scales", call_.key_scales},
      {"has_latent_cache", call_.latent},
      {"has_token_starts", call_.token_starts},
      {"has_circular_cache", call_.cache.circular()}};
  for (const auto& [name, given] : features) {
    require(trait(name) == given, std::string("the kernel and the buffers disagree on ") + name);
  }
  inputs = {problem(), call_.query, call_.key, call_.value, call_.mask, call_.cache};
  Problem& problem = inputs.problem;
  problem.row_segments = segment_table("row", shape_.queries, kSummaryTokens);
  problem.column_segments = segment_table("column", shape_.keys, kSummaryTokens);
  if (keys_are_rows_) std::swap(problem.row_segments, problem.column_segments);
}

// Bound terms tell the decoding kernel where each field of a sequence's Bounds comes from.
//
// A call has either `bounds`, or for each field an int64 attribute `<name>_shift` and an optional
// int32 operand `<name>`: a scalar, or one entry for each sequence. The field is their exact sum.

// Gives clamp(value + shift, low, high). It clamps the value first, so no sum overflows.
BoundTerm clamped_sum(const int* values, u32 stride, i64 shift, int low, int high) {
  shift = std::clamp(shift, i64(low) - INT_MAX, i64(high) - INT_MIN);
  return {values, stride, int(std::max<i64>(low - shift, INT_MIN)),
          int(std::min<i64>(high - shift, INT_MAX)), u32(shift)};
}

BoundTerm named_term(const CallFrame& frame, const AttentionCall& call, const std::string& name,
                     int low, int high) {
  const i64 shift = frame.attribute<int64_t>(name + "_shift");
  if (!frame.has(name)) {  // any readable word will do
    const int constant = std::clamp<i64>(shift, low, high);
    return {static_cast<const int*>(call.query.data), 0, constant, constant, 0};
  }
  const ffi::AnyBuffer buffer = frame.operand(name);
  Shape wanted = shape_of(frame.operand("query"));
  wanted.resize(buffer.dimensions().size() == 0 ? 0 : wanted.size() - 4);
  const void* values = checked_data(buffer, name.c_str(), ffi::S32, wanted);
  return clamped_sum(static_cast<const int*>(values), !wanted.empty(), shift, low, high);
}

void fill_bound_terms(BoundTerm (&terms)[4], const CallFrame& frame, const AttentionCall& call) {
  const AttentionShape& shape = call.shape;
  const bool cached = call.cache.layers > 0;
  require(call.bounds || !cached, "a call on a cache needs bounds");
  const char* names[] = {"bound_queries", "bound_keys", "bound_low", "bound_high"};
  const int lows[] = {cached ? kRefused : 0, 0, -shape.queries, -shape.queries};
  const int highs[] = {shape.queries, shape.keys, shape.keys, shape.keys};
  const int* fields = reinterpret_cast<const int*>(call.bounds);
  for (int i = 0; i < 4; ++i) {
    terms[i] = fields ? clamped_sum(fields + i, 4u * shape.kv_heads, 0, lows[i], highs[i])
                      : named_term(frame, call, names[i], lows[i], highs[i]);
  }
}

// Blocks that walk the same keys side by side read whole tokens, and share a head's keys through
// L2. This is the most of them that divides `tiles` and leaves few blocks unused.
int team_size(i64 tiles, int blocks) {
  int size = std::min(16, blocks);
  while (size > 1 && (tiles % size != 0 || blocks % size > blocks / 16)) --size;
  return size;
}

}  // namespace

Program Forward::load(Stream stream, const CallFrame& frame) {
  return {stream, frame, {"jax_gqa_portable_forward"}};
}

void Forward::launch(const Program& program, const CallFrame& frame) {
  const AttentionCall call = parse_forward(frame);
  ForwardParams params{};
  const ParamsBuilder builder(frame, call, /*keys_are_rows=*/false);
  builder.prepare_forward(program, params, call);
  params.max_logit = call.max_logit;
  builder.launch_tiles(program, params, 1, builder.trait("value_parts"));
}

Backward::Programs Backward::load(Stream stream, const CallFrame& frame) {
  return {{stream, frame, {"jax_gqa_portable_query_grad"}},
          {stream, frame, {"jax_gqa_portable_key_grad"}, "key_grad_"}};
}

void Backward::launch(const Programs& programs, const CallFrame& frame) {
  const AttentionGradCall call = parse_backward(frame);
  const AttentionShape& shape = call.shape;
  const ParamsBuilder by_query(frame, call, /*keys_are_rows=*/false);
  const ParamsBuilder by_key(frame, call, /*keys_are_rows=*/true, "key_grad_");
  BackwardParams params{};
  fill_backward(params, call);
  const i64 queries = shape.batch * shape.heads() * shape.queries;
  params.terms = by_query.workspace<QueryTerms>("query_terms", queries * sizeof(QueryTerms) / 4);
  by_query.launch_tiles(programs.of_queries, params, 1);
  by_key.launch_tiles(programs.of_keys, params, shape.group, by_key.trait("blocks_per_tile"));
}

Program ScoreGrad::load(Stream stream, const CallFrame& frame) {
  return {stream, frame, {"jax_gqa_portable_score_grad"}};
}

void ScoreGrad::launch(const Program& program, const CallFrame& frame) {
  const ScoreGradCall call = parse_score_grad(frame);
  require_sums_type(call);
  const ParamsBuilder builder(frame, call, /*keys_are_rows=*/true);
  ScoreGradParams params{};
  builder.fill(params);
  params.output_grad = call.output_grad;
  fill_score_grad(params, call);
  program.launch(0, builder.tiles_of(call.sums), builder.threads, params);
}

Program AuxGrad::load(Stream stream, const CallFrame& frame) {
  return {stream, frame, {"jax_gqa_portable_aux_grad"}};
}

void AuxGrad::launch(const Program& program, const CallFrame& frame) {
  const AuxGradCall call = parse_aux_grad(frame);
  const ParamsBuilder builder(frame, call, /*keys_are_rows=*/false);
  AuxGradParams params{};
  params.output_grad = call.output_grad;
  params.delta = static_cast<const float*>(call.delta);
  const i64 heads = call.shape.batch * call.shape.heads();
  const int targets = builder.trait("targets");  // a bit for each array that the kernel adds to
  for (int i = 0; i < kMostAux; ++i) {
    params.grads[i] = call.grads[i];
    require(call.grads[i] || !(targets >> i & 1),
            "the call lacks the buffer score_aux_grad" + std::to_string(i));
    if (call.grads[i]) program.zero_words(call.grads[i], heads * call.score_aux->arrays[i].columns);
  }
  builder.launch_tiles(program, params, 1);
}

Program Tangent::load(Stream stream, const CallFrame& frame) {
  return {stream, frame, {"jax_gqa_portable_tangent"}};
}

void Tangent::launch(const Program& program, const CallFrame& frame) {
  const TangentCall call = parse_tangent(frame);
  const AttentionCall& tangents = call.tangents;
  const ParamsBuilder builder(frame, call, /*keys_are_rows=*/false);
  TangentParams params{};
  fill_tangent(params, call);
  params.query_tangent = tangents.query;
  params.key_tangent = tangents.key;
  params.value_tangent = tangents.value;
  builder.launch_tiles(program, params, 1, builder.trait("value_parts"));
}

Program Decode::load(Stream stream, const CallFrame& frame) {
  return {stream, frame, {"jax_gqa_decode", "jax_gqa_decode_combine"}};
}

void Decode::launch(const Program& program, const CallFrame& frame) {
  const AttentionCall call = parse_forward(frame, frame.has("bounds"));
  require(!call.max_logit, "the decoding kernel has no max_logit");
  const AttentionShape& shape = call.shape;
  const ParamsBuilder builder(frame, call, /*keys_are_rows=*/false);
  tile_count(call.token_starts ? shape.heads() : shape.batch * shape.heads(), shape.queries);
  const int rows = shape.group * shape.queries;

  DecodeParams params{};
  builder.fill(params);
  builder.prepare_forward(program, params, call);
  fill_bound_terms(params.bounds, frame, call);
  params.batch = shape.batch;
  params.group = Divisor::of(shape.group);
  const int parts = builder.trait("value_parts");
  params.row_tiles =
      Divisor::of(parts * divide_up(call.token_starts ? shape.group : rows, builder.query_tile));
  params.slot_rows = Divisor::of(std::min(rows, builder.query_tile));

  const i64 block_words = 2 * params.slot_rows.value * builder.trait("partial_floats");
  const int wanted = program.multiprocessors() * builder.trait("blocks_per_multiprocessor");
  const int blocks =
      std::min<i64>(wanted, frame.result("partials").size_bytes() / (4 * block_words));
  require(blocks > 0, "partials is too small");
  const i64 tiles = i64(shape.kv_heads) * params.row_tiles.value;
  // A team's size must divide a sequence's tiles, however many tokens that has.
  const bool varies = call.token_starts && shape.group % builder.query_tile != 0;
  const int members = team_size(varies ? shape.kv_heads * parts : tiles, blocks);
  params.team_size = Divisor::of(members);
  params.work_tiles = tiles / members;
  const u32 work_tiles = tile_count(shape.batch, tiles) / members;
  const int teams = call.batch_invariant ? work_tiles : blocks / members;
  params.teams = Divisor::of(teams);
  if (!call.batch_invariant) {  // which splits no work tile
    params.partials = builder.workspace<float>("partials", blocks * block_words);
    params.record_count = call.token_starts ? teams : std::min<i64>(teams, work_tiles);
    params.records = builder.workspace<SplitRecord>("splits", teams * sizeof(SplitRecord) / 4);
  }

  if (frame.has("lengths") || frame.has("new_cache_lengths")) {
    require(call.cache.page_table, "lengths need a page_table");
    std::vector<Copy> copies;
    params.lengths = parse_new_lengths(frame, call.cache, shape.batch, copies);
    for (const Copy& copy : copies) program.copy(copy.to, copy.from, copy.bytes);
  }
  const int lanes = builder.threads / builder.trait("waves");
  const i64 combined_rows = params.record_count * members * params.slot_rows.value;
  params.combine_blocks = divide_up(lanes * combined_rows, kCombineThreads);
  program.launch(0, teams * members, builder.threads, params);
  if (const u32 second = params.combine_blocks + (params.lengths ? 1 : 0); second > 0) {
    program.launch(1, second, kCombineThreads, params);
  }
}

}  // namespace jax_gqa::portable

namespace jax_gqa::tf32 {

Program Forward::load(Stream stream, const CallFrame& frame) {
  return {stream, frame, {"jax_gqa_tf32_forward"}};
}

Backward::Programs Backward::load(Stream stream, const CallFrame& frame) {
  return {{stream, frame, {"jax_gqa_tf32_query_grad"}},
          {stream, frame, {"jax_gqa_tf32_key_grad"}, "key_grad_"}};
}

}  // namespace jax_gqa::tf32
