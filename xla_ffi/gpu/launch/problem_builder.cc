#include "problem_builder.h"

#include <algorithm>

#include "buffer_checks.h"

namespace jax_gqa {
namespace {

constexpr i64 kTilesOfLongHead = 16;

}  // namespace

u32 tile_count(i64 heads, i64 tiles) {
  require(heads * tiles < i64(1) << 31, "batch x heads x tiles must be below 2^31");
  return u32(heads * tiles);
}

void require_whole_vectors(int head_dim, int value_dim) {
  require(head_dim > 0 && value_dim > 0 && head_dim % 8 == 0 && value_dim % 8 == 0,
          "the GPU kernels take head sizes that are multiples of 8");
}

void require_element_size(const CallFrame& frame, ffi::DataType type) {
  require(size_t(frame.attribute<int32_t>("element_bytes")) == ffi::ByteWidth(type),
          "the kernel was compiled for elements of another type");
}

void require_sums_type(const ScoreGradCall& call) {
  require(call.sums_type == (call.sums.rows == 1 ? ffi::F32 : call.bias_type),
          "score_grad must be float32 if it has one row, and else of the bias's type");
}

ProblemBuilder::ProblemBuilder(const CallFrame& frame, const AttentionInputs& call,
                               bool keys_are_rows, const std::string& prefix)
    : frame_(frame),
      call_(call),
      shape_(call.shape),
      keys_are_rows_(keys_are_rows),
      prefix_(prefix),
      threads(trait("threads")),
      query_tile(trait("query_tile")),
      key_tile(trait("key_tile")) {
  require(query_tile > 0 && key_tile > 0, "tile sizes must be positive");
  require(shape_.batch > 0 && shape_.heads() > 0 && shape_.queries > 0 && shape_.keys > 0,
          "the GPU kernels take no empty arrays");
  require_whole_vectors(shape_.head_dim, shape_.value_dim);
  tile_count(shape_.batch, shape_.heads());
  const i64 widest = std::max(shape_.head_dim, shape_.value_dim);
  require((shape_.heads() + 2 * shape_.kv_heads) * widest < i64(1) << 30,
          "a token's heads must hold fewer than 2^30 elements");
}

u32 ProblemBuilder::tiles_of(const Broadcast& sums, int query_blocks) const {
  const i64 down = divide_up(sums.rows, query_blocks * query_tile);
  return tile_count(sums.slices(), key_tiles() * down);
}

Problem ProblemBuilder::problem() const {
  Problem problem{};
  problem.kv_heads = shape_.kv_heads;
  problem.group = shape_.group;
  problem.queries = shape_.queries;
  problem.keys = shape_.keys;
  problem.head_dim = shape_.head_dim;
  problem.value_dim = shape_.value_dim;
  problem.scale = float(call_.scale);
  problem.softcap = float(call_.softcap);
  problem.dropout = call_.dropout;
  if (call_.dropout_rules) problem.dropout_rules = call_.dropout_rules;
  problem.bounds = call_.bounds;
  problem.stream = call_.stream;
  problem.score_mod = call_.score_mod_arrays();
  problem.row_max = static_cast<float*>(call_.row_max);
  problem.log_sum = static_cast<float*>(call_.log_sum);
  problem.token_starts = call_.token_starts;
  problem.batch = shape_.batch;
  return problem;
}

ModArrays ProblemBuilder::mod_arrays() const {
  ModArrays mods{call_.tiles, {}};
  Broadcast* next = mods.aux;
  for (const std::optional<Aux>* aux : {&call_.score_aux, &call_.mask_aux}) {
    if (*aux) next = std::copy_n((*aux)->arrays, (*aux)->count, next);
  }
  return mods;
}

SegmentTable ProblemBuilder::segment_table(const std::string& side, int tokens, int tile) const {
  if (!frame_.has("row_ids") && !frame_.has("column_ids")) return {};
  const i64 tiles = divide_up(tokens, tile);
  const auto operand = [&](const std::string& name, std::initializer_list<int64_t> trailing) {
    Shape wanted = shape_of(frame_.operand("bounds"));
    wanted.pop_back();
    wanted.insert(wanted.end(), trailing);
    return checked_data(frame_.operand(name), name.c_str(), ffi::S32, wanted);
  };
  return {static_cast<const int*>(operand(side + "_ids", {tiles * tile})),
          static_cast<const SegmentSummary*>(operand(side + "_summaries", {tiles, 4})), int(tiles)};
}

Schedule ProblemBuilder::schedule(int members, int resident_blocks, i64 batch, i64 tiles) const {
  const i64 parts = divide_up(shape_.group, members);
  const i64 all_parts = batch * shape_.kv_heads * parts;
  tile_count(all_parts, tiles);

  // A section is made of units whose items all use the same memory. Forward, that is a KV head's
  // keys and values; backward, a part's queries, output gradients and float32 sums of dQ.
  const i64 unit_parts = keys_are_rows_ ? 1 : parts, units = all_parts / unit_parts;
  const i64 element_bytes = ffi::ByteWidth(call_.type),
            channels = shape_.head_dim + shape_.value_dim;
  const i64 unit_bytes = keys_are_rows_ ? i64(members) * shape_.queries *
                                              (element_bytes * channels + 4 * shape_.head_dim)
                                        : element_bytes * shape_.keys * channels;
  i64 most = (i64(trait("section_megabytes")) << 20) / unit_bytes;
  // Long items hardly notice L2, but need enough short ones after them to even out the load.
  if (tiles >= kTilesOfLongHead) most = std::max(most, 2 * resident_blocks / (unit_parts * tiles));
  const i64 section_parts = std::clamp<i64>(most, 1, units) * unit_parts;
  // The parts that are left over go first, because so few could not even out their own load.
  return {u32(parts),
          u32(members),
          u32(all_parts),
          u32(section_parts),
          u32(all_parts % section_parts),
          u32(tiles),
          /*claimed=*/nullptr};
}

void* ProblemBuilder::checked_words(const ffi::AnyBuffer& buffer, const std::string& name,
                                    i64 words) {
  require(i64(buffer.size_bytes()) >= 4 * words, name + " is too small");
  return buffer.untyped_data();
}

}  // namespace jax_gqa
