#include "hopper_launch.h"

#include <algorithm>

#include "attention_call.h"
#include "kernels/hopper/params.h"

namespace jax_gqa::hopper {
namespace {

constexpr i64 kElementBytes = 2;

enum BackwardKernel { kMain, kPrepare, kFinish };

i64 divide_up(i64 size, i64 step) { return (size + step - 1) / step; }

// What jax_gqa/_attention/traits.py chose.
struct Traits {
  int threads, query_tile, key_tile;
  i64 section_bytes;

  explicit Traits(const CallFrame& frame)
      : threads(frame.attribute<int32_t>("threads")),
        query_tile(frame.attribute<int32_t>("query_tile")),
        key_tile(frame.attribute<int32_t>("key_tile")),
        section_bytes(i64(frame.attribute<int32_t>("section_megabytes")) << 20) {
    require(query_tile > 0 && key_tile > 0, "tile sizes must be positive");
  }
};

// `array` is [batch, heads, rows, channels]. The kernel copies `tile_rows` rows at a time.
TensorMap tensor_map(const Strided& array, i64 batch, i64 heads, i64 rows, i64 channels,
                     int tile_rows) {
  const uint64_t row_bytes = array.row_stride * kElementBytes;
  const uint64_t sizes[] = {u64(channels), u64(rows), u64(rows + 1), u64(heads), u64(batch)};
  const uint64_t strides[] = {row_bytes, row_bytes, u64(array.head_stride * kElementBytes),
                              u64(array.batch_stride * kElementBytes)};
  const uint32_t box[] = {kChunkChannels, u32(tile_rows), 1, 1, 1}, steps[] = {1, 1, 1, 1, 1};
  const uintptr_t start = reinterpret_cast<uintptr_t>(array.data) - rows * row_bytes;
  TensorMap map;
  cuda::driver().cuTensorMapEncodeTiled(reinterpret_cast<CUtensorMap_st*>(&map), cuda::kMapUint16,
                                        5, reinterpret_cast<void*>(start), sizes, strides, box,
                                        steps, cuda::kMapNotInterleaved, cuda::kMapSwizzle128,
                                        cuda::kMapPromote128, cuda::kMapFillZeros);
  return map;
}

TensorMap per_query_map(const Strided& array, const AttentionShape& shape, int channels,
                        const Traits& traits) {
  return tensor_map(array, shape.batch, shape.heads(), shape.queries, channels, traits.query_tile);
}

TensorMap per_key_map(const Strided& array, const AttentionShape& shape, int channels,
                      const Traits& traits) {
  return tensor_map(array, shape.batch, shape.kv_heads, shape.keys, channels, traits.key_tile);
}

template <class Word>
Word* workspace(const CallFrame& frame, const char* name, i64 words) {
  const ffi::AnyBuffer buffer = frame.result(name);
  require(i64(buffer.size_bytes()) >= 4 * words,
          std::string("the workspace ") + name + " is too small");
  return static_cast<Word*>(buffer.untyped_data());
}

u32 tile_count(i64 heads, i64 tiles) {
  require(heads * tiles < i64(1) << 31, "batch x heads x tiles must be below 2^31");
  return u32(heads * tiles);
}

// An item is one of `tiles` tiles of one of a KV head's `members`. All the items of a KV head
// read the same `bytes_per_kv_head`.
Schedule make_schedule(const CallFrame& frame, const AttentionShape& shape, const Traits& traits,
                       int members, i64 tiles, i64 bytes_per_kv_head) {
  const i64 kv_heads = shape.batch * shape.kv_heads;
  tile_count(kv_heads * members, tiles);
  // Equal sections, so that the last is large enough to balance its own load.
  const i64 sections =
      divide_up(kv_heads, std::max<i64>(traits.section_bytes / bytes_per_kv_head, 1));
  return {u32(kv_heads * members), u32(tiles), u32(divide_up(kv_heads, sections) * members),
          workspace<u32>(frame, "claimed", 1)};
}

// Sets what both passes have in common.
template <class Params>
Params common_params(const AttentionCall& call, const Traits& traits) {
  const AttentionShape& shape = call.shape;
  require(call.type == ffi::BF16 || call.type == ffi::F16, "the Hopper kernels take 16-bit types");
  require(shape.batch > 0 && shape.heads() > 0 && shape.queries > 0 && shape.keys > 0,
          "the Hopper kernels take no empty arrays");
  Params params{};
  params.query_map = per_query_map(call.query, shape, shape.head_dim, traits);
  params.key_map = per_key_map(call.key, shape, shape.head_dim, traits);
  params.value_map = per_key_map(call.value, shape, shape.value_dim, traits);
  params.output = call.output;
  Problem& problem = params.problem;
  problem.kv_heads = shape.kv_heads;
  problem.group = shape.group;
  problem.queries = shape.queries;
  problem.keys = shape.keys;
  problem.head_dim = shape.head_dim;
  problem.value_dim = shape.value_dim;
  problem.scale = float(call.scale);
  problem.dropout = call.dropout;
  problem.bounds = call.bounds;
  problem.stream = call.stream;
  problem.row_max = static_cast<float*>(call.row_max);
  problem.log_sum = static_cast<float*>(call.log_sum);
  return params;
}

u32 resident_blocks(const Program& program, const Schedule& schedule) {
  return std::min(schedule.heads * schedule.tiles, u32(program.multiprocessors()));
}

}  // namespace

Program Forward::load(cuda::Stream stream, const CallFrame& frame) {
  return {stream, frame, {"jax_gqa_forward"}};
}

void Forward::launch(const Program& program, const CallFrame& frame) {
  const AttentionCall call = decode_forward(frame);
  const AttentionShape& shape = call.shape;
  const Traits traits(frame);
  auto params = common_params<ForwardParams>(call, traits);
  params.output_map = per_query_map(call.output, shape, shape.value_dim, traits);
  params.schedule =
      make_schedule(frame, shape, traits, shape.group, divide_up(shape.queries, traits.query_tile),
                    kElementBytes * shape.keys * (shape.head_dim + shape.value_dim));

  const u32 blocks = resident_blocks(program, params.schedule);
  if (blocks < params.schedule.heads * params.schedule.tiles) {
    program.zero_word(params.schedule.claimed);
  }
  program.launch(0, blocks, traits.threads, params);
}

Program Backward::load(cuda::Stream stream, const CallFrame& frame) {
  return {
      stream, frame, {"jax_gqa_backward", "jax_gqa_backward_prepare", "jax_gqa_backward_finish"}};
}

void Backward::launch(const Program& program, const CallFrame& frame) {
  const AttentionGradCall call = decode_backward(frame);
  const AttentionShape& shape = call.shape;
  const Traits traits(frame);
  auto params = common_params<BackwardParams>(call, traits);
  params.output_grad_map = per_query_map(call.output_grad, shape, shape.value_dim, traits);
  params.output_grad = call.output_grad;
  params.query_grad = call.query_grad;
  params.key_grad = call.key_grad;
  params.value_grad = call.value_grad;
  params.lse_grad = static_cast<const float*>(call.lse_grad);
  params.schedule = make_schedule(frame, shape, traits, 1, divide_up(shape.keys, traits.key_tile),
                                  kElementBytes * shape.queries * shape.group * shape.head_dim);

  const i64 query_tiles =
      tile_count(shape.batch * shape.heads(), divide_up(shape.queries, traits.query_tile));
  const i64 channels = divide_up(shape.head_dim, kChunkChannels) * kChunkChannels;
  params.row_terms =
      workspace<float>(frame, "row_terms", query_tiles * (3 * traits.query_tile + 4));
  params.query_grad_sums =
      workspace<float>(frame, "query_grad_sums", query_tiles * traits.query_tile * channels);

  program.launch(kPrepare, query_tiles, kHelperThreads, params);
  program.launch(kMain, resident_blocks(program, params.schedule), traits.threads, params);
  program.launch(kFinish, query_tiles, kHelperThreads, params);
}

}  // namespace jax_gqa::hopper
