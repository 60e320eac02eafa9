// Fills in the arguments of Hopper's kernels for latent caches, and launches them.
#include <algorithm>

#include "cache_call.h"
#include "kernels/attention/latent/params.h"
#include "passes.h"
#include "problem_builder.h"
#include "tensor_maps.h"

namespace jax_gqa::sm90 {
namespace {

using latent::kKeyChannels;
using latent::kValueChannels;

void require_support(const AttentionCall& call) {
  const AttentionShape& shape = call.shape;
  require(call.latent && !call.cache.circular() && shape.head_dim == kKeyChannels &&
              shape.value_dim == kValueChannels,
          "the latent kernel takes a latent cache of 576/512 channels that is not circular");
  require((call.type == ffi::BF16 || call.type == ffi::F16) && call.cache_type == call.type,
          "the latent kernel takes 16-bit types");
  require(!call.cache.page_table || call.cache.page_size % latent::kStripRows == 0,
          "the latent kernel takes pages of a multiple of 8 tokens");
  tile_count(call.token_starts ? shape.heads() : shape.batch * shape.heads(), shape.queries);
}

// Every page of every layer and head is a sequence, and the chunks of a key are its heads.
TensorMap key_map(const AttentionCall& call) {
  constexpr int kChunks = kKeyChannels / kChunkChannels;
  const CacheIndex& cache = call.cache;
  const i64 pages =
      (cache.page_table ? cache.pages : call.shape.batch) * call.shape.kv_heads * cache.layers;
  const Strided array = {call.key.data, i64(cache.page_size) * kKeyChannels, kChunkChannels,
                         kKeyChannels};
  return tensor_map(array, pages, kChunks, cache.page_size, kChunkChannels, latent::kStripRows,
                    kChunks);
}

}  // namespace

Program Latent::load(Stream stream, const CallFrame& frame) {
  return {stream, frame, {"jax_gqa_latent", "jax_gqa_latent_combine"}};
}

void Latent::launch(const Program& program, const CallFrame& frame) {
  const AttentionCall call = parse_forward(frame);
  require_support(call);
  const AttentionShape& shape = call.shape;
  const ProblemBuilder builder(frame, call, /*keys_are_rows=*/false);

  latent::Params params{};
  params.key_map = key_map(call);
  params.problem = builder.problem();
  params.query = call.query;
  params.output = call.output;
  params.sinks = static_cast<const float*>(call.sinks);
  params.cache = call.cache;
  params.group = Divisor::of(shape.group);
  params.slot_rows = Divisor::of(std::min(shape.group * shape.queries, builder.query_tile));

  const i64 row_tiles = divide_up(shape.group * shape.queries, builder.query_tile);
  const i64 tiles =
      shape.kv_heads * (call.token_starts ? row_tiles + shape.batch : row_tiles * shape.batch);
  params.most_counted_blocks = (1 << 30) / tiles - latent::kStartCost;
  require(params.most_counted_blocks > 0,
          "the call has too many tiles of rows for the latent kernel");

  const int team_size = builder.trait("team_size");
  require(team_size > 0 && team_size <= program.multiprocessors(), "team_size is out of range");
  params.teams = Divisor::of(program.multiprocessors() / team_size);
  const int blocks = params.teams.value * team_size;
  const i64 rows = i64(blocks) * params.slot_rows.value;
  params.partials =
      builder.workspace<float>("partials", 2 * rows * (kValueChannels + kPartialExtras));
  params.records =
      builder.workspace<latent::SplitRecord>("splits", blocks * sizeof(latent::SplitRecord) / 4);
  params.combine_blocks = program.multiprocessors() * latent::kCombineResidentBlocks;

  std::vector<Copy> copies = call.copies;
  if (frame.has("lengths") || frame.has("new_cache_lengths")) {
    require(call.cache.page_table, "lengths need a page_table");
    params.lengths = parse_new_lengths(frame, call.cache, shape.batch, copies);
  }
  for (const Copy& copy : copies) program.copy(copy.to, copy.from, copy.bytes);
  program.launch(0, blocks, builder.threads, params);
  program.launch(1, params.combine_blocks, latent::kCombineThreads, params);
}

}  // namespace jax_gqa::sm90
