#include <algorithm>

#include "bound_terms.h"
#include "cache_call.h"
#include "portable_launch.h"

namespace jax_gqa::portable {
namespace {

// Blocks that walk the same keys side by side read whole tokens, and share a head's keys through
// L2. This is the most of them that divides `tiles` and leaves few blocks unused.
int team_size(i64 tiles, int blocks) {
  int size = std::min(16, blocks);
  while (size > 1 && (tiles % size != 0 || blocks % size > blocks / 16)) --size;
  return size;
}

}  // namespace

Program Decode::load(Stream stream, const CallFrame& frame) {
  return {stream, frame, {"jax_gqa_decode", "jax_gqa_decode_combine"}};
}

void Decode::launch(const Program& program, const CallFrame& frame) {
  const AttentionCall call = decode_forward(frame, frame.has("bounds"));
  const AttentionShape& shape = call.shape;
  const ParamsBuilder builder(frame, call, /*keys_are_rows=*/false);
  tile_count(shape.batch * shape.heads(), shape.queries);
  const int rows = shape.group * shape.queries;

  DecodeParams params{};
  builder.fill(params);
  params.output = call.output;
  params.sinks = static_cast<const float*>(call.sinks);
  fill_bound_terms(params.bounds, frame, call);
  params.batch = shape.batch;
  params.row_tiles = divide_up(rows, builder.query_tile);
  params.slot_rows = std::min(rows, builder.query_tile);

  const i64 block_words = 2 * params.slot_rows * builder.trait("partial_floats");
  const int blocks = std::min<i64>(program.multiprocessors(),
                                   frame.result("partials").size_bytes() / (4 * block_words));
  require(blocks > 0, "partials is too small");
  const i64 tiles = i64(shape.kv_heads) * params.row_tiles;
  params.team_size = team_size(tiles, blocks);
  params.teams = blocks / params.team_size;
  params.bands = tiles / params.team_size;
  params.partials = builder.workspace<float>("partials", blocks * block_words);
  params.last_bands =
      builder.workspace<SharedBand>("last_bands", params.teams * sizeof(SharedBand) / 4);

  const u32 used = params.teams * params.team_size;
  program.launch(0, used, builder.threads, params);
  const int lanes = builder.threads / builder.trait("waves");
  program.launch(1, divide_up(lanes * used * params.slot_rows, kCombineThreads), kCombineThreads,
                 params);
}

Program CacheAppend::load(Stream stream, const CallFrame& frame) {
  return {stream, frame, {"jax_gqa_append", "jax_gqa_append_long"}};
}

void CacheAppend::launch(const Program& program, const CallFrame& frame) {
  const AppendCall call = decode_append(frame);
  const Append& step = call.append;
  require_element_size(frame, call.type);
  require(step.batch > 0 && step.tokens > 0 && step.kv_heads > 0,
          "the GPU kernels take no empty arrays");
  require_whole_vectors(step.head_dim, step.value_dim);

  AppendParams params{};
  params.step = step;
  params.head_items = divide_up(std::max(step.head_dim, step.value_dim), 16);
  params.token_items =
      tile_count(2 * step.kv_heads + (step.rotary.cos ? step.heads : 0), params.head_items);

  constexpr u32 kItemsOfShortStep = 3 * kAppendThreads;
  const u32 items = tile_count(step.tokens, params.token_items);
  if (items > kItemsOfShortStep) params.storing_blocks = divide_up(items, kHelperThreads);
  const u32 threads = std::clamp<i64>(divide_up(items, 64) * 64, kHelperThreads, kAppendThreads);
  const u32 storing_blocks = tile_count(step.batch, params.storing_blocks);
  for (const auto& copy : call.copies) program.copy(copy.to, copy.from, copy.bytes);
  program.launch(0, step.batch, threads, params);
  if (storing_blocks > 0) program.launch(1, storing_blocks, kHelperThreads, params);
}

}  // namespace jax_gqa::portable
