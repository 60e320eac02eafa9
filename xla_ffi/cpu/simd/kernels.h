// The entry points of one instruction set. See target.h for how this folder is compiled.
#pragma once

#include "backward.h"
#include "forward.h"

namespace jax_gqa::cpu {
namespace {

void forward(const AttentionCall& call, const Workers& workers) {
  (call.type == ffi::F64 ? run_forward<double> : run_forward<float>)(call, workers);
}

void backward(const AttentionGradCall& call, const Workers& workers) {
  (call.type == ffi::F64 ? run_backward<double> : run_backward<float>)(call, workers);
}

}  // namespace
}  // namespace jax_gqa::cpu
