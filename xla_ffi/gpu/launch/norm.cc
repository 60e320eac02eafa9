// Fills in the norm kernels' arguments from this device's buffers, and launches them.
// jax_gqa/_norm/gpu.py is the other side of the contract.
#include <algorithm>
#include <cstdint>

#include "buffer_checks.h"
#include "kernels/norm/params.h"
#include "passes.h"

namespace jax_gqa::norm {
namespace {

constexpr i64 kMostThreads = (i64(1) << 32) - 1;  // of a grid, on AMD
constexpr i64 kMostRows = i64(1) << 31;           // of a group, which kernels count in 32 bits

// Adds an axis on the major side of `axes`.
void extend(Axes& axes, i64 size, i64 stride) {
  if (size == 1) return;
  const int last = axes.count - 1;
  if (last >= 0 && axes.sizes[last] * axes.strides[last] == stride) {
    axes.sizes[last] *= size;
    return;
  }
  require(axes.count < kMostAxes, "groups and rows alternate too often");
  axes.sizes[axes.count] = size;
  axes.strides[axes.count++] = stride;
}

// x is [groups..., rows..., columns]. The attribute `order` has a g or an r for each of those
// leading axes, as they follow each other in memory.
class Call {
 public:
  Call(const CallFrame& frame, Inputs& inputs) : frame_(frame), inputs_(inputs) {
    elements_ = shape_of(frame.operand("x"));
    const auto order = frame.attribute<std::string_view>("order");
    require(elements_.size() == order.size() + 1, "x has another rank than `order` describes");
    require(frame.operand("x").element_count() > 0, "the GPU kernels take no empty arrays");
    groups_.assign(elements_.begin(),
                   elements_.begin() + std::count(order.begin(), order.end(), 'g'));
    rows_.assign(elements_.begin(), elements_.end() - 1);
    place_rows(order);

    inputs.columns = checked_size(elements_.back(), "the length of a row");
    inputs.inverse_columns = 1.0 / inputs.columns;
    const bool is_chunked = inputs.columns > trait("chunk_columns");
    require(inputs.columns % trait("width") == 0 && is_chunked == bool(trait("chunked")),
            "the kernel was compiled for rows of another length");
    require(operands() <= kMostOperands, "there are too many operands");
    for (int i = 0; i < operands(); ++i) {
      const std::string name = name_of(i);
      inputs.operands[i] =
          data(frame.operand(name), name, trait(name + "_bytes"), shape_for(varies(i)));
    }
  }

  int trait(const std::string& name) const { return frame_.attribute<int32_t>(name); }
  int operands() const { return trait("operands"); }
  static std::string name_of(int operand) { return "operand" + std::to_string(operand); }
  Varies varies(int operand) const { return Varies(trait(name_of(operand) + "_varies")); }

  // Arrays of x's shape, with the type of `like`: x, residual, sum or output.
  void* input(const std::string& name, const std::string& like) const {
    return data(frame_.operand(name), name, trait(like + "_bytes"), elements_);
  }
  void* result(const std::string& name, const std::string& like) const {
    return data(frame_.result(name), name, trait(like + "_bytes"), elements_);
  }
  // Each group has a copy.
  const float* epsilon_array() const {
    return static_cast<float*>(
        checked_data(frame_.operand("epsilon"), "epsilon", ffi::F32, with(groups_, 1)));
  }
  float* statistics(const ffi::AnyBuffer& buffer) const {
    return static_cast<float*>(
        checked_data(buffer, "statistics", ffi::F32, with(rows_, trait("statistics"))));
  }

  void* operand_grad(int operand) const {
    const std::string name = name_of(operand) + "_grad";
    const Varies kind = varies(operand);
    const int bytes = kind == Varies::kByElement ? trait(name_of(operand) + "_bytes") : 4;
    return data(frame_.result(name), name, bytes,
                shape_for(kind == Varies::kByGroup ? Varies::kByRow : kind));
  }

  // Gives each team one row, unless that takes more blocks than `most`. Returns how many it takes.
  u32 share_out_rows(i64 most = kMostThreads) const {
    const i64 grid_limit = kMostThreads / trait("threads");
    require(inputs_.group_count <= grid_limit,
            "there are more than " + std::to_string(grid_limit) + " different scales or biases");
    inputs_.blocks_per_group = std::clamp<i64>(std::min(most, grid_limit) / inputs_.group_count, 1,
                                               divide_up(inputs_.rows_per_group, trait("teams")));
    return inputs_.group_count * inputs_.blocks_per_group;
  }

 private:
  static Shape with(Shape shape, i64 last) {
    shape.push_back(last);
    return shape;
  }

  Shape shape_for(Varies kind) const {
    const bool has_rows = kind == Varies::kByElement || kind == Varies::kByRow;
    const bool has_columns = kind == Varies::kByElement || kind == Varies::kByColumn;
    return with(has_rows ? rows_ : groups_, has_columns ? elements_.back() : 1);
  }

