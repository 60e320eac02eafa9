#include "attention_call.h"

#include <initializer_list>

#include "cache_call.h"

namespace jax_gqa {
namespace {

enum class Side { kOperand, kResult };

// The query's shape, [..., K, G, T, D], with a batch axis of B even if the tokens are packed.
Shape shape_by_sequence(const CallFrame& frame, const ffi::AnyBuffer& rows) {
  Shape shape = shape_of(rows);
  if (!frame.has("token_starts")) return shape;
  require(frame.has("key_cache") && !frame.has("packed"),
          "token_starts needs a cache, and a query of its own");
  const size_t batch_axis = frame.has("page_table");
  require(shape.size() == 5 && shape[batch_axis] == 1,
          "with token_starts, query must have one batch axis, of size 1");
  const Shape starts = shape_of(frame.operand("token_starts"));
  require(!starts.empty() && starts.back() > 0, "token_starts must be [B + 1]");
  shape[batch_axis] = starts.back() - 1;
  return shape;
}

// Takes the sizes from query, key and value, and holds every other buffer to them.
class Parser {
 public:
  explicit Parser(const CallFrame& frame)
      : frame_(frame), token_major_(frame.attribute<std::string_view>("token_major")) {
    const ffi::AnyBuffer rows =
        frame.has("packed") ? frame.result("output") : frame.operand("query");
    const Shape query = shape_by_sequence(frame, rows), of_rows = shape_of(rows);
    const size_t rank = query.size();
    require(rank >= 4, "query must be [..., K, G, T, D]");
    leading_.assign(query.begin(), query.end() - 3);
    leading_of_rows_.assign(of_rows.begin(), of_rows.end() - 3);
    Shape batch_first = leading_;
    if (frame.has("page_table")) std::reverse(batch_first.begin(), batch_first.end());
    shape.batch = 1;
    for (size_t axis = 0; axis + 4 < rank; ++axis) shape.batch *= batch_first[axis];
    shape.kv_heads = checked_size(batch_first.back(), "the number of KV heads");
    shape.group = checked_size(query[rank - 3], "the group size");
    shape.queries = checked_size(query[rank - 2], "the query length");
    shape.head_dim = checked_size(query[rank - 1], "the head size");
    checked_size(shape.heads(), "the number of heads");

    type = rows.element_type();
    require_float(type, "query");
    wide = type == ffi::F64 ? ffi::F64 : ffi::F32;

    if (frame.has("key_cache")) {
      require(rank == 5, "a call on a cache has one batch axis");
      cache = parse_cache(frame, type, shape.batch, shape.kv_heads);
      require(cache->head_dim == shape.head_dim, "query and key_cache must have one head size");
      shape.keys = cache->keys;
      shape.value_dim = cache->value_dim;
      if (cache->latent) {
        const Shape output = shape_of(frame.result("output"));
        require(!output.empty() && output.back() <= shape.head_dim,
                "a latent cache's values must be no wider than its keys");
        shape.value_dim = int(output.back());
      }
    } else {
      const Shape value = shape_of(frame.operand("value"));
      require(value.size() == rank - 1, "value must be [..., K, S, Dv]");
      shape.keys = checked_size(value[rank - 3], "the key length");
      shape.value_dim = checked_size(value[rank - 2], "the value head size");
    }
  }

  // [..., K, G]
  Shape heads() const {
    Shape heads = leading_;
    heads.push_back(shape.group);
    return heads;
  }

  // A dense buffer [..., K, *trailing].
  void* dense(Side side, const char* name, ffi::DataType wanted_type,
              std::initializer_list<int64_t> trailing) const {
    return checked(side, name, wanted_type, leading_, trailing);
  }

  template <class Element>
  const Element* optional(const char* name, ffi::DataType wanted_type,
                          std::initializer_list<int64_t> trailing) const {
    if (!frame_.has(name)) return nullptr;
    return static_cast<const Element*>(dense(Side::kOperand, name, wanted_type, trailing));
  }

