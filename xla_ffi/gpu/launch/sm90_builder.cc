#include "sm90_builder.h"

#include <numeric>

#include "tensor_maps.h"

namespace jax_gqa::sm90 {

ParamsBuilder::ParamsBuilder(const CallFrame& frame, const AttentionInputs& call,
                             bool keys_are_rows)
    : ProblemBuilder(frame, call, keys_are_rows),
      packed_heads(trait("packed_heads")),
      key_parts(frame.attribute_or<int32_t>("key_parts", 1)),
      query_parts(frame.attribute_or<int32_t>("query_parts", 1)),
      cluster_ctas(frame.attribute_or<int32_t>("cluster_ctas", 1)) {
  require(key_parts > 0 && query_parts > 0 && key_parts * query_parts <= cluster_ctas &&
              cluster_ctas <= 2,
          "a cluster has one CTA or two");
  require(call.type == ffi::BF16 || call.type == ffi::F16, "the Hopper kernels take 16-bit types");
  const int cache_type = call.cache_type == call.type ? 0 : call.cache_type == ffi::S8 ? 2 : 1;
  require(!call.latent && cache_type == trait("cache_type") &&
              bool(call.key_scales) == bool(trait("token_scales")),
          "the kernel was compiled for another kind of cache");
  require(packed_heads > 0 && packed_heads <= query_tile && shape_.group % packed_heads == 0,
          "a tile's heads must divide a group");
}

TensorMap ParamsBuilder::per_query_map(const Strided& array, int channels) const {
  Strided tokens = array;
  if (call_.token_starts) tokens.batch_stride = shape_.queries * array.row_stride;
  return tensor_map(tokens, call_.token_starts ? 1 : shape_.batch, shape_.heads(), shape_.queries,
                    channels, query_tile / query_parts / packed_heads, packed_heads);
}

TensorMap ParamsBuilder::per_key_map(const Strided& array, int channels) const {
  const CacheIndex& cache = call_.cache;
  if (cache.pages == 0) {
    return tensor_map(array, shape_.batch, shape_.kv_heads, shape_.keys, channels,
                      key_tile / key_parts);
  }
  if (call_.cache_type != call_.type) {  // two bytes count as one element
    require(channels % 16 == 0, "the Hopper kernels take 8-bit heads of a multiple of 16 channels");
    channels /= 2;
  }
  // Every page of every layer and head is a sequence with one head.
  const i64 pages =
      (cache.page_table ? cache.pages : shape_.batch) * shape_.kv_heads * cache.layers;
  return tensor_map({array.data, i64(cache.page_size) * channels, channels, channels}, pages, 1,
                    cache.page_size, channels, strip_rows());
}

int ParamsBuilder::strip_rows() const {
  if (!call_.cache.page_table && !call_.cache.circular()) return key_tile;
  require(call_.cache.page_size % 8 == 0,
          "the Hopper kernels take pages of a multiple of 8 tokens");
  return std::gcd(call_.cache.page_size, key_tile);
}

TensorMap ParamsBuilder::bias_map() const {
  if (frame_.attribute<int32_t>("bias_stages") == 0) return {};
  const Broadcast& bias = call_.bias;
  const i64 slice = i64(bias.rows) * bias.columns;
  return tensor_map({bias.data, slice, slice, bias.columns}, 1, bias.slices(), bias.rows,
                    bias.columns, keys_are_rows_ ? query_tile : 64);
}

Broadcast ParamsBuilder::mask_bits() const {
  const ffi::AnyBuffer buffer = frame_.operand("mask_bits");
  const Broadcast bits = parse_broadcast(frame_, buffer, "mask_bits");
  const i64 rows = keys_are_rows_ ? shape_.keys : shape_.queries;
  const i64 blocks = keys_are_rows_ ? query_tiles() : key_tiles();
  require(buffer.element_type() == ffi::U32 && (bits.rows == 1 || bits.rows == rows) &&
              (bits.columns == 4 || bits.columns == 4 * blocks),
          "mask_bits must be uint32, and broadcastable to four words for each block of each row");
  return bits;
}

Problem ParamsBuilder::whole_problem() const {
  Problem whole = problem();
  if (frame_.has("mask_bits")) whole.mask_bits = mask_bits();
  const auto table = [&](const char* side, bool of_keys) {
    return segment_table(side, of_keys ? shape_.keys : shape_.queries,
                         of_keys ? key_tile : query_tile);
  };
  whole.row_segments = table("row", keys_are_rows_);
  whole.column_segments = table("column", !keys_are_rows_);
  return whole;
}

Broadcast ParamsBuilder::block_states() const {
  const ffi::AnyBuffer buffer = frame_.operand("block_states");
  const Broadcast states = parse_broadcast(frame_, buffer, "block_states");
  const i64 blocks = keys_are_rows_ ? query_tiles() : key_tiles();
  require(buffer.element_type() == ffi::U8 && (states.rows == 1 || states.rows == row_tiles()) &&
              (states.columns == 1 || states.columns == blocks),
          "block_states must be uint8, and broadcastable to each block of each tile of rows");
  return states;
}

SliceStrides ParamsBuilder::strides_of(const Broadcast& array) const {
  const u32 of_head = array.slice_of(1);
  const SliceStrides strides = {array.slice_of(shape_.heads()),
                                array.slice_of(shape_.group) - shape_.group * of_head, of_head};
  const u32 last = strides.slice(shape_.batch - 1, shape_.kv_heads - 1, shape_.heads() - 1);
  require(last == array.slices() - 1,
          "the Hopper kernels take aux arrays and states that have all batch axes or none");
  return strides;
}

// If a tile reaches past the array's ends, this takes the copy that has a margin at each.
void ParamsBuilder::cover_whole_tiles(Broadcast& array, AuxKind kind,
                                      const std::string& name) const {
  const bool ragged_queries = shape_.queries % query_tile, ragged_keys = shape_.keys % key_tile;
  const bool overruns = kind == AuxKind::kDiagonal ? ragged_queries || ragged_keys
                        : keys_are_rows_           ? kind == AuxKind::kRow && ragged_queries
                                                   : kind == AuxKind::kColumn && ragged_keys;
  if (!overruns) return;
  const int margin = std::max(query_tile, key_tile);
  const std::string padded = "padded_" + name;
  const ffi::AnyBuffer given = frame_.operand(name);
  Shape wanted = shape_of(given);
  wanted.back() += 2 * margin;
  void* data = checked_data(frame_.operand(padded), padded.c_str(), given.element_type(), wanted);
  array.data = static_cast<u32*>(data) + margin;
  array.columns = checked_size(wanted.back(), padded.c_str());
}

Mods ParamsBuilder::mods() const {
  Mods mods{};
  mods.arrays = mod_arrays();
  int place = 0;
  const auto add = [&](const std::optional<Aux>& aux, const std::string& field) {
    for (int i = 0; aux && i < aux->count; ++i, ++place) {
      mods.aux_strides[place] = strides_of(aux->arrays[i]);
      cover_whole_tiles(mods.arrays.aux[place], aux->kinds[i], field + std::to_string(i));
    }
  };
  add(call_.score_aux, "score_aux");
  add(call_.mask_aux, "mask_aux");
  if (!frame_.has_attribute("edge_slots")) return mods;
  mods.arrays.tiles = block_states();
  mods.tile_strides = strides_of(mods.arrays.tiles);
  Shape of_rows = shape_of(frame_.operand("block_states"));
  of_rows.pop_back();
  of_rows.back() = row_tiles();
  if (frame_.has("tile_order")) {
    mods.tile_order = static_cast<const int*>(
        checked_data(frame_.operand("tile_order"), "tile_order", ffi::S32, of_rows));
  }
  if ((mods.slots = trait("edge_slots")) > 0) {
    of_rows.push_back(i64(mods.slots) * 4 * (keys_are_rows_ ? key_tile : query_tile));
    mods.edge_bits = static_cast<const u32*>(
        checked_data(frame_.operand("edge_bits"), "edge_bits", ffi::U32, of_rows));
  }
  return mods;
}

}  // namespace jax_gqa::sm90
