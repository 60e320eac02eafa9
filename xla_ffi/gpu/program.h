// A compiled binary that came with a call, loaded on the stream's device.
#pragma once

#include <string_view>
#include <vector>

#include "call_frame.h"
#include "driver.h"

namespace jax_gqa {

class Program {
 public:
  // Loads the binary on a device's first use, and keeps it for the life of the process.
  // `kernels` names its entry points; the first takes the call's `shared_bytes`.
  Program(cuda::Stream stream, const CallFrame& frame, const std::vector<const char*>& kernels);

  int multiprocessors() const { return loaded_->multiprocessors; }

  template <class Params>
  void launch(int kernel, unsigned blocks, unsigned threads, Params& params) const {
    void* arguments[] = {&params};
    cuda::driver().cuLaunchKernel(loaded_->kernels.at(kernel), blocks, 1, 1, threads, 1, 1,
                                  kernel == 0 ? shared_bytes_ : 0, stream_, arguments, nullptr);
  }

  void zero_word(void* word) const {
    cuda::driver().cuMemsetD32Async(reinterpret_cast<uintptr_t>(word), 0, 1, stream_);
  }

 private:
  struct Loaded {
    std::vector<cuda::Function> kernels;
    int multiprocessors;
  };

  Loaded load(const CallFrame& frame, const std::vector<const char*>& kernels) const;

  cuda::Stream stream_;
  cuda::ContextScope scope_;
  int shared_bytes_;
  const Loaded* loaded_;
};

}  // namespace jax_gqa
