// Barriers in shared memory (mbarrier), and the pipelines that they guard.
#pragma once

#include "warp.cuh"

namespace jax_gqa {

// Lets the tensor cores and TMA see this thread's stores to shared memory.
JAX_GQA_INLINE void publish_shared_stores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Keeps TMA from overwriting what this thread is still reading. A barrier alone does not.
JAX_GQA_INLINE void complete_shared_loads() { publish_shared_stores(); }

// Follows the initialisation of a block's barriers.
JAX_GQA_INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
}

// racecheck does not see that one lane arrives for a warp that has just synchronised.
constexpr int kArrivingLanes = kUnderSanitizer ? 32 : 1;

// Completes a round each time its arrivals, and any bytes that it was told to expect, are in.
class Barrier {
 public:
  JAX_GQA_INLINE u32 address() const { return shared_address(&state_); }

  JAX_GQA_INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()),
                 "r"(arrivals * kArrivingLanes));
  }

  // One arrival for the whole warp.
  JAX_GQA_INLINE void arrive_as_warp() {
    if constexpr (kArrivingLanes > 1) return arrive(1);
    __syncwarp();
    asm volatile(
        "{.reg .pred p; elect.sync _|p, 0xffffffff;"
        "@p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(address())
        : "memory");
  }

  // The same, with `bytes` more to wait for.
  JAX_GQA_INLINE void arrive_as_warp_expecting(u32 bytes) {
    __syncwarp();
    asm volatile(
        "{.reg .pred p; setp.lt.u32 p, %2, %3;"
        "@p mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;}" ::"r"(address()),
        "r"(kArrivingLanes == 1 || lane() == 0 ? bytes : 0), "r"(lane()), "n"(kArrivingLanes)
        : "memory");
  }

  // One arrival for the whole warp at this barrier in each of a cluster's kBlocks blocks.
  template <int kBlocks>
  JAX_GQA_INLINE void arrive_as_warp_in_cluster() {
    if constexpr (kBlocks == 1) return arrive_as_warp();
    __syncwarp();
    JAX_GQA_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      asm volatile(
          "{.reg .pred p; .reg .b32 there; setp.lt.u32 p, %2, %3;"
          "mapa.shared::cluster.u32 there, %0, %1;"
          "@p mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(address()),
          "r"(block), "r"(lane()), "n"(kArrivingLanes)
          : "memory");
    }
  }

  JAX_GQA_INLINE void arrive_expecting(u32 bytes) {
    if constexpr (kArrivingLanes > 1) arrive(kArrivingLanes - 1);
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Only the round's parity is kept, so no waiter may fall two rounds behind. Round -1 is complete.
  JAX_GQA_INLINE void wait(u32 round) {
    asm volatile(
        "{.reg .pred done;"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra retry;}" ::"r"(address()),
        "r"(round & 1)
        : "memory");
  }

  // Whether `wait` would return at once. A whole warp asks.
  JAX_GQA_INLINE bool is_complete(u32 round) {
    u32 complete;
    asm volatile(
        "{.reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;"
        "selp.u32 %0, 1, 0, done;}"
        : "=r"(complete)
        : "r"(address()), "r"(round & 1)
        : "memory");
    return any_lane(complete);
  }

 private:
  JAX_GQA_INLINE void arrive(u32 count) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(count)
                 : "memory");
  }

  u64 state_;
};

// The buffers of a feature that may be off. With no stages it takes next to no memory.
template <class Buffer, int kStages>
struct OptionalStages {
  Buffer stages[kStages];
  JAX_GQA_INLINE Buffer& operator[](u32 stage) { return stages[stage]; }
};

template <class Buffer>
struct OptionalStages<Buffer, 0> {
  __device__ Buffer& operator[](u32 stage);  // never called
};

// A barrier for each stage of a pipeline. Step s uses stage s % kStages.
template <int kStages>
class StageBarriers {
 public:
  JAX_GQA_INLINE void init(int arrivals) {
    for (Barrier& barrier : barriers_) barrier.init(arrivals);
  }

  JAX_GQA_INLINE Barrier& operator[](u32 step) { return barriers_[step % kStages]; }

  JAX_GQA_INLINE bool is_complete(u32 step) { return (*this)[step].is_complete(step / kStages); }

  // Both return the step's stage.
  JAX_GQA_INLINE u32 wait(u32 step) {
    (*this)[step].wait(step / kStages);
    return step % kStages;
  }
  JAX_GQA_INLINE u32 wait_for_previous_use(u32 step) {
    (*this)[step].wait(step / kStages - 1);
    return step % kStages;
  }

 private:
  Barrier barriers_[kStages];
};

// A writer acquires a stage, fills it and arrives at `full`. Reading warps wait, then release it.
template <int kStages>
struct Pipeline {
  StageBarriers<kStages> full, empty;

  JAX_GQA_INLINE void init(int writers, int readers) {
    full.init(writers);
    empty.init(readers);
  }
  JAX_GQA_INLINE u32 acquire(u32 step) { return empty.wait_for_previous_use(step); }
  JAX_GQA_INLINE u32 wait(u32 step) { return full.wait(step); }
  JAX_GQA_INLINE void release(u32 step) { empty[step].arrive_as_warp(); }
};

// On a hardware barrier that nothing else uses. Number 0 belongs to __syncthreads.
JAX_GQA_INLINE void sync_warpgroup(int barrier) {
  asm volatile("bar.sync %0, 128;" ::"r"(barrier) : "memory");
}

// Ping-pong: `kCount` warpgroups go in turn, so that one multiplies while the others exponentiate.
template <int kCount>
class PingPong {
 public:
  JAX_GQA_INLINE explicit PingPong(int index) : index_(index) {
    if (index == kCount - 1) pass();
  }
  // Hardware barrier 0 belongs to __syncthreads.
  JAX_GQA_INLINE void wait() const {
    if constexpr (kCount == 1) return;
    asm volatile("bar.sync %0, 256;" ::"r"(1 + index_) : "memory");
  }
  JAX_GQA_INLINE void pass() const {
    if constexpr (kCount == 1) return;
    asm volatile("bar.arrive %0, 256;" ::"r"(index_ == kCount - 1 ? 1 : 2 + index_) : "memory");
  }

 private:
  int index_;
};

}  // namespace jax_gqa
