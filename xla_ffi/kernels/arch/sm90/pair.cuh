// A pair: a cluster of two CTAs, which write to each other's shared memory. Both lay it out alike,
// so a place in the peer's is named by the same place in one's own.
#pragma once

#include "../fragment.cuh"
#include "pipeline.cuh"

#ifdef JAX_GQA_PAIRED
#define JAX_GQA_PAIR_DIMS __cluster_dims__(2)
#else
#define JAX_GQA_PAIR_DIMS
#endif

namespace jax_gqa {

constexpr int kClusterCtas = kPaired ? 2 : 1;

JAX_GQA_INLINE int rank_in_pair() { return blockIdx.x % kClusterCtas; }

JAX_GQA_INLINE u32 address_in_peer(const void* own) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(own)), "r"(1 - rank_in_pair()));
  return address;
}

// The peer's barrier must expect these 16 bytes, sooner or later. Both addresses are the peer's.
JAX_GQA_INLINE void store_to_peer(u32 address, float4 values, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, "
      "[%5];" ::"r"(address),
      "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier)
      : "memory");
}

// A whole warp has TMA copy what it has stored and published. The peer's `done` must expect it.
JAX_GQA_INLINE void copy_to_peer(const void* to, const void* from, u32 bytes, Barrier& done) {
  __syncwarp();
  asm volatile(
      "{.reg .pred p; elect.sync _|p, 0xffffffff;"
      "@p cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
      " [%0], [%1], %2, [%3];}" ::"r"(address_in_peer(to)),
      "r"(shared_address(from)), "r"(bytes), "r"(address_in_peer(&done))
      : "memory");
}

// One arrival for the whole warp.
JAX_GQA_INLINE void arrive_at_peer(Barrier& barrier) {
  __syncwarp();
  asm volatile(
      "{.reg .pred p; setp.lt.u32 p, %1, %2;"
      "@p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(address_in_peer(&barrier)),
      "r"(lane()), "n"(kArrivingLanes)
      : "memory");
}

// Adds to each of two warpgroups' fragments that of the same warpgroup in the peer. Since a + b is
// b + a, both CTAs get the same bits. With one slot, the warpgroups must take turns.
template <int kColumns, int kSlots>
class PairSums {
  static constexpr int kGroups = kColumns / 8;

 public:
  struct Slots {
    float4 groups[kSlots][4][kGroups][kLanes];  // [slot, warp, group of columns, lane]
  };

  JAX_GQA_INLINE void init() { pipe_.init(4, 4); }

  JAX_GQA_INLINE void add(Slots& slots, Fragment<kColumns>& part, u32 step, int warpgroup) {
    const u32 use = 2 * step + warpgroup;
    auto& groups = slots.groups[use % kSlots][warp_in_group()];
    const u32 there = address_in_peer(&groups[0][lane()]), full = address_in_peer(&pipe_.full[use]);
    pipe_.empty.wait(use - kSlots);  // the peer's slot
    JAX_GQA_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const float* own = &part.at(group, 0, 0);
      store_to_peer(there + group * sizeof(groups[0]), {own[0], own[1], own[2], own[3]}, full);
    }
    pipe_.full[use].arrive_as_warp_expecting(sizeof(groups));
    pipe_.wait(use);
    JAX_GQA_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const float4 other = groups[group][lane()];
      float* own = &part.at(group, 0, 0);
      own[0] += other.x, own[1] += other.y, own[2] += other.z, own[3] += other.w;
    }
    complete_shared_loads();
    arrive_at_peer(pipe_.empty[use]);
  }

 private:
  Pipeline<2> pipe_;  // a stage for each warpgroup, so that none falls two rounds behind
};

}  // namespace jax_gqa
