// Lets XLA's CPU back end call a GPU handler: gives it a stream, and each buffer in guarded memory
// of its own. Operands cannot be written there, and results and workspaces start as NaN.
#include <array>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

#include "guarded_memory.h"
#include "xla/ffi/api/c_api.h"

extern "C" {
void* bridge_streams[8];  // one for each device
}

namespace {

struct Stages {
  XLA_FFI_Handler *initialize, *execute;
};

std::vector<Stages> bound;
thread_local void* stream;

size_t element_bytes(XLA_FFI_DataType type) {
  switch (type) {
    case XLA_FFI_DataType_S16:
    case XLA_FFI_DataType_U16:
    case XLA_FFI_DataType_F16:
    case XLA_FFI_DataType_BF16:
      return 2;
    case XLA_FFI_DataType_S32:
    case XLA_FFI_DataType_U32:
    case XLA_FFI_DataType_F32:
      return 4;
    case XLA_FFI_DataType_S64:
    case XLA_FFI_DataType_U64:
    case XLA_FFI_DataType_F64:
    case XLA_FFI_DataType_C64:
      return 8;
    case XLA_FFI_DataType_C128:
      return 16;
    default:  // bool, the 8-bit integers and every float8
      return 1;
  }
}

size_t bytes_of(const XLA_FFI_Buffer& buffer) {
  size_t bytes = element_bytes(buffer.dtype);
  for (int axis = 0; axis < buffer.rank; ++axis) bytes *= buffer.dims[axis];
  return bytes;
}

// The buffers of a call, moved. A result that takes over an operand's memory still does.
class DeviceBuffers {
 public:
  explicit DeviceBuffers(XLA_FFI_CallFrame& frame) {
    moved_.reserve(frame.rets.size + frame.args.size);
    for (int i = 0; i < frame.rets.size; ++i) move(frame.rets.rets[i], /*is_result=*/true);
    for (int i = 0; i < frame.args.size; ++i) move(frame.args.args[i], /*is_result=*/false);
    for (auto& moved : moved_) pointers_.push_back(&moved);
    frame.rets.rets = pointers_.data();
    frame.args.args = pointers_.data() + frame.rets.size;
    for (auto& [host, copy] : copies_) {
      if (!copy.is_result) copy.memory.forbid_writes();
    }
  }

  // False if something was written beside a result.
  bool copy_back() const {
    for (const auto& [host, copy] : copies_) {
      if (!copy.is_result) continue;
      if (!copy.memory.margins_are_intact()) return false;
      std::memcpy(host.first, copy.memory.data(), host.second);
    }
    return true;
  }

 private:
  struct Copy {
    Copy(size_t bytes, bool is_result) : memory(bytes), is_result(is_result) {}
    emulator::GuardedMemory memory;
    bool is_result;
  };

  void move(void* original, bool is_result) {
    XLA_FFI_Buffer& buffer = moved_.emplace_back(*static_cast<XLA_FFI_Buffer*>(original));
    const size_t bytes = bytes_of(buffer);
    const Copy& copy = copies_.try_emplace({buffer.data, bytes}, bytes, is_result).first->second;
    if (!is_result) std::memcpy(copy.memory.data(), buffer.data, bytes);
    buffer.data = copy.memory.data();
  }

  std::map<std::pair<void*, size_t>, Copy> copies_;
  std::vector<XLA_FFI_Buffer> moved_;
  std::vector<void*> pointers_;
};

XLA_FFI_Error* call(const Stages& stages, XLA_FFI_CallFrame frame) {
  if (frame.extension_start) return stages.execute(&frame);  // XLA asks for the metadata

  XLA_FFI_Api api = *frame.api;
  XLA_FFI_DeviceOrdinal_Get_Args device = {sizeof(device), nullptr, frame.ctx, 0};
  if (XLA_FFI_Error* error = api.XLA_FFI_DeviceOrdinal_Get(&device)) return error;
  stream = bridge_streams[device.device_ordinal];
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* request) -> XLA_FFI_Error* {
    request->stream = stream;
    return nullptr;
  };
  frame.api = &api;

  const DeviceBuffers buffers(frame);
  frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  if (XLA_FFI_Error* error = stages.initialize(&frame)) return error;
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  if (XLA_FFI_Error* error = stages.execute(&frame)) return error;
  if (buffers.copy_back()) return nullptr;
  XLA_FFI_Error_Create_Args error = {sizeof(error), nullptr, "a write outside the buffers",
                                     XLA_FFI_Error_Code_INTERNAL};
  return api.XLA_FFI_Error_Create(&error);
}

// A handler is a bare function, so each needs code of its own.
template <size_t... kIndex>
constexpr auto handlers(std::index_sequence<kIndex...>) {
  return std::array<XLA_FFI_Handler*, sizeof...(kIndex)>{
      [](XLA_FFI_CallFrame* frame) { return call(bound[kIndex], *frame); }...};
}

}  // namespace

// A CPU handler that runs both stages of a GPU handler.
extern "C" XLA_FFI_Handler* bridge_bind(XLA_FFI_Handler* initialize, XLA_FFI_Handler* execute) {
  bound.push_back({initialize, execute});
  return handlers(std::make_index_sequence<64>()).at(bound.size() - 1);
}
