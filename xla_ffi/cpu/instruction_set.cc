#include "cpu/instruction_set.h"

#include <cstdlib>

namespace jax_gqa::cpu {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;  // null if this processor cannot run them
};

InstructionSet choose() {
  InstructionSet avx512{"avx512", nullptr}, avx2{"avx2", nullptr};
#if defined(__x86_64__)
  // These also check that the operating system saves the wide registers.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    avx2.kernels = &kAvx2Kernels;
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      avx512.kernels = &kAvx512Kernels;
    }
  }
#endif
  const char* variable = std::getenv("JAX_GQA_CPU_ISA");
  const std::string limit = variable ? variable : "";
  bool allowed = limit.empty();
  for (const InstructionSet& set : {avx512, avx2, InstructionSet{"generic", &kGenericKernels}}) {
    allowed = allowed || limit == set.name;
    if (allowed && set.kernels) return set;
  }
  throw std::invalid_argument("JAX_GQA_CPU_ISA is '" + limit +
                              "'; it must be avx512, avx2 or generic, or unset");
}

const InstructionSet& chosen() {
  static const InstructionSet set = choose();
  return set;
}

}  // namespace

const char* chosen_instruction_set() { return chosen().name; }

const Kernels& chosen_kernels() { return *chosen().kernels; }

}  // namespace jax_gqa::cpu