  void* statistic(Side side, const char* name) const { return statistic(side, name, wide); }
  void* statistic(Side side, const char* name, ffi::DataType wanted_type) const {
    return checked(side, name, wanted_type, leading_of_rows_, {shape.group, shape.queries});
  }

  Broadcast per_score(const ffi::AnyBuffer& buffer, const char* name) const {
    const Broadcast array = parse_broadcast(frame_, buffer, name);
    require((array.rows == 1 || array.rows == shape.queries) &&
                (array.columns == 1 || array.columns == shape.keys),
            std::string(name) + " must be broadcastable to [queries, keys]");
    return array;
  }

  Strided per_query(Side side, const char* name, int channels) const {
    return per_query(side, name, type, channels);
  }

  Strided low_bits(Side side) const {
    require(ffi::ByteWidth(type) == 2, "only 16-bit types have low_bits");
    return per_query(side, "low_bits", ffi::U16, shape.value_dim);
  }

  Strided per_key(Side side, const char* name, int channels) const {
    void* data = dense(side, name, type, {shape.keys, channels});
    return strided(name, data, shape.kv_heads, shape.keys, channels);
  }

  Strided query() const {
    if (!frame_.has("packed")) return per_query(Side::kOperand, "query", shape.head_dim);
    const i64 heads = shape.heads() + 2 * shape.kv_heads, row = heads * shape.head_dim;
    return {checked_data(frame_.operand("packed"), "packed", type,
                         {shape.batch, shape.queries, heads, shape.head_dim}),
            shape.queries * row, shape.head_dim, row};
  }

  AttentionShape shape;
  ffi::DataType type, wide;
  std::optional<CacheBuffers> cache;

 private:
  void* checked(Side side, const char* name, ffi::DataType wanted_type, Shape wanted,
                std::initializer_list<int64_t> trailing) const {
    wanted.insert(wanted.end(), trailing);
    return checked_data(side == Side::kResult ? frame_.result(name) : frame_.operand(name), name,
                        wanted_type, wanted);
  }

  Strided per_query(Side side, const char* name, ffi::DataType wanted_type, int channels) const {
    void* data =
        checked(side, name, wanted_type, leading_of_rows_, {shape.group, shape.queries, channels});
    Strided array = strided(name, data, shape.heads(), shape.queries, channels);
    if (frame_.has("token_starts")) array.batch_stride = 0;
    return array;
  }

  // The FFI does not report layouts, so the call lists the buffers that are [batch, row, head].
  Strided strided(const char* name, void* data, i64 heads, i64 rows, i64 channels) const {
    const i64 batch_stride = heads * rows * channels;
    if (token_major_.position_of(name)) return {data, batch_stride, channels, heads * channels};
    return {data, batch_stride, rows * channels, channels};
  }

