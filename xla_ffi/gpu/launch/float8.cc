// Launches the float8 forward pass. Beside the usual buffers it takes `key_samples`, int32
// [..., K, 64]: the keys from which their center is taken.
#include "kernels/attention/sm90/float8/params.h"
#include "passes.h"
#include "sm90_builder.h"
#include "tensor_maps.h"

namespace jax_gqa::sm90 {
namespace {

enum Float8Kernel { kMain, kCenter, kRound };

}  // namespace

Program Float8Forward::load(Stream stream, const CallFrame& frame) {
  return {
      stream, frame, {"jax_gqa_float8_forward", "jax_gqa_float8_center", "jax_gqa_float8_round"}};
}

void Float8Forward::launch(const Program& program, const CallFrame& frame) {
  const AttentionCall call = parse_forward(frame);
  const AttentionShape& shape = call.shape;
  const ParamsBuilder builder(frame, call, /*keys_are_rows=*/false);
  const i64 head_dim = builder.trait("tile_head_dim"), value_dim = builder.trait("tile_value_dim");
  const i64 key_tile = builder.key_tile;
  require(call.cache.pages == 0 && !call.stream && !call.low_bits.data,
          "the float8 kernel has no cache, dropout or low bits");
  require(
      shape.head_dim <= head_dim && shape.value_dim <= value_dim && 2 * key_tile == kHelperThreads,
      "the kernel was compiled for other sizes");

  Float8Params params{};
  params.key = call.key;
  params.value = call.value;
  Shape of_samples = shape_of(frame.operand("bounds"));
  of_samples.back() = kKeySamples;
  params.key_samples = static_cast<const int*>(
      checked_data(frame.operand("key_samples"), "key_samples", ffi::S32, of_samples));
  const i64 heads = shape.batch * shape.kv_heads;
  params.key_center = builder.workspace<float>("key_center", heads * head_dim);

  const i64 parts = tile_count(heads, 2 * builder.key_tiles());
  const i64 blocks = parts / 2, keys = blocks * key_tile;
  Rounded& rounded = params.rounded;
  rounded = {builder.workspace<u8>("rounded_keys", keys * head_dim / 4),
             builder.workspace<u8>("rounded_values", keys * value_dim / 4),
             builder.workspace<float>("block_scales", parts),
             builder.workspace<u8>("token_scales", parts * key_tile / 4), int(builder.key_tiles())};

  // To TMA, two bytes are one element, and each block of values is a sequence.
  ForwardParams& forward = params.forward = builder.common<ForwardParams>();
  const i64 head = head_dim / 2, token = shape.kv_heads * head, row = key_tile / 2;
  forward.key_map = tensor_map({rounded.keys, shape.keys * token, head, token}, shape.batch,
                               shape.kv_heads, shape.keys, head, key_tile);
  forward.value_map =
      tensor_map({rounded.values, value_dim * row, row, row}, blocks, 1, value_dim, row, value_dim);
  forward.output_map = builder.per_query_map(call.output, shape.value_dim);
  forward.bias_map = builder.bias_map();
  fill_forward(forward, call);
  forward.max_logit = call.max_logit;

  const u32 ctas = schedule_forward(program, builder, forward);
  program.launch(kCenter, heads, kHelperThreads, params);
  program.launch(kRound, parts, kHelperThreads, params);
  program.launch(kMain, ctas, builder.threads, params);
}

}  // namespace jax_gqa::sm90
