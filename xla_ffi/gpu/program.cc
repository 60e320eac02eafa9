#include "program.h"

#include <map>
#include <mutex>
#include <string>
#include <utility>

namespace jax_gqa {

Program::Program(cuda::Stream stream, const CallFrame& frame,
                 const std::vector<const char*>& kernels)
    : stream_(stream), scope_(stream), shared_bytes_(frame.attribute<int32_t>("shared_bytes")) {
  // Never destroyed: XLA's threads may outlive static destructors.
  static auto& mutex = *new std::mutex;
  static auto& programs = *new std::map<std::pair<unsigned long long, std::string>, Loaded>;
  const std::pair<unsigned long long, std::string> key(
      scope_.context_id(), frame.attribute<std::string_view>("binary_key"));

  std::unique_lock lock(mutex);
  auto found = programs.find(key);
  if (found == programs.end()) {
    // Loading can wait for its device, which may be waiting for another device's launch.
    lock.unlock();
    Loaded loaded = load(frame, kernels);
    lock.lock();
    found = programs.emplace(key, std::move(loaded)).first;
  }
  loaded_ = &found->second;
}

Program::Loaded Program::load(const CallFrame& frame,
                              const std::vector<const char*>& kernels) const {
  const std::string target(frame.attribute<std::string_view>("target"));
  const std::string device = "sm_" +
                             std::to_string(scope_.device_attribute(cuda::kCapabilityMajor)) +
                             std::to_string(scope_.device_attribute(cuda::kCapabilityMinor));
  require(target == device || target == device + "a",
          "the kernel was compiled for " + target + ", but this GPU is " + device +
              ". Unset JAX_GQA_TARGET, or export the program again for this GPU");

  // The attribute's bytes may be unaligned.
  const std::string image(frame.attribute<std::string_view>("binary"));
  cuda::Module module;
  try {
    cuda::driver().cuModuleLoadData(&module, image.c_str());
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(std::string(error.what()) +
                             ". Check that NVRTC's major version is not newer than the driver's");
  }
  Loaded loaded{{}, scope_.device_attribute(cuda::kMultiprocessors)};
  for (const char* name : kernels) {
    cuda::driver().cuModuleGetFunction(&loaded.kernels.emplace_back(), module, name);
  }
  cuda::driver().cuFuncSetAttribute(loaded.kernels.at(0), cuda::kMaxDynamicShared, shared_bytes_);
  return loaded;
}

}  // namespace jax_gqa
