#include "attention_call.h"

#include <algorithm>
#include <initializer_list>
#include <vector>

namespace jax_gqa {
namespace {

// Kernels add two lengths in 32 bits.
constexpr i64 kMaxSize = i64(1) << 29;

int checked_size(i64 size, const char* what) {
  if (size > kMaxSize) {
    throw std::invalid_argument(std::string(what) + " is " + std::to_string(size) +
                                "; the limit is " + std::to_string(kMaxSize));
  }
  return int(size);
}

template <class Sizes>
std::string describe(ffi::DataType type, const Sizes& sizes) {
  std::string text = "type " + std::to_string(int(type)) + " and shape [";
  for (size_t i = 0; i < sizes.size(); ++i) text += (i ? "," : "") + std::to_string(sizes[i]);
  return text + "]";
}

enum class Side { kOperand, kResult };

// Takes the sizes from query, key and value, and holds every other buffer to them.
class Decoder {
 public:
  explicit Decoder(const CallFrame& frame)
      : frame_(frame), token_major_(frame.attribute<std::string_view>("token_major")) {
    const auto query = frame.operand("query").dimensions();  // [..., K, G, T, D]
    const auto value = frame.operand("value").dimensions();  // [..., K, S, Dv]
    const size_t rank = query.size();
    require(rank >= 4 && value.size() == rank - 1,
            "query must be [..., K, G, T, D] and value [..., K, S, Dv]");
    leading_.assign(query.begin(), query.end() - 3);
    shape.batch = 1;
    for (size_t axis = 0; axis + 4 < rank; ++axis) shape.batch *= query[axis];
    shape.kv_heads = checked_size(query[rank - 4], "the number of KV heads");
    shape.group = checked_size(query[rank - 3], "the group size");
    shape.queries = checked_size(query[rank - 2], "the query length");
    shape.head_dim = checked_size(query[rank - 1], "the head size");
    shape.keys = checked_size(value[rank - 3], "the key length");
    shape.value_dim = checked_size(value[rank - 2], "the value head size");
    checked_size(shape.heads(), "the number of heads");

    type = frame.operand("query").element_type();
    require(type == ffi::BF16 || type == ffi::F16 || type == ffi::F32 || type == ffi::F64,
            "query must be bfloat16, float16, float32 or float64");
  }

  // A dense buffer [..., K, *trailing].
  void* dense(Side side, const char* name, ffi::DataType wanted_type,
              std::initializer_list<int64_t> trailing) const {
    const ffi::AnyBuffer buffer =
        side == Side::kResult ? frame_.result(name) : frame_.operand(name);
    std::vector<int64_t> wanted = leading_;
    wanted.insert(wanted.end(), trailing);
    const auto sizes = buffer.dimensions();
    if (buffer.element_type() != wanted_type ||
        !std::equal(sizes.begin(), sizes.end(), wanted.begin(), wanted.end())) {
      throw std::invalid_argument(std::string(name) + " has " +
                                  describe(buffer.element_type(), sizes) + " but needs " +
                                  describe(wanted_type, wanted));
    }
    return buffer.untyped_data();
  }

  void* statistic(Side side, const char* name) const {
    return dense(side, name, type == ffi::F64 ? ffi::F64 : ffi::F32, {shape.group, shape.queries});
  }

  Strided per_query(Side side, const char* name, int channels) const {
    void* data = dense(side, name, type, {shape.group, shape.queries, channels});
    return strided(name, data, shape.heads(), shape.queries, channels);
  }

  Strided per_key(Side side, const char* name, int channels) const {
    void* data = dense(side, name, type, {shape.keys, channels});
    return strided(name, data, shape.kv_heads, shape.keys, channels);
  }

  AttentionShape shape;
  ffi::DataType type;

 private:
  // The FFI does not report layouts, so the call lists the buffers that are [batch, row, head].
  Strided strided(const char* name, void* data, i64 heads, i64 rows, i64 channels) const {
    const i64 batch_stride = heads * rows * channels;
    if (position_in(token_major_, name)) return {data, batch_stride, channels, heads * channels};
    return {data, batch_stride, rows * channels, channels};
  }

  const CallFrame& frame_;
  std::string_view token_major_;
  std::vector<int64_t> leading_;
};

AttentionCall decode_shared(const CallFrame& frame, const Decoder& decoder, Side output_side) {
  const AttentionShape& shape = decoder.shape;
  AttentionCall call{};
  call.type = decoder.type;
  call.shape = shape;
  call.query = decoder.per_query(Side::kOperand, "query", shape.head_dim);
  call.key = decoder.per_key(Side::kOperand, "key", shape.head_dim);
  call.value = decoder.per_key(Side::kOperand, "value", shape.value_dim);
  call.bounds = static_cast<const Bounds*>(
      decoder.dense(Side::kOperand, "bounds", ffi::S32, {sizeof(Bounds) / 4}));
  call.scale = frame.attribute<double>("scale");
  call.dropout = {255, 1.0f};
  if (frame.has("stream")) {
    call.stream = static_cast<const DropoutStream*>(decoder.dense(
        Side::kOperand, "stream", ffi::U32, {shape.group, sizeof(DropoutStream) / 4}));
    call.dropout = {frame.attribute<uint32_t>("dropout_threshold"),
                    frame.attribute<float>("dropout_rescale")};
    require(call.dropout.threshold <= 255, "dropout_threshold must be a byte");
  }
  call.output = decoder.per_query(output_side, "output", shape.value_dim);
  call.row_max = decoder.statistic(output_side, "row_max");
  call.log_sum = decoder.statistic(output_side, "log_sum");
  return call;
}

}  // namespace

AttentionCall decode_forward(const CallFrame& frame) {
  return decode_shared(frame, Decoder(frame), Side::kResult);
}

AttentionGradCall decode_backward(const CallFrame& frame) {
  const Decoder decoder(frame);
  const AttentionShape& shape = decoder.shape;
  AttentionGradCall call{};
  static_cast<AttentionCall&>(call) = decode_shared(frame, decoder, Side::kOperand);
  call.output_grad = decoder.per_query(Side::kOperand, "output_grad", shape.value_dim);
  if (frame.has("lse_grad")) call.lse_grad = decoder.statistic(Side::kOperand, "lse_grad");
  call.query_grad = decoder.per_query(Side::kResult, "query_grad", shape.head_dim);
  call.key_grad = decoder.per_key(Side::kResult, "key_grad", shape.head_dim);
  call.value_grad = decoder.per_key(Side::kResult, "value_grad", shape.value_dim);
  return call;
}

}  // namespace jax_gqa