  const CallFrame& frame_;
  Names token_major_;
  Shape leading_;
  Shape leading_of_rows_;  // of the buffers with a row for each query; differs for packed tokens
};

Broadcast parse_tiles(const CallFrame& frame, const AttentionShape& shape) {
  if (!frame.has("tiles")) return {};
  const Broadcast tiles = parse_broadcast(frame, frame.operand("tiles"), "tiles");
  require(frame.operand("tiles").element_type() == ffi::U8, "tiles must be uint8");
  require((tiles.rows == 1 || tiles.rows == divide_up(shape.queries, kMaskTile)) &&
              (tiles.columns == 1 || tiles.columns == divide_up(shape.keys, kMaskTile)),
          "tiles must be broadcastable to [query tiles, key tiles]");
  return tiles;
}

void parse_score_terms(const CallFrame& frame, const Parser& parser, AttentionInputs& call) {
  const AttentionShape& shape = parser.shape;
  call.scale = frame.attribute<double>("scale");
  call.scales = parser.optional<void>("scale", parser.wide, {});
  call.softcap = frame.attribute<double>("softcap");
  if (frame.has("bias")) {
    call.bias = parser.per_score(frame.operand("bias"), "bias");
    call.bias_type = frame.operand("bias").element_type();
    require_float(call.bias_type, "bias");
  }
  call.slopes = parser.optional<void>("slopes", parser.wide, {shape.group});
  call.query_offsets = parser.optional<int>("query_offset", ffi::S32, {});
  require(!call.slopes == !call.query_offsets, "slopes and query_offset go together");
  if (frame.has("mask")) {
    call.mask = parser.per_score(frame.operand("mask"), "mask");
    require(frame.operand("mask").element_type() == ffi::PRED, "mask must be bool");
  }
  call.query_segments = parser.optional<int>("query_segments", ffi::S32, {shape.queries});
  call.key_segments = parser.optional<int>("key_segments", ffi::S32, {shape.keys});
  require(!call.query_segments == !call.key_segments, "query and key segments go together");
  call.score_aux = parse_aux(frame, parser.heads(), shape.queries, shape.keys, "score_aux");
  call.mask_aux = parse_aux(frame, parser.heads(), shape.queries, shape.keys, "mask_aux");
  call.tiles = parse_tiles(frame, shape);
}

template <class Call>
Call parse_inputs(const CallFrame& frame, const Parser& parser, Side statistics_side,
                  bool has_bounds = true) {
  const AttentionShape& shape = parser.shape;
  Call call{};
  call.type = call.cache_type = parser.type;
  call.batch_invariant = frame.attribute_or("batch_invariant", false);
  call.shape = shape;
  call.query = parser.query();
  if (parser.cache) {
    require(statistics_side == Side::kResult, "a call on a cache has no backward pass");
    call.key = parser.cache->key;
    call.value = parser.cache->value;
    call.cache = parser.cache->index;
    call.cache_type = parser.cache->type;
    call.key_scales = static_cast<const float*>(parser.cache->key_scales.data);
    call.value_scales = static_cast<const float*>(parser.cache->value_scales.data);
    call.latent = parser.cache->latent;
    call.token_starts = parse_repeated_table(frame, "token_starts");
  } else {
    call.key = parser.per_key(Side::kOperand, "key", shape.head_dim);
    call.value = parser.per_key(Side::kOperand, "value", shape.value_dim);
  }
  if (has_bounds) {
    call.bounds = static_cast<const Bounds*>(
        parser.dense(Side::kOperand, "bounds", ffi::S32, {sizeof(Bounds) / 4}));
  }
  call.dropout = {255, 1.0f};
  call.stream =
      parser.optional<DropoutStream>("stream", ffi::U32, {shape.group, sizeof(DropoutStream) / 4});
  call.dropout_rules = parser.optional<DropoutRule>("dropout_rule", ffi::U32, {2});
  require(call.stream || !call.dropout_rules, "dropout_rule needs a stream");
  if (call.stream) {
    call.dropout = {frame.attribute<uint32_t>("dropout_threshold"),
                    frame.attribute<float>("dropout_rescale")};
    require(call.dropout.threshold <= 255, "dropout_threshold must be a byte");
  }
  parse_score_terms(frame, parser, call);
  require(!parser.cache || !(call.stream || call.bias.data || call.mask.data || call.key_segments),
          "a call on a cache takes no dropout, bias, mask or segments");
  call.row_max = parser.statistic(statistics_side, "row_max");
  call.log_sum = parser.statistic(statistics_side, "log_sum");
  return call;
}

}  // namespace

Broadcast parse_broadcast(const CallFrame& frame, const Shape& heads, const ffi::AnyBuffer& buffer,
                          const char* name, bool has_rows) {
  const auto sizes = buffer.dimensions();
  const size_t rank = heads.size() + 2;
  require(sizes.size() + !has_rows == rank,
          std::string(name) + " must have query's number of axes" + (has_rows ? "" : ", less one"));
  Broadcast array{buffer.untyped_data(),
                  has_rows ? checked_size(sizes[rank - 2], name) : 1,
                  checked_size(sizes.back(), name),
                  1,
                  {1}};
  const bool is_paged = heads.size() == 3 && frame.has("page_table");
  i64 count = 1;
  for (size_t place = rank - 2; place-- > 0;) {
    const size_t axis = is_paged && place < 2 ? 1 - place : place;  // [K, B] is [B, K] in memory
    require(sizes[axis] == 1 || sizes[axis] == heads[axis],
            std::string(name) + " must be broadcastable to query's batch and head axes");
    count = checked_size(count * heads[axis], "batch x heads");
    if (heads[axis] == 1) continue;
    if ((sizes[axis] == 1) != (array.run_count % 2 == 0)) {
      require(array.run_count < Broadcast::kMaxRuns,
              std::string(name) + " alternates too often between shared and full batch axes");
      array.runs[array.run_count++] = 1;
    }
    array.runs[array.run_count - 1] *= heads[axis];
  }
  return array;
}

Broadcast parse_broadcast(const CallFrame& frame, const ffi::AnyBuffer& buffer, const char* name,
                          bool has_rows) {
  Shape heads = shape_by_sequence(frame, frame.operand("query"));
  heads.resize(heads.size() - 2);
  return parse_broadcast(frame, heads, buffer, name, has_rows);
}

std::optional<Aux> parse_aux(const CallFrame& frame, const Shape& heads, int queries, int keys,
                             const std::string& field) {
  if (!frame.has_attribute(field + "_kinds")) return std::nullopt;
  const auto letters = frame.attribute<std::string_view>(field + "_kinds");
  require(letters.size() <= kMostAux, field + " has too many arrays");
  Aux aux{};
  for (const char letter : letters) {
    const std::string name = field + std::to_string(aux.count);
    const size_t kind = std::string_view("hrcdt").find(letter);
    require(kind != std::string_view::npos, name + " is of an unknown kind");
    const ffi::AnyBuffer buffer = frame.operand(name);
    const ffi::DataType type = buffer.element_type();
    require(type == ffi::F32 || type == ffi::S32 || type == ffi::U32,
            name + " must be float32, int32 or uint32");
    const Broadcast array = parse_broadcast(frame, heads, buffer, name.c_str(), false);
    const int lengths[] = {1, queries, keys, queries + keys - 1, array.columns};
    require(array.columns == lengths[kind] && array.columns > 0,
            name + " has the wrong length for its kind");
    aux.kinds[aux.count] = AuxKind(kind);
    aux.arrays[aux.count++] = array;
  }
  return aux;
}

AttentionCall parse_forward(const CallFrame& frame, bool has_bounds) {
  const Parser parser(frame);
  auto call = parse_inputs<AttentionCall>(frame, parser, Side::kResult, has_bounds);
  call.sinks = parser.optional<void>("sinks", parser.wide, {parser.shape.group});
  call.output = parser.per_query(Side::kResult, "output", parser.shape.value_dim);
  if (frame.has("low_bits")) call.low_bits = parser.low_bits(Side::kResult);
  if (frame.has("max_logit")) {
    require(!parser.cache, "a call on a cache has no max_logit");
    call.max_logit = static_cast<float*>(parser.statistic(Side::kResult, "max_logit", ffi::F32));
  }
  for (const std::string name : {"output", "row_max", "log_sum"}) {
    if (frame.has("given_" + name)) updated(frame, "given_" + name, name, call.copies);
  }
  return call;
}

AttentionGradCall parse_backward(const CallFrame& frame, bool has_output) {
  const Parser parser(frame);
  const AttentionShape& shape = parser.shape;
  auto call = parse_inputs<AttentionGradCall>(frame, parser, Side::kOperand);
  if (has_output) {
    call.output = parser.per_query(Side::kOperand, "output", shape.value_dim);
    if (ffi::ByteWidth(call.type) == 2) call.low_bits = parser.low_bits(Side::kOperand);
  }
  call.output_grad = parser.per_query(Side::kOperand, "output_grad", shape.value_dim);
  if (frame.has("lse_grad")) call.lse_grad = parser.statistic(Side::kOperand, "lse_grad");
  call.query_grad = parser.per_query(Side::kResult, "query_grad", shape.head_dim);
  call.key_grad = parser.per_key(Side::kResult, "key_grad", shape.head_dim);
  call.value_grad = parser.per_key(Side::kResult, "value_grad", shape.value_dim);
  if (call.scales) call.scale_grad = parser.statistic(Side::kResult, "scale_grad");
  if (frame.has("delta")) call.delta = parser.statistic(Side::kResult, "delta");
  return call;
}

TangentCall parse_tangent(const CallFrame& frame) {
  const Parser parser(frame);
  const AttentionShape& shape = parser.shape;
  auto call = parse_inputs<TangentCall>(frame, parser, Side::kOperand);
  call.sinks = parser.optional<void>("sinks", parser.wide, {shape.group});
  call.output = parser.per_query(Side::kOperand, "output", shape.value_dim);
  if (ffi::ByteWidth(call.type) == 2) call.low_bits = parser.low_bits(Side::kOperand);

  AttentionCall& tangents = call.tangents = call;
  tangents.query = parser.per_query(Side::kOperand, "query_tangent", shape.head_dim);
  tangents.key = parser.per_key(Side::kOperand, "key_tangent", shape.head_dim);
  tangents.value = parser.per_key(Side::kOperand, "value_tangent", shape.value_dim);
  const auto per_head = [&](const char* name) {
    return parser.dense(Side::kOperand, name, parser.wide, {shape.group});
  };
  if (call.scales) tangents.scales = parser.dense(Side::kOperand, "scale_tangent", parser.wide, {});
  if (call.slopes) tangents.slopes = per_head("slopes_tangent");
  if (call.sinks) tangents.sinks = per_head("sinks_tangent");
  tangents.bias = {};
  if (frame.has("bias_tangent")) {
    require(call.bias.data && frame.operand("bias_tangent").element_type() == call.bias_type,
            "bias_tangent must have the type of a bias");
    tangents.bias = parser.per_score(frame.operand("bias_tangent"), "bias_tangent");
  }
  tangents.output = parser.per_query(Side::kResult, "output_tangent", shape.value_dim);
  tangents.log_sum = parser.statistic(Side::kResult, "lse_tangent");
  return call;
}

ScoreGradCall parse_score_grad(const CallFrame& frame) {
  const Parser parser(frame);
  auto call = parse_inputs<ScoreGradCall>(frame, parser, Side::kOperand);
  call.output_grad = parser.per_query(Side::kOperand, "output_grad", parser.shape.value_dim);
  call.delta = parser.statistic(Side::kOperand, "delta");
  call.of_slopes = frame.attribute<bool>("of_slopes");
  require(call.slopes || !call.of_slopes, "the slopes' gradient needs slopes");
  call.sums = parser.per_score(frame.result("score_grad"), "score_grad");
  require(call.sums.columns == parser.shape.keys, "score_grad needs a column for each key");
  call.sums_type = frame.result("score_grad").element_type();
  require_float(call.sums_type, "score_grad");
  return call;
}

AuxGradCall parse_aux_grad(const CallFrame& frame) {
  const Parser parser(frame);
  auto call = parse_inputs<AuxGradCall>(frame, parser, Side::kOperand);
  call.output_grad = parser.per_query(Side::kOperand, "output_grad", parser.shape.value_dim);
  call.delta = parser.statistic(Side::kOperand, "delta");
  require(call.score_aux.has_value(), "the gradient of aux arrays needs a score_mod");
  for (int i = 0; i < call.score_aux->count; ++i) {
    const std::string name = "score_aux_grad" + std::to_string(i);
    if (!frame.has(name)) continue;
    call.grads[i] =
        static_cast<float*>(parser.dense(Side::kResult, name.c_str(), ffi::F32,
                                         {parser.shape.group, call.score_aux->arrays[i].columns}));
  }
  return call;
}

}  // namespace jax_gqa
