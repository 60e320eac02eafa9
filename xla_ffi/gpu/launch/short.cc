// Fills in the arguments of the kernels for short sequences, and launches them.
#include <algorithm>

#include "kernels/attention/short/params.h"
#include "passes.h"
#include "problem_builder.h"

namespace jax_gqa::short_keys {
namespace {

constexpr int kMostRounds = 8;

class ParamsBuilder : public ProblemBuilder {
 public:
  // If the kernel `sums` over its steps, each part writes a partial result.
  ParamsBuilder(const Program& program, const CallFrame& frame, const AttentionInputs& call,
                bool sums)
      : ProblemBuilder(frame, call, /*keys_are_rows=*/false), program_(program), sums_(sums) {
    require_element_size(frame, call.type);
    require(!frame.has("key_cache"), "the kernels for short sequences read no cache");
    require(shape_.keys <= key_tile && shape_.head_dim <= trait("head_dim") &&
                shape_.value_dim <= trait("value_dim"),
            "the keys and values must fit the kernel's tiles");
  }

  // For the forward and backward kernels, whose rows are those of a whole group.
  template <class Params>
  void fill_packed(Params& params) const {
    const i64 tiles = divide_up(i64(shape_.group) * shape_.queries, query_tile);
    tile_count(tiles, query_tile);
    if (!trait("one_tile"))
      return fill(params, shape_.group, shape_.batch * shape_.kv_heads, tiles);
    require(tiles == 1, "a group's queries must fit the kernel's tile");
    fill(params, shape_.group, shape_.kv_heads, shape_.batch);
  }

  template <class Params>
  void fill(Params& params, int packed_heads, i64 places, i64 steps) const {
    const i64 parts = best_parts(places, steps);
    tile_count(places, parts);
    require(!call_.stream || packed_heads == 1, "with dropout, a group must have one head");
    params.problem = problem();
    params.problem.row_segments = segment_table("row", shape_.queries, portable::kSummaryTokens);
    params.problem.column_segments = segment_table("column", shape_.keys, portable::kSummaryTokens);
    params.query = token_major(call_.query);
    params.key = token_major(call_.key);
    params.value = token_major(call_.value);
    params.mask = call_.mask;
    params.split = {Divisor::of(places), u32(parts), u32(steps)};
    params.kv_heads = Divisor::of(shape_.kv_heads);
    params.packed_heads = Divisor::of(packed_heads);
    params.mods = mod_arrays();
  }

  template <class Params>
  void launch(Params& params) const {
    program_.launch(0, params.split.places.value * params.split.parts, threads, params);
  }

  // The second kernel's `adders` threads add up the `floats` partial results of each part.
  template <class Params>
  void launch_in_parts(Params& params, i64 floats, i64 adders) const {
    if (params.split.parts == 1) return launch(params);
    params.partials = workspace<float>("partials", tile_count(params.split.parts, floats));
    launch(params);
    program_.launch(1, divide_up(adders, kHelperThreads), kHelperThreads, params);
  }

 private:
  // The kernels count a head's place within its token in 32 bits.
  static const Strided& token_major(const Strided& array) {
    require(array.head_stride <= array.row_stride, "the buffers must be token_major");
    return array;
  }

  // Blocks run in rounds that fill the card. Times count steps, and were fitted on an H200.
  i64 best_parts(i64 places, i64 steps) const {
    if (!trait("loops")) return steps;
    const i64 most = std::clamp<i64>(trait("most_parts"), 1, steps);
    const i64 slots = i64(program_.multiprocessors()) * std::max(trait("resident_blocks"), 1);
    const double keys = double(key_tile) / query_tile;
    const auto time = [&](i64 parts) {
      const double of_block = divide_up(steps, parts) + 0.25 + 0.5 * keys;
      const double of_partials = sums_ && parts > 1 ? 0.5 + 1.3 * keys * places * parts / slots : 0;
      return divide_up(places * parts, slots) * of_block + of_partials;
    };
    i64 best = 1;
    for (int rounds = 1; rounds <= kMostRounds; ++rounds) {
      const i64 parts = std::clamp<i64>(rounds * slots / places, 1, most);
      if (time(parts) < time(best)) best = parts;
    }
    return best;
  }

  const Program& program_;
  const bool sums_;
};

}  // namespace

Program Forward::load(Stream stream, const CallFrame& frame) {
  return {stream, frame, {"jax_gqa_short_forward"}};
}

void Forward::launch(const Program& program, const CallFrame& frame) {
  const AttentionCall call = parse_forward(frame);
  const ParamsBuilder builder(program, frame, call, /*sums=*/false);
  ForwardParams params{};
  builder.fill_packed(params);
  fill_forward(params, call);
  params.max_logit = call.max_logit;
  builder.launch(params);
}

Program Backward::load(Stream stream, const CallFrame& frame) {
  return {stream, frame, {"jax_gqa_short_backward", "jax_gqa_short_backward_sum"}};
}

void Backward::launch(const Program& program, const CallFrame& frame) {
  const AttentionGradCall call = parse_backward(frame, /*has_output=*/false);
  const AttentionShape& shape = call.shape;
  const bool one_tile = frame.attribute<int32_t>("one_tile");
  const ParamsBuilder builder(program, frame, call, /*sums=*/!one_tile);
  BackwardParams params{};
  builder.fill_packed(params);
  params.output_grad = call.output_grad;
  params.query_grad = call.query_grad;
  params.key_grad = call.key_grad;
  params.value_grad = call.value_grad;
  params.lse_grad = static_cast<const float*>(call.lse_grad);
  params.delta = static_cast<float*>(call.delta);
  if (one_tile) return builder.launch(params);
  const i64 floats = shape.batch * shape.kv_heads * shape.keys * (shape.head_dim + shape.value_dim);
  builder.launch_in_parts(params, floats, floats / 2);
}

Program ScoreGrad::load(Stream stream, const CallFrame& frame) {
  return {stream, frame, {"jax_gqa_short_score_grad", "jax_gqa_short_score_grad_sum"}};
}

void ScoreGrad::launch(const Program& program, const CallFrame& frame) {
  const ScoreGradCall call = parse_score_grad(frame);
  require_sums_type(call);
  require(call.sums.rows > 1 && !call.of_slopes, "score_grad must have a row for each query");
  const ParamsBuilder builder(program, frame, call, /*sums=*/true);
  ScoreGradParams params{};
  builder.fill(params, 1, builder.tiles_of(call.sums), call.sums.sharers());
  params.output_grad = call.output_grad;
  params.delta = static_cast<const float*>(call.delta);
  params.group = Divisor::of(call.shape.group);
  params.sums = call.sums;
  const i64 entries = call.sums.slice_start(call.sums.slices());
  builder.launch_in_parts(params, entries, 4 * entries);
}

}  // namespace jax_gqa::short_keys
