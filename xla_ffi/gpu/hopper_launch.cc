#include "hopper_launch.h"

#include <algorithm>

#include "hopper_params.h"

namespace jax_gqa::hopper {
namespace {

enum BackwardKernel { kMain, kPrepare, kFinish };

u32 resident_blocks(const Program& program, u32 items) {
  return std::min(items, u32(program.multiprocessors()));
}

}  // namespace

Program Forward::load(cuda::Stream stream, const CallFrame& frame) {
  return {stream, frame, {"jax_gqa_forward"}};
}

void Forward::launch(const Program& program, const CallFrame& frame) {
  const AttentionCall call = decode_forward(frame);
  const AttentionShape& shape = call.shape;
  const ParamsBuilder builder(frame, call, /*keys_are_rows=*/false);
  auto params = builder.common<ForwardParams>();
  params.output_map = builder.per_query_map(call.output, shape.value_dim);
  params.bias_map = builder.bias_map();
  params.output = call.output;
  params.sinks = static_cast<const float*>(call.sinks);
  params.schedule = builder.schedule(
      shape.group, builder.query_tiles(),
      kElementBytes * shape.keys * (shape.head_dim + shape.value_dim), program.multiprocessors());

  const u32 items = params.schedule.heads * params.schedule.tiles;
  const u32 blocks = resident_blocks(program, items);
  if (blocks < items) program.zero_word(params.schedule.claimed);
  program.launch(0, blocks, builder.threads, params);
}

Program Backward::load(cuda::Stream stream, const CallFrame& frame) {
  return {
      stream, frame, {"jax_gqa_backward", "jax_gqa_backward_prepare", "jax_gqa_backward_finish"}};
}

void Backward::launch(const Program& program, const CallFrame& frame) {
  const AttentionGradCall call = decode_backward(frame);
  const AttentionShape& shape = call.shape;
  const ParamsBuilder builder(frame, call, /*keys_are_rows=*/true);
  auto params = builder.common<BackwardParams>();
  params.output_grad_map = builder.per_query_map(call.output_grad, shape.value_dim);
  params.bias_map = builder.bias_map();
  params.query = call.query;
  params.output = call.output;
  params.output_grad = call.output_grad;
  params.query_grad = call.query_grad;
  params.key_grad = call.key_grad;
  params.value_grad = call.value_grad;
  params.lse_grad = static_cast<const float*>(call.lse_grad);
  params.scale_grad = static_cast<float*>(call.scale_grad);
  // For each channel of a query: the query, its output's gradient, and the float32 sum of dQ.
  params.schedule =
      builder.schedule(1, builder.key_tiles(),
                       (2 * kElementBytes + 4) * shape.queries * shape.group * shape.head_dim,
                       program.multiprocessors());

  const i64 tiles = tile_count(shape.batch * shape.heads(), builder.query_tiles());
  const i64 chunks = divide_up(frame.attribute<int32_t>("tile_head_dim"), kChunkChannels);
  params.row_terms = builder.workspace<float>("row_terms", tiles * (3 * builder.query_tile + 4));
  params.query_grad_sums = builder.workspace<float>(
      "query_grad_sums", tiles * builder.query_tile * chunks * kChunkChannels);
  params.last_adders = builder.workspace<u32>("last_adders", tiles * kAddersPerTile);

  const u32 blocks = resident_blocks(program, params.schedule.heads * params.schedule.tiles);
  program.launch(kPrepare, tiles, kHelperThreads, params);
  program.launch(kMain, blocks, builder.threads, params);
  program.launch(kFinish, tiles, kHelperThreads, params);
}

Program ScoreGrad::load(cuda::Stream stream, const CallFrame& frame) {
  return {stream, frame, {"jax_gqa_score_grad"}};
}

void ScoreGrad::launch(const Program& program, const CallFrame& frame) {
  const ScoreGradCall call = decode_score_grad(frame);
  require(call.sums_type == (call.sums.rows == 1 ? ffi::F32 : call.bias_type),
          "score_grad must be float32 if it has one row, and else of the bias's type");
  const ParamsBuilder builder(frame, call, /*keys_are_rows=*/true);
  auto params = builder.common<ScoreGradParams>();
  params.output_grad_map = builder.per_query_map(call.output_grad, call.shape.value_dim);
  params.delta = static_cast<const float*>(call.delta);
  params.sums = call.sums;
  params.sharers = call.sums.sharers();
  params.of_slopes = call.of_slopes;
  params.tiles = tile_count(call.sums.slices(),
                            builder.key_tiles() * divide_up(call.sums.rows, builder.query_tile));
  program.launch(0, resident_blocks(program, params.tiles), builder.threads, params);
}

}  // namespace jax_gqa::hopper
