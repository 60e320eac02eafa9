// jax_gqa._native: hands the FFI handlers to Python.
#include <nanobind/nanobind.h>

#include "handlers.h"
#include "matmul/exports.h"

namespace nb = nanobind;

namespace {

// Raise this with jax_gqa/_core/native.py when a call's buffers or attributes change meaning.
constexpr int kAbiVersion = 5;

// {name: {stage: capsule}}, as jax.ffi.register_ffi_target takes them.
nb::dict as_capsules(const std::vector<jax_gqa::Handler>& handlers) {
  nb::dict table;
  for (const jax_gqa::Handler& handler : handlers) {
    nb::dict stages;
    stages["execute"] = nb::capsule(reinterpret_cast<void*>(handler.execute));
    if (handler.initialize) {
      stages["initialize"] = nb::capsule(reinterpret_cast<void*>(handler.initialize));
    }
    table[handler.name] = stages;
  }
  return table;
}

nb::dict with_matmul(std::vector<jax_gqa::Handler> handlers, jax_gqa::Vendor vendor) {
  handlers.push_back(jax_gqa::matmul::handler(vendor));
  return as_capsules(handlers);
}

}  // namespace

NB_MODULE(_native, module) {
  module.attr("abi_version") = kAbiVersion;
  module.attr("jaxlib_version") = JAX_GQA_JAXLIB_VERSION;
  module.def("cpu_handlers", [] { return as_capsules(jax_gqa::cpu_handlers()); });
  module.def("gpu_handlers",
             [] { return with_matmul(jax_gqa::gpu_handlers(), jax_gqa::Vendor::kNvidia); });
  module.def("rocm_handlers",
             [] { return with_matmul(jax_gqa::rocm_handlers(), jax_gqa::Vendor::kAmd); });
  module.def("cpu_instruction_set", &jax_gqa::cpu_instruction_set);
  jax_gqa::matmul::define_queries(module);
}