  void place_rows(std::string_view order) {
    size_t next_group = groups_.size(), next_row = rows_.size();
    i64 group_count = 1, rows_per_group = 1;
    for (auto letter = order.rbegin(); letter != order.rend(); ++letter) {
      const bool of_groups = *letter == 'g';
      const i64 size = rows_[of_groups ? --next_group : --next_row];
      extend(of_groups ? inputs_.groups : inputs_.rows, size, group_count * rows_per_group);
      (of_groups ? group_count : rows_per_group) *= size;
    }
    require(std::max(group_count, rows_per_group) <= kMostRows, "a norm takes at most 2^31 rows");
    inputs_.group_count = group_count;
    inputs_.rows_per_group = rows_per_group;
  }

  void* data(const ffi::AnyBuffer& buffer, const std::string& name, size_t element_bytes,
             const Shape& shape) const {
    require(ffi::ByteWidth(buffer.element_type()) == element_bytes,
            "the kernel was compiled for another type of " + name);
    void* first = checked_data(buffer, name.c_str(), buffer.element_type(), shape);
    const size_t width = std::min<i64>(shape.back(), trait("width"));
    const size_t alignment = std::min<size_t>(16, element_bytes * width);
    require(reinterpret_cast<uintptr_t>(first) % alignment == 0,
            name + " must start at a multiple of " + std::to_string(alignment) + " bytes");
    return first;
  }

  const CallFrame& frame_;
  Inputs& inputs_;
  Shape elements_, rows_, groups_;
};

std::string kernel_name(const CallFrame& frame) {
  return std::string(frame.attribute<std::string_view>("kernel"));
}

}  // namespace

Program Forward::load(Stream stream, const CallFrame& frame) {
  return {stream, frame, {kernel_name(frame).c_str()}};
}

void Forward::launch(const Program& program, const CallFrame& frame) {
  ForwardParams params{};
  const Call call(frame, params);
  params.x = call.input("x", "x");
  params.epsilon = frame.attribute<float>("epsilon");
  if (call.trait("has_epsilon_array")) params.epsilon_array = call.epsilon_array();
  params.output = call.result("output", "output");
  if (call.trait("has_residual")) {
    params.residual = call.input("residual", "residual");
    params.sum = call.result("sum", "sum");
  }
  if (frame.has("statistics")) params.statistics = call.statistics(frame.result("statistics"));
  const u32 blocks = call.share_out_rows();
  program.launch(0, blocks, call.trait("threads"), params);
}

Program Backward::load(Stream stream, const CallFrame& frame) {
  return {stream, frame, {kernel_name(frame).c_str(), "jax_gqa_norm_sum_blocks"}};
}

void Backward::launch(const Program& program, const CallFrame& frame) {
  BackwardParams params{};
  const Call call(frame, params);
  params.statistics = call.statistics(frame.operand("statistics"));
  params.x = call.input("x", "sum");
  params.output_grad = call.input("output_grad", "output");
  if (call.trait("has_residual")) params.sum_grad = call.input("sum_grad", "sum");
  params.x_grad = call.result("x_grad", "x");
  if (call.trait("has_residual_grad")) {
    params.residual_grad = call.result("residual_grad", "residual");
  }
  std::vector<int> by_column;
  for (int i = 0; i < call.operands(); ++i) {
    if (!call.trait(Call::name_of(i) + "_has_gradient")) continue;
    params.operand_grads[i] = call.operand_grad(i);
    if (call.varies(i) == Varies::kByColumn) by_column.push_back(i);
  }
  if (by_column.empty()) {
    const u32 blocks = call.share_out_rows();
    return program.launch(0, blocks, call.trait("threads"), params);
  }

  // Each block leaves a row of sums, so there are no more blocks than can run at once. Their rows
  // are fixed, as the sums' order must be, so none should wait for a multiprocessor that a
  // collective holds. Memory is the limit, and a sixteenth of them is not missed.
  const int multiprocessors = program.multiprocessors() - program.multiprocessors() / 16;
  const ffi::AnyBuffer scratch = frame.result("block_sums");
  const i64 room = scratch.size_bytes() / (sizeof(float) * by_column.size() * params.columns);
  const u32 blocks =
      call.share_out_rows(std::min<i64>(room, multiprocessors * call.trait("resident_blocks")));
  const bool needs_sum = params.blocks_per_group > 1;
  float* unused = static_cast<float*>(scratch.untyped_data());
  for (int i : by_column) {
    params.block_sums[i] = needs_sum ? unused : static_cast<float*>(params.operand_grads[i]);
    if (needs_sum) unused += i64(blocks) * params.columns;
  }
  program.launch(0, blocks, call.trait("threads"), params);
  if (!needs_sum) return;
  const i64 waves = params.group_count * divide_up(params.columns, kFinishColumns);
  program.launch(1, divide_up(waves * call.trait("lanes"), kFinishThreads), kFinishThreads, params);
}

}  // namespace jax_gqa::norm
