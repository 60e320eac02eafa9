// A stand-in for AMD's libamdhip64, held to the signatures in AMD's header. Its devices are the
// emulator, and a launch has finished when it returns.
#include <hip/hip_runtime_api.h>

#include <cstring>
#include <mutex>
#include <string>
#include <utility>

#include "code_object.h"
#include "launch.h"

struct ihipStream_t {
  int device;
};
struct ihipModule_t {
  int device;
  void* library;
};
struct ihipModuleSymbol_t {
  int device;
  std::string name;
  const emulator::Kernel* kernel;
};

namespace {

constexpr int kDevices = 8;
constexpr int kComputeUnits = 6;

std::string architecture;
unsigned seed;
std::mutex launches_mutex;
std::string launches;

thread_local int current_device;
thread_local const char* error_name;
thread_local std::string error_cause;

hipError_t fail(hipError_t error, const char* name, std::string cause) {
  error_name = name;
  error_cause = std::move(cause);
  return error;
}

#define REQUIRE(condition, error, cause) \
  if (!(condition)) return fail(error, #error, cause)

bool exists(int device) { return device >= 0 && device < kDevices; }
size_t shared_bytes() { return (architecture == "gfx950" ? 160 : 64) << 10; }

}  // namespace

extern "C" {

void stand_in_configure(const char* new_architecture, unsigned new_seed) {
  architecture = new_architecture;
  seed = new_seed;
}

// A line of "<kernel> <device>" for each launch that has succeeded since the last call.
const char* stand_in_take_launches() {
  static std::string taken;
  const std::lock_guard lock(launches_mutex);
  taken = std::exchange(launches, "");
  return taken.c_str();
}

// These describe the thread's latest error, which says more than its number could.
const char* hipGetErrorName(hipError_t) { return error_name; }
const char* hipGetErrorString(hipError_t) { return error_cause.c_str(); }

hipError_t hipGetDevice(int* device) {
  REQUIRE(device, hipErrorInvalidValue, "a null pointer");
  *device = current_device;
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  REQUIRE(exists(device), hipErrorInvalidDevice, "no such device");
  current_device = device;
  return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  REQUIRE(properties, hipErrorInvalidValue, "a null pointer");
  REQUIRE(exists(device), hipErrorInvalidDevice, "no such device");
  *properties = {};
  properties->multiProcessorCount = kComputeUnits;
  properties->sharedMemPerBlock = shared_bytes();
  properties->warpSize = emulator::kLanes;
  std::strcpy(properties->gcnArchName, (architecture + ":sramecc+:xnack-").c_str());
  return hipSuccess;
}

hipError_t hipStreamCreate(hipStream_t* stream) {
  *stream = new ihipStream_t{current_device};
  return hipSuccess;
}

int hipGetStreamDeviceId(hipStream_t stream) { return stream ? stream->device : current_device; }

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  REQUIRE(module && image, hipErrorInvalidValue, "a null pointer");
  const std::string text = static_cast<const char*>(image);
  REQUIRE(text.starts_with("gfx"), hipErrorInvalidImage, "not a code object");
  REQUIRE(text.starts_with(architecture + " "), hipErrorNoBinaryForGpu, "not for " + architecture);
  std::string cause;
  void* library = emulator::load_code_object(text, cause);
  REQUIRE(library, hipErrorInvalidImage, cause);
  *module = new ihipModule_t{current_device, library};
  return hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  REQUIRE(function && module && name, hipErrorInvalidValue, "a null pointer");
  void* kernel = dlsym(module->library, ("emulated_" + std::string(name)).c_str());
  REQUIRE(kernel, hipErrorNotFound, "no such kernel");
  *function = new ihipModuleSymbol_t{module->device, name, static_cast<emulator::Kernel*>(kernel)};
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned blocks, unsigned blocks_y,
                                 unsigned blocks_z, unsigned threads, unsigned threads_y,
                                 unsigned threads_z, unsigned shared, hipStream_t stream,
                                 void** arguments, void** extra) {
  REQUIRE(function, hipErrorInvalidResourceHandle, "a null function");
  REQUIRE(stream, hipErrorNotSupported, "the null stream is not XLA's");
  REQUIRE(function->device == stream->device && stream->device == current_device,
          hipErrorInvalidDevice, "the function, the stream and the thread are not on one device");
  REQUIRE(blocks_y == 1 && blocks_z == 1 && threads_y == 1 && threads_z == 1 && arguments && !extra,
          hipErrorNotSupported, "only one dimension and a list of arguments are emulated");
  REQUIRE(blocks && threads && threads <= 1024 && !(uint64_t(blocks) * threads >> 32),
          hipErrorInvalidValue, "an empty or oversized grid or block");
  REQUIRE(shared <= shared_bytes(), hipErrorInvalidValue, "too much shared memory");
  REQUIRE(threads <= function->kernel->most_threads, hipErrorLaunchFailure,
          "more threads than the kernel's launch bounds");
  const std::string fault = emulator::run(
      {function->kernel, arguments, blocks, threads, shared, architecture == "gfx90a", seed});
  REQUIRE(fault.empty(), hipErrorLaunchFailure, function->name + ": " + fault);
  const std::lock_guard lock(launches_mutex);
  launches += function->name + " " + std::to_string(stream->device) + "\n";
  return hipSuccess;
}

hipError_t hipMemcpyDtoDAsync(hipDeviceptr_t to, hipDeviceptr_t from, size_t bytes,
                              hipStream_t stream) {
  REQUIRE(stream, hipErrorNotSupported, "the null stream is not XLA's");
  REQUIRE(to && from, hipErrorInvalidValue, "a null pointer");
  std::copy_n(static_cast<const char*>(from), bytes, static_cast<char*>(to));
  return hipSuccess;
}

hipError_t hipMemsetD32Async(hipDeviceptr_t words, int value, size_t count, hipStream_t stream) {
  REQUIRE(stream, hipErrorNotSupported, "the null stream is not XLA's");
  REQUIRE(words && uintptr_t(words) % 4 == 0, hipErrorInvalidValue, "a null or misaligned pointer");
  std::fill_n(static_cast<int*>(words), count, value);
  return hipSuccess;
}

}  // extern "C"
