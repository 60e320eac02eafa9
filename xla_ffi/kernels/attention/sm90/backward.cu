// The attention backward pass on Hopper. docs/internals/hopper-kernels.md explains the design.
//
// A persistent, warp-specialised kernel over tiles of keys. For a tile, a block visits every query
// that sees it, in every head of the group, so dK and dV stay in registers. Scores are transposed,
// [key, query], which makes P and dS the left operands of dV += P dO and dK += dS Q.
#include "backward/helpers.cuh"
#include "backward/narrow.cuh"
#include "backward/producers.cuh"
#include "backward/wide.cuh"

namespace jax_gqa::sm90 {

extern "C" __global__ void __launch_bounds__(kThreads, 1) JAX_GQA_PAIR_DIMS
    jax_gqa_backward(const __grid_constant__ BackwardParams params) {
  BackwardShared& shared = shared_memory<BackwardShared>();
  if (threadIdx.x == 0) shared.init_barriers();
  publish_barriers();
  if constexpr (kPaired) sync_cluster();

  const int role = warpgroup();
  if (role == 0) {
    set_registers<kProducerRegisters>();
    const int warp = warp_in_group();
    if (warp == 0) {
      BackwardLoader(params, shared).run();
    } else if constexpr (kDropout || kGatesSums) {
      assist(params, shared, warp - 1);
    }
  } else if constexpr (!kWide) {
    set_registers<kConsumerRegisters>();
    NarrowConsumer(params, shared, role - 1).run();
  } else if (role == 1) {
    set_registers<kConsumerRegisters>();
    WideConsumer</*kOwnsValues=*/true>(params, shared).run();
  } else if (role == 2) {
    set_registers<kKeyGradRegisters>();
    WideConsumer</*kOwnsValues=*/false>(params, shared).run();
  } else {
    set_registers<kQueryGradRegisters>();
    WideQueryGrads(params, shared).run();
  }
  if constexpr (kPaired) sync_cluster();  // the peer may still arrive at a barrier
}

}  // namespace jax_gqa::sm90
