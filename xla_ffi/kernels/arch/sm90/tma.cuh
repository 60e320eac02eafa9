// TMA, the tensor memory accelerator. One thread issues a copy; loads report to a barrier, stores
// to that thread.
#pragma once

#include "pipeline.cuh"
#include "tensor_map.h"

namespace jax_gqa {

// The corner of a tile in one head of an array.
struct TmaAddress {
  const TensorMap& map;
  int channel, row, end, head;  // see TensorMap

  // Each sequence has `rows` rows, of which this one fills `length`.
  JAX_GQA_INLINE TmaAddress(const TensorMap& map, int batch, int head, int row, int length,
                            int rows, int channel = 0)
      : map(map),
        channel(channel),
        row(kMapRows - length + row),
        end(batch * rows + length),
        head(head) {}

  JAX_GQA_INLINE TmaAddress moved(int rows, int channels) const {
    TmaAddress other = *this;
    other.row += rows, other.channel += channels;
    return other;
  }
};

JAX_GQA_INLINE void tma_load(u32 destination, const TmaAddress& from, int channel, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2,%3,%4,%5,%6}], [%7];" ::"r"(destination),
      "l"(&from.map), "r"(from.channel + channel), "r"(from.row), "r"(from.end), "r"(kMapRows),
      "r"(from.head), "r"(done.address())
      : "memory");
}

// Loads to the same place, and reports to the same barrier, in each of a cluster's kBlocks blocks.
template <int kBlocks>
JAX_GQA_INLINE void tma_multicast(u32 destination, const TmaAddress& from, int channel,
                                  Barrier& done, CachePolicy policy) {
#define JAX_GQA_TMA_LOAD(suffix, operands)                                                      \
  asm volatile(                                                                                 \
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" suffix      \
      ".L2::cache_hint [%0], [%1, {%2,%3,%4,%5,%6}], [%7], " operands ";" ::"r"(destination),   \
      "l"(&from.map), "r"(from.channel + channel), "r"(from.row), "r"(from.end), "r"(kMapRows), \
      "r"(from.head), "r"(done.address()), "h"(u16((1 << kBlocks) - 1)), "l"(policy.bits)       \
      : "memory")
  if constexpr (kBlocks == 1) {
    JAX_GQA_TMA_LOAD("", "%9");
  } else {
    JAX_GQA_TMA_LOAD(".multicast::cluster", "%8, %9");
  }
#undef JAX_GQA_TMA_LOAD
}

JAX_GQA_INLINE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

JAX_GQA_INLINE void tma_prefetch(const TmaAddress& from, int channel) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1,%2,%3,%4,%5}];" ::"l"(&from.map),
      "r"(from.channel + channel), "r"(from.row), "r"(from.end), "r"(kMapRows), "r"(from.head));
}

JAX_GQA_INLINE void tma_store(const TmaAddress& to, int channel, u32 source) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1,%2,%3,%4,%5}], [%6];" ::"l"(
          &to.map),
      "r"(to.channel + channel), "r"(to.row), "r"(to.end), "r"(kMapRows), "r"(to.head), "r"(source)
      : "memory");
}

// Counts as one arrival at `done`.
template <class Record>
JAX_GQA_INLINE void bulk_load(Record& destination, const Record* source, Barrier& done) {
  done.arrive_expecting(sizeof(Record));
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(&destination)),
      "l"(source), "n"(sizeof(Record)), "r"(done.address())
      : "memory");
}

// A whole warp has TMA add floats that it has stored and published. It counts as a store.
template <class Floats>
JAX_GQA_INLINE void bulk_add(void* sums, const Floats& terms) {
  __syncwarp();
  asm volatile(
      "{.reg .pred p; elect.sync _|p, 0xffffffff;"
      "@p cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;}" ::"l"(sums),
      "r"(shared_address(&terms)), "n"(sizeof(Floats))
      : "memory");
}

JAX_GQA_INLINE void order_tma_in_global_memory() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Keeps TMA's later stores to global memory from overtaking this thread's own.
JAX_GQA_INLINE void complete_global_stores() {
  __threadfence();
  order_tma_in_global_memory();
}

JAX_GQA_INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the last `kPending` commits have left shared memory.
template <int kPending>
JAX_GQA_INLINE void wait_for_stores_to_leave() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Waits until all have reached global memory.
JAX_GQA_INLINE void wait_for_stores_to_land() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  order_tma_in_global_memory();
}

}  // namespace jax_gqa
