// Stands in for libcuda, and holds each request to the limits that cuda.h documents. Its devices
// are the emulator in nvidia/.
//
// In a dry call it runs nothing. So a GPU handler can be called with buffers of any size, which
// have no memory.
#include <cuda.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

#include "code_object.h"
#include "nvidia/launch.h"
#include "nvidia/numbers.h"
#include "nvidia/tensor_map.h"
#include "xla/ffi/api/c_api.h"

namespace ptx = emulator::ptx;

struct CUfunc_st {
  std::string name;
  const ptx::Kernel* kernel;
  unsigned shared_bytes = 48 << 10;
};

// As in hip_runtime.cc, whose streams serve for both vendors.
struct CUstream_st {
  int device;
};
struct CUctx_st {
  int device;
};

namespace {

CUctx_st contexts[] = {{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}};
thread_local std::vector<CUcontext> current;

XLA_FFI_Handler* handler;
void* stream;
std::vector<XLA_FFI_Buffer> buffers;
int operand_count;

thread_local bool is_dry;
thread_local std::string error_cause;

// An H100, but for its multiprocessors.
int capability = 90, shared_bytes = 227 << 10, multiprocessors = 1;
unsigned seed, most_milliseconds;
decltype(&ptx::run_grid) run_grid;
std::mutex launches_mutex;
std::string launches;

CUresult fail(CUresult status, std::string cause) {
  error_cause = std::move(cause);
  return status;
}

CUresult valid_if(bool holds) { return holds ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

template <class T>
CUresult give(T* place, T value) {
  *place = value;
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

void stand_in_configure(int new_capability, int new_shared_bytes, int new_multiprocessors,
                        unsigned new_seed, unsigned milliseconds, decltype(run_grid) emulator) {
  capability = new_capability, shared_bytes = new_shared_bytes;
  multiprocessors = new_multiprocessors, seed = new_seed;
  most_milliseconds = milliseconds, run_grid = emulator;
}

// A line of "<kernel> <device>" for each launch that has succeeded since the last call.
const char* stand_in_take_launches() {
  static std::string taken;
  const std::lock_guard lock(launches_mutex);
  taken = std::exchange(launches, "");
  return taken.c_str();
}

int dry_launches, dry_last_blocks, dry_load_status, dry_multiprocessors = 132;

void dry_begin(XLA_FFI_Handler* chosen, void* its_stream, int operands) {
  handler = chosen, stream = its_stream, operand_count = operands, dry_launches = 0;
  buffers.clear();
}

void dry_add_buffer(XLA_FFI_DataType type, int rank, int64_t* sizes) {
  void* nowhere = reinterpret_cast<void*>((buffers.size() + 1) << 44);
  buffers.push_back({sizeof(XLA_FFI_Buffer), nullptr, type, nowhere, rank, sizes});
}

// A CPU handler that hands its attributes, and those buffers, to the chosen handler.
XLA_FFI_Error* dry_call(XLA_FFI_CallFrame* given) {
  if (given->extension_start) return handler(given);  // XLA asks for the metadata
  XLA_FFI_CallFrame frame = *given;
  XLA_FFI_Api api = *frame.api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* request) -> XLA_FFI_Error* {
    request->stream = stream;
    return nullptr;
  };
  frame.api = &api;
  std::vector<void*> pointers;
  for (auto& buffer : buffers) pointers.push_back(&buffer);
  std::vector<XLA_FFI_ArgType> arg_types(buffers.size(), XLA_FFI_ArgType_BUFFER);
  std::vector<XLA_FFI_RetType> ret_types(buffers.size(), XLA_FFI_RetType_BUFFER);
  frame.args = {sizeof(frame.args), nullptr, operand_count, arg_types.data(), pointers.data()};
  frame.rets = {sizeof(frame.rets), nullptr, int64_t(buffers.size()) - operand_count,
                ret_types.data(), pointers.data() + operand_count};
  is_dry = true;
  XLA_FFI_Error* error = handler(&frame);
  is_dry = false;
  return error;
}

CUresult cuGetErrorName(CUresult status, const char** name) {
  if (status == CUDA_ERROR_LAUNCH_FAILED) return give(name, "LAUNCH_FAILED");
  if (status == CUDA_ERROR_INVALID_IMAGE) return give(name, "INVALID_IMAGE");
  return give(name, status == CUDA_ERROR_OUT_OF_MEMORY ? "OUT_OF_MEMORY" : "a documented limit");
}

CUresult cuGetErrorString(CUresult, const char** text) {
  thread_local std::string told;
  told = std::exchange(error_cause, "");
  return give(text, told.empty() ? "see cuda.h" : told.c_str());
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return give(context, contexts + (stream ? stream->device : 0));
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return ordinal < 8 ? give(device, ordinal) : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return give(context, contexts + device);
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  return give(id, 100ull + context->device);
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return current.empty() ? CUDA_ERROR_INVALID_CONTEXT : give(device, current.back()->device);
}

CUresult cuCtxPushCurrent(CUcontext context) {
  current.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (current.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *context = current.back();
  current.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (is_dry) return dry_load_status ? CUresult(dry_load_status) : give(module, {});
  void* library = emulator::load_code_object(static_cast<const char*>(image), error_cause);
  return library ? give(module, static_cast<CUmodule>(library)) : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  void* kernel = is_dry ? nullptr : dlsym(module, ("emulated_" + std::string(name)).c_str());
  if (!is_dry && !kernel) return fail(CUDA_ERROR_NOT_FOUND, std::string("no kernel ") + name);
  return give(function, new CUfunc_st{name, static_cast<ptx::Kernel*>(kernel)});
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  if (which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) {
    return give(value, is_dry ? dry_multiprocessors : multiprocessors);
  }
  const int both = is_dry ? 90 : capability;
  return give(value, which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? both / 10 : both % 10);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int bytes) {
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  function->shared_bytes = bytes;
  return valid_if(bytes <= (is_dry ? 227 << 10 : shared_bytes));
}

CUresult cuMemsetD32Async(CUdeviceptr words, unsigned value, size_t count, CUstream) {
  if (!words || words % 4) return CUDA_ERROR_INVALID_VALUE;
  if (!is_dry) std::fill_n(reinterpret_cast<unsigned*>(words), count, value);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream) {
  if (!to || !from) return CUDA_ERROR_INVALID_VALUE;
  if (!is_dry) std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads,
                        unsigned, unsigned, unsigned shared, CUstream stream, void** arguments,
                        void**) {
  if (is_dry) ++dry_launches, dry_last_blocks = blocks;
  if (!blocks || blocks >> 31 || !threads || threads > 1024) return CUDA_ERROR_INVALID_VALUE;
  if (is_dry) return CUDA_SUCCESS;
  const ptx::Kernel* kernel = function->kernel;
  std::string fault;
  if (threads > kernel->bounds.threads) fault = "more threads than the kernel's launch bounds";
  if (shared > function->shared_bytes) fault = "more shared memory than the kernel may take";
  if (kernel->cluster.x > 8 || blocks % kernel->cluster.x) fault = "an invalid cluster size";
  if (fault.empty()) {
    run_grid({kernel, arguments, blocks, threads, shared, unsigned(multiprocessors), seed,
              most_milliseconds},
             fault);
  }
  if (!fault.empty()) return fail(CUDA_ERROR_LAUNCH_FAILED, function->name + ": " + fault);
  const std::lock_guard lock(launches_mutex);
  launches += function->name + " " + std::to_string(stream->device) + "\n";
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t rank,
                                void* data, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  using ptx::Type;
  constexpr Type kTypes[] = {Type::kU8,  Type::kF16,  Type::kU32, Type::kS32, Type::kU64,
                             Type::kU64, Type::kF16,  Type::kF32, Type::kU64, Type::kBf16,
                             Type::kF32, Type::kTf32, Type::kTf32};
#define REQUIRE(condition) \
  if (!(condition)) return fail(CUDA_ERROR_INVALID_VALUE, "cuda.h asks that " #condition)
  REQUIRE(uintptr_t(encoded) % 64 == 0 && data && uintptr_t(data) % 16 == 0);
  REQUIRE(rank >= 1 && rank <= 5 && type < std::size(kTypes) && swizzle <= 3);
  REQUIRE(!fill || type >= CU_TENSOR_MAP_DATA_TYPE_FLOAT16);
  ptx::TensorMap map = {uintptr_t(data)};
  map.magic = map.kMagic, map.rank = rank, map.type = kTypes[type], map.fills_with_nan = fill;
  map.swizzle_bytes = swizzle ? 16 << swizzle : 0;
  const unsigned row_bytes = box[0] * size_of(map.type);
  REQUIRE(row_bytes % 16 == 0 && (!swizzle || row_bytes <= map.swizzle_bytes));
  for (unsigned axis = 0; axis < rank; ++axis) {
    REQUIRE(sizes[axis] > 0 && sizes[axis] <= 1ull << 32 && box[axis] > 0 && box[axis] <= 256);
    REQUIRE(axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ull << 40));
    if (steps[axis] != 1 || interleave) return fail(CUDA_ERROR_NOT_SUPPORTED, "not emulated");
    map.sizes[axis] = sizes[axis], map.box[axis] = box[axis];
    if (axis > 0) map.strides[axis] = strides[axis - 1];
  }
#undef REQUIRE
  std::memcpy(encoded, &map, sizeof(map));
  return CUDA_SUCCESS;
}

}  // extern "C"
