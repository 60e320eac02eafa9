// Fills in the Hopper kernels' arguments from this device's buffers, and launches them.
#include <algorithm>

#include "passes.h"
#include "sm90_builder.h"

namespace jax_gqa::sm90 {
namespace {

enum ForwardKernel { kForward, kPlanSplits, kCombineSplits };
enum BackwardKernel { kMain, kPrepare, kFinish };

// An item of the backward pass takes a whole group of heads, unless that would leave too few items
// to keep every multiprocessor busy.
int heads_per_item(int group, i64 key_tiles, i64 query_tiles, int multiprocessors) {
  constexpr i64 kStepsOfLongItem = 128, kStepsOfShortItem = 16;
  // A last round that is mostly idle costs more than halving the items, if those stay long.
  const i64 enough = 2 * group * query_tiles >= kStepsOfLongItem ? 3 : 2;
  if (key_tiles >= enough * multiprocessors) return group;
  const auto heads_for = [&](i64 items_each) {
    return divide_up(group, divide_up(items_each * multiprocessors, key_tiles));
  };
  // Three items for each are needed. Eight allow several sections, and pay while items stay long.
  const i64 heads =
      std::clamp(divide_up(kStepsOfLongItem, query_tiles), heads_for(8), heads_for(3));
  // Short items would spend their time adding up dK and dV, so they only fill one wave.
  const i64 for_one_wave = divide_up(group, std::max<i64>(multiprocessors / key_tiles, 1));
  return heads * query_tiles < kStepsOfShortItem ? for_one_wave : heads;
}

// No order of steps keeps running blocks together under a scattered mask, so L2 must hold all of
// their queries. Only the last section has to even out the load.
void halve_all_but_the_last_section(Schedule& schedule) {
  const u32 half = (schedule.section_parts + 1) / 2;
  schedule.odd_parts =
      schedule.section_parts + (schedule.all_parts - schedule.section_parts) % half;
  schedule.section_parts = half;
}

// See forward_splits.cuh.
void launch_splits(const Program& program, const ParamsBuilder& builder, const AttentionCall& call,
                   ForwardParams& params) {
  const AttentionShape& shape = call.shape;
  const int tile_tokens = builder.query_tile / builder.packed_heads;
  const u32 ctas = std::min(program.multiprocessors(), builder.trait("most_ctas"));
  const i64 tiles = divide_up(shape.queries, tile_tokens);
  tile_count(shape.heads(), call.token_starts ? tiles + shape.batch : tiles * shape.batch);
  params.schedule.claimed = builder.workspace<u32>("claimed", 1);
  params.splits.ctas = ctas;
  params.splits.sequences =
      builder.workspace<SequenceSplits>("sequence_splits", 4 * (shape.batch + 1));
  if (!call.batch_invariant) {
    const i64 tile_rows = std::min(tile_tokens, shape.queries) * builder.packed_heads;
    const i64 floats = builder.trait("tile_value_dim") + kPartialExtras;
    params.splits.partials =
        builder.workspace<float>("partials", kMostWaves * ctas * tile_rows * floats);
  }
  program.launch(kPlanSplits, 1, 32, params);
  program.launch(kForward, ctas, builder.threads, params);
  if (call.batch_invariant) return;
  const i64 rows = (call.token_starts ? 1 : shape.batch) * shape.heads() * shape.queries;
  const u32 blocks = std::min<i64>(divide_up(32 * rows, kHelperThreads), 4 * ctas);
  program.launch(kCombineSplits, blocks, kHelperThreads, params);
}

}  // namespace

Program Forward::load(Stream stream, const CallFrame& frame) {
  return {stream, frame, {"jax_gqa_forward", "jax_gqa_forward_plan", "jax_gqa_forward_combine"}};
}

void Forward::launch(const Program& program, const CallFrame& frame) {
  const AttentionCall call = parse_forward(frame);
  const AttentionShape& shape = call.shape;
  const ParamsBuilder builder(frame, call, /*keys_are_rows=*/false);
  auto params = builder.common<ForwardParams>();
  params.output_map = builder.per_query_map(call.output, shape.value_dim);
  if (call.low_bits.data) {
    params.low_bits_map = builder.per_query_map(call.low_bits, shape.value_dim);
  }
  params.bias_map = builder.bias_map();
  fill_forward(params, call);
  params.max_logit = call.max_logit;
  params.cache = call.cache;
  params.key_scales = call.key_scales;
  params.value_scales = call.value_scales;
  params.strip_rows = builder.strip_rows();
  for (const Copy& copy : call.copies) program.copy(copy.to, copy.from, copy.bytes);
  require(!call.max_logit || !frame.has_attribute("most_ctas"),
          "the kernel that splits keys has no max_logit");
  if (frame.has_attribute("most_ctas")) return launch_splits(program, builder, call, params);

  require(!call.token_starts, "packed tokens need the kernel that splits keys");
  const u32 blocks = schedule_forward(program, builder, params);
  program.launch(kForward, blocks, builder.threads, params);
}

Program Backward::load(Stream stream, const CallFrame& frame) {
  return {
      stream, frame, {"jax_gqa_backward", "jax_gqa_backward_prepare", "jax_gqa_backward_finish"}};
}

void Backward::launch(const Program& program, const CallFrame& frame) {
  const AttentionGradCall call = parse_backward(frame);
  const AttentionShape& shape = call.shape;
  const ParamsBuilder builder(frame, call, /*keys_are_rows=*/true);
  auto params = builder.common<BackwardParams>();
  params.output_grad_map = builder.per_query_map(call.output_grad, shape.value_dim);
  params.bias_map = builder.bias_map();
  params.query = call.query;
  fill_backward(params, call);

  const i64 key_tiles = tile_count(shape.batch * shape.kv_heads, builder.key_tiles());
  const int clusters = builder.resident_clusters(program);
  const bool heads_differ = params.mods.tile_strides.of_head != 0;  // in the blocks that they visit
  const int members = heads_differ ? 1
                      : frame.has("key_grad_sums")
                          ? heads_per_item(shape.group, key_tiles, builder.query_tiles(), clusters)
                          : shape.group;
  params.schedule = builder.schedule(members, clusters);
  // TileScheduler puts this kernel's odd section last, so it must be long enough to even out.
  if (params.schedule.odd_parts > 0) params.schedule.odd_parts += params.schedule.section_parts;
  if (params.mods.arrays.tiles.data) halve_all_but_the_last_section(params.schedule);
  params.schedule.claimed = builder.workspace<u32>("claimed", 1);

  const i64 tiles = tile_count(shape.batch * shape.heads(), builder.query_tiles());
  const auto chunked = [&](const char* channels) {
    return divide_up(frame.attribute<int32_t>(channels), kChunkChannels) * kChunkChannels;
  };
  params.all_query_tiles = tiles;
  params.row_terms = builder.workspace<float>("row_terms", tiles * (3 * builder.query_tile + 4));
  params.query_grad_sums = builder.workspace<float>(
      "query_grad_sums", tiles * builder.query_tile * chunked("tile_head_dim"));
  params.sum_states = builder.workspace<u32>("sum_states", tiles);
  params.last_adders = builder.workspace<u32>("last_adders", tiles * kAddersPerTile);
  i64 helper_blocks = tiles;
  if (params.schedule.parts > 1) {
    const i64 channels = chunked("tile_head_dim") + chunked("tile_value_dim");
    params.key_grad_sums =
        builder.workspace<float>("key_grad_sums", key_tiles * builder.key_tile * channels);
    helper_blocks += key_tiles;
  }

  const u32 blocks =
      builder.persistent_ctas(program, params.schedule.all_parts * params.schedule.tiles);
  program.launch(kPrepare, helper_blocks, kHelperThreads, params);
  program.launch(kMain, blocks, builder.threads, params);
  program.launch(kFinish, helper_blocks, kHelperThreads, params);
}

Program Tangent::load(Stream stream, const CallFrame& frame) {
  return {stream, frame, {"jax_gqa_tangent"}};
}

void Tangent::launch(const Program& program, const CallFrame& frame) {
  const TangentCall call = parse_tangent(frame);
  const AttentionShape& shape = call.shape;
  const ParamsBuilder builder(frame, call, /*keys_are_rows=*/false);
  auto params = builder.common<TangentParams>();
  params.query_tangent_map = builder.per_query_map(call.tangents.query, shape.head_dim);
  params.key_tangent_map = builder.per_key_map(call.tangents.key, shape.head_dim);
  params.value_tangent_map = builder.per_key_map(call.tangents.value, shape.value_dim);
  params.output_map = builder.per_query_map(call.output, shape.value_dim);
  params.low_bits_map = builder.per_query_map(call.low_bits, shape.value_dim);
  fill_tangent(params, call);
  params.schedule = builder.schedule(1, builder.resident_clusters(program));
  params.schedule.claimed = builder.workspace<u32>("claimed", 1);
  program.zero_words(params.schedule.claimed, 1);
  const u32 items = params.schedule.all_parts * params.schedule.tiles;
  program.launch(0, builder.persistent_ctas(program, items), builder.threads, params);
}

Program ScoreGrad::load(Stream stream, const CallFrame& frame) {
  return {stream, frame, {"jax_gqa_score_grad"}};
}

void ScoreGrad::launch(const Program& program, const CallFrame& frame) {
  const ScoreGradCall call = parse_score_grad(frame);
  require_sums_type(call);
  const ParamsBuilder builder(frame, call, /*keys_are_rows=*/true);
  auto params = builder.common<ScoreGradParams>();
  params.output_grad_map = builder.per_query_map(call.output_grad, call.shape.value_dim);
  fill_score_grad(params, call);
  params.sharers = call.sums.sharers();
  params.tiles = builder.tiles_of(call.sums, builder.trait("query_blocks"));
  params.claimed = builder.workspace<u32>("claimed", 1);
  program.zero_words(params.claimed, 1);
  program.launch(0, persistent_blocks(program, params.tiles), builder.threads, params);
}

}  // namespace jax_gqa::sm90
