#include "cache_call.h"

#include "buffer_checks.h"

namespace jax_gqa {
namespace {

template <class Element>
const Element* optional(const CallFrame& frame, const char* name, ffi::DataType type,
                        const Shape& shape) {
  if (!frame.has(name)) return nullptr;
  return static_cast<const Element*>(checked_data(frame.operand(name), name, type, shape));
}

int* given_lengths(const CallFrame& frame, const CacheIndex& index, i64 batch) {
  const Shape shape = index.layer ? Shape{batch, index.layers} : Shape{batch};
  return static_cast<int*>(checked_data(frame.operand("lengths"), "lengths", ffi::S32, shape));
}

// Of the arrays with a row for each token.
i64 batch_of_tokens(const Append& append) { return append.token_starts ? 1 : append.batch; }

Strided tokens_in(const ffi::AnyBuffer& buffer, const char* name, const AppendCall& call, i64 heads,
                  i64 channels) {
  const i64 batch = batch_of_tokens(call.append), tokens = call.append.tokens;
  return {checked_data(buffer, name, call.type, {batch, tokens, heads, channels}),
          call.append.token_starts ? 0 : tokens * heads * channels, channels, heads * channels};
}

void parse_new_tokens(const CallFrame& frame, AppendCall& call) {
  Append& append = call.append;
  const auto operand = [&](const char* name, i64 heads, i64 channels) {
    return tokens_in(frame.operand(name), name, call, heads, channels);
  };
  const bool changes_query = frame.has("cos") || frame.has("query_factors");
  if (frame.has("packed")) {
    const int all_heads = checked_size(frame.operand("packed").dimensions()[2], "packed's heads");
    append.heads = all_heads - 2 * append.kv_heads;
    require(append.heads > 0 && append.head_dim == append.value_dim,
            "packed must hold query, key and value heads of one size");
    append.query = append.key = append.value = operand("packed", all_heads, append.head_dim);
    const i64 head_bytes = append.head_dim * ffi::ByteWidth(call.type);
    append.key.data = static_cast<char*>(append.query.data) + append.heads * head_bytes;
    append.value.data = static_cast<char*>(append.key.data) + append.kv_heads * head_bytes;
  } else {
    if (!append.read_only) append.key = operand("key", append.kv_heads, append.head_dim);
    if (append.stores_values) append.value = operand("value", append.kv_heads, append.value_dim);
    require(append.stores_values || !frame.has("value"), "value needs key and value_cache");
    if (!changes_query) return;
    const Shape query = shape_of(frame.operand("query"));
    require(query.size() == 4, "query must be [B, T, N, D]");
    append.heads = checked_size(query[2], "the number of heads");
    append.query = operand("query", append.heads, append.head_dim);
  }
  if (!changes_query) {
    append.heads = 0;
    return;
  }
  append.rotated_query = tokens_in(frame.result("rotated_query"), "rotated_query", call,
                                   append.heads, append.head_dim);
}

void parse_rotary(const CallFrame& frame, AppendCall& call) {
  Append& append = call.append;
  const Shape table = shape_of(frame.operand("cos"));
  call.table_type = frame.operand("cos").element_type();
  require_float(call.table_type, "cos");
  require(table.size() == 2 && table[0] > 0 && table[1] > 0 && 2 * table[1] <= append.head_dim,
          "cos must be [rows, pairs], not empty, with no more pairs than a head has");
  const int start = frame.attribute_or<int32_t>("rotary_start", 0);
  require(start == 0 || start == append.head_dim - 2 * table[1],
          "rotary_start must choose a head's first or last channels");
  append.rotary = {frame.operand("cos").untyped_data(),
                   checked_data(frame.operand("sin"), "sin", call.table_type, table),
                   checked_size(table[0], "the rotary table's length"),
                   int(table[1]),
                   start,
                   frame.attribute<bool>("interleaved")};
}

void parse_factors(const CallFrame& frame, AppendCall& call) {
  Append& append = call.append;
  const auto factors = [&](const char* name, int channels) {
    return optional<float>(frame, name, ffi::F32, {append.kv_heads, channels});
  };
  append.key_store.factors = factors("key_factors", append.head_dim);
  append.value_store.factors = factors("value_factors", append.value_dim);
  append.query_factors = factors("query_factors", append.head_dim);
  const bool is_fixed = call.cache_type != call.type && !append.key_store.scales.data;
  require(
      is_fixed || !(append.key_store.factors || append.value_store.factors || append.query_factors),
      "only an 8-bit cache with no scales takes factors");
  require(!is_fixed || ((append.read_only || append.key_store.factors) &&
                        (!append.stores_values || append.value_store.factors)),
          "an 8-bit cache needs scales or factors");
  require(!append.query_factors || (append.kv_heads > 0 && append.heads % append.kv_heads == 0),
          "query_factors need a whole group of query heads for each KV head");
}

void parse_admission(const CallFrame& frame, Append& append) {
  const i64 batch = append.batch;
  append.new_lengths = optional<int>(frame, "new_lengths", ffi::S32, {batch});
  append.allowed = optional<u8>(frame, "allowed", ffi::PRED, {batch});
  append.positions =
      optional<int>(frame, "positions", ffi::S32, {batch_of_tokens(append), append.tokens});
  append.window = optional<int>(frame, "window", ffi::S32, {2});
  append.causal = frame.attribute_or("causal", true);
  require(append.window || !append.index.circular(), "a circular cache needs a window");
}

}  // namespace

const int* parse_repeated_table(const CallFrame& frame, const char* name) {
  if (!frame.has(name)) return nullptr;
  const ffi::AnyBuffer buffer = frame.operand(name);
  require(buffer.element_type() == ffi::S32 && buffer.element_count() > 0,
          std::string(name) + " must be int32, and not empty");
  return static_cast<const int*>(buffer.untyped_data());
}

CacheBuffers parse_cache(const CallFrame& frame, ffi::DataType type, i64 batch, int kv_heads) {
  CacheBuffers cache{};
  CacheIndex& index = cache.index;
  index.layer = parse_repeated_table(frame, "layer");
  index.page_table = parse_repeated_table(frame, "page_table");
  cache.latent = !frame.has("value_cache");
  const Shape key = shape_of(frame.operand("key_cache"));
  const Shape value = cache.latent ? key : shape_of(frame.operand("value_cache"));
  const size_t rank = key.size(), least_rank = index.layer ? 5 : 4;
  const bool paged = index.page_table, circular = frame.attribute_or("circular", false);
  require((paged ? rank == least_rank : rank >= least_rank) && value.size() == rank,
          "a cache must have four axes, or five with `layer`");
  Shape batch_axes{batch};
  if (rank > least_rank) {
    batch_axes.assign(key.begin(), key.end() - (least_rank - 1));
    i64 sequences = 1;
    for (const i64 size : batch_axes) sequences *= size;
    require(sequences == batch, "a cache's batch axes must have an entry for each sequence");
  }
  require(!paged || !circular, "a pool of pages cannot be circular");
  index.layers = index.layer ? checked_size(key[paged ? 1 : rank - 3], "the number of layers") : 1;
  index.pages = paged ? checked_size(key[rank - 3], "the number of pages") : 1;
  index.page_size = checked_size(key[rank - 2], "a cache's length");
  index.table_width = circular ? 2 : 1;
  if (paged) {
    const Shape table = shape_of(frame.operand("page_table"));
    require(table.size() >= 2 && table[table.size() - 2] == batch,
            "page_table must have a row for each sequence");
    index.table_width = checked_size(table.back(), "page_table's width");
  }
  cache.keys = checked_size(i64(index.table_width) * index.page_size, "a cache's capacity");
  cache.head_dim = checked_size(key.back(), "the head size");
  cache.value_dim = checked_size(value.back(), "the value head size");
  require(index.layers > 0 && index.pages > 0 && cache.keys > 0, "a cache must not be empty");
  require(i64(index.pages) * index.page_size < i64(1) << 31, "a pool must have under 2^31 slots");

  const ffi::DataType stored = frame.operand("key_cache").element_type();
  const bool is_8_bit = stored == ffi::F8E4M3FN || stored == ffi::S8;
  require(!is_8_bit || type != ffi::F64, "an 8-bit cache takes 16- or 32-bit tokens");
  cache.type = is_8_bit ? stored : type;

  // `trailing` is the channels, or nothing for scales.
  const auto strided = [&](const char* name, ffi::DataType type, const Shape& trailing) -> Strided {
    Shape shape = paged ? Shape{} : batch_axes;
    shape.push_back(kv_heads);
    if (index.layer) shape.push_back(index.layers);
    if (paged) shape.push_back(index.pages);
    shape.push_back(index.page_size);
    shape.insert(shape.end(), trailing.begin(), trailing.end());
    const i64 channels = trailing.empty() ? 1 : trailing[0];
    const i64 head_stride = i64(index.layers) * index.pages * index.page_size * channels;
    return {checked_data(frame.operand(name), name, type, shape),
            paged ? 0 : kv_heads * head_stride, head_stride, channels};
  };
  cache.key = cache.value = strided("key_cache", cache.type, {cache.head_dim});
  if (!cache.latent) cache.value = strided("value_cache", cache.type, {cache.value_dim});
  require(frame.has("value_scales") == (frame.has("key_scales") && !cache.latent),
          "value_scales go with key_scales and value_cache");
  if (frame.has("key_scales")) {
    require(is_8_bit, "only an 8-bit cache has scales");
    cache.key_scales = cache.value_scales = strided("key_scales", ffi::F32, {});
    if (!cache.latent) cache.value_scales = strided("value_scales", ffi::F32, {});
  }
  return cache;
}

int* parse_new_lengths(const CallFrame& frame, const CacheIndex& index, i64 batch,
                       std::vector<Copy>& copies) {
  given_lengths(frame, index, batch);
  return static_cast<int*>(updated(frame, "lengths", "new_cache_lengths", copies));
}

AppendCall parse_append(const CallFrame& frame, bool advances_lengths) {
  AppendCall call{};
  Append& append = call.append;
  append.read_only = !frame.has("packed") && !frame.has("key");
  require(!append.read_only || !(frame.has("new_key_cache") || frame.has("new_cache_lengths")),
          "a step with no key changes neither the cache nor its lengths");
  const ffi::AnyBuffer tokens = frame.operand(frame.has("packed") ? "packed"
                                              : append.read_only  ? "query"
                                                                  : "key");
  const Shape given = shape_of(tokens), bounds = shape_of(frame.result("bounds"));
  require(given.size() == 4 && bounds.size() == 3,
          "new tokens must be [B, T, heads, D] and bounds [B, K, 4]");
  call.type = tokens.element_type();
  require_float(call.type, "the new tokens");
  const bool has_starts = frame.has("token_starts");
  require(!has_starts || !(frame.has("packed") || frame.has("new_lengths")),
          "token_starts goes with neither packed nor new_lengths");
  const i64 batch = append.batch =
      checked_size(has_starts ? bounds[0] : given[0], "the batch size");
  append.token_starts = optional<int>(frame, "token_starts", ffi::S32, {batch + 1});
  append.tokens = checked_size(given[1], "the number of new tokens");
  append.kv_heads = checked_size(bounds[1], "the number of KV heads");

  const CacheBuffers cache = parse_cache(frame, call.type, batch, append.kv_heads);
  call.cache_type = cache.type;
  append.key_store = {cache.key, cache.key_scales, nullptr};
  append.value_store = {cache.value, cache.value_scales, nullptr};
  append.stores_values = !append.read_only && !cache.latent;
  append.index = cache.index;
  append.longest = cache.index.circular() ? kLongestCircular : cache.keys;
  append.head_dim = cache.head_dim;
  append.value_dim = cache.value_dim;
  require(!cache.latent || !frame.has("packed"), "packed needs a value_cache");
  require(batch * cache.index.table_width < i64(1) << 31,
          "page_table must have under 2^31 entries");
  parse_new_tokens(frame, call);
  if (frame.has("cos")) parse_rotary(frame, call);
  parse_factors(frame, call);
  parse_admission(frame, append);

  append.lengths = advances_lengths && !append.read_only
                       ? parse_new_lengths(frame, cache.index, batch, call.copies)
                       : given_lengths(frame, cache.index, batch);
  const auto update = [&](Store& store, const std::string& name) {
    store.rows.data = updated(frame, name + "_cache", "new_" + name + "_cache", call.copies);
    if (!store.scales.data) return;
    store.scales.data = updated(frame, name + "_scales", "new_" + name + "_scales", call.copies);
  };
  if (!append.read_only) update(append.key_store, "key");
  if (append.stores_values) update(append.value_store, "value");
  append.bounds = static_cast<Bounds*>(
      checked_data(frame.result("bounds"), "bounds", ffi::S32, {batch, append.kv_heads, 4}));
  append.query_offsets = static_cast<int*>(checked_data(
      frame.result("query_offset"), "query_offset", ffi::S32, {batch, append.kv_heads}));
  return call;
}

std::vector<Copy> parse_unchanged_cache(const CallFrame& frame) {
  std::vector<Copy> copies;
  if (!frame.has("new_key_cache") && !frame.has("new_value_cache")) return copies;
  for (const std::string name : {"key_cache", "value_cache", "key_scales", "value_scales"}) {
    if (frame.has(name) || frame.has("new_" + name)) updated(frame, name, "new_" + name, copies);
  }
  return copies;
}

}  // namespace jax_gqa
