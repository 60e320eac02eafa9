// Named barriers, the cluster's barrier and mbarriers.
#include "grid.h"

namespace emulator::ptx {
namespace {

using std::to_string;

constexpr int kMostCounted = (1 << 20) - 1;

struct Arrival {
  u32 number, threads;
  bool vote;
  u32 phase;
};

// A warp counts as 32 threads, however many have ended.
void arrive_as_warp(Warp&, const Arguments& lanes) {
  const Arrival first = *static_cast<Arrival*>(lanes[here->thread.x % kLanes]);
  require(first.number < 16 && first.threads % kLanes == 0, "an invalid barrier or thread count");
  NamedBarrier& barrier = running->block->barriers[first.number];
  require(!barrier.arrived || barrier.threads == first.threads,
          "warps disagree on a barrier's thread count");
  for (void* lane : lanes) {
    if (!lane) continue;
    Arrival& own = *static_cast<Arrival*>(lane);
    require(own.number == first.number, "the lanes of a warp wait at different barriers");
    ++(own.vote ? barrier.votes.ayes : barrier.votes.noes);
    own.phase = barrier.phase;
  }
  barrier.threads = first.threads, barrier.arrived += kLanes;
  release_if_complete(*running->block, barrier);
}

u32 expected_at(const Block& block, const NamedBarrier& barrier) {
  return barrier.threads == kWholeBlock ? kLanes * block.live_warps : barrier.threads;
}

// What an mbarrier's eight bytes hold.
struct Handle {
  static constexpr u32 kMagic = 0x7261626d;
  u32 magic, index;
};

Handle& handle_at(u32 address) { return *reinterpret_cast<Handle*>(cluster_shared(address, 8, 8)); }

Mbarrier& mbarrier_at(u32 address) {
  const Handle handle = handle_at(address);
  auto& all = block_at(address).mbarriers;
  require(handle.magic == Handle::kMagic && handle.index < all.size(),
          "an mbarrier that is not initialised, or was overwritten");
  return all[handle.index];
}

}  // namespace

void release_if_complete(Block& block, NamedBarrier& barrier) {
  if (!barrier.arrived || barrier.arrived < expected_at(block, barrier)) return;
  barrier.arrived = 0, ++barrier.phase;
  barrier.result = std::exchange(barrier.votes, {});
  wake(barrier.waiters);
}

Votes meet_at_barrier(u32 number, u32 threads, bool waits, bool vote) {
  Arrival own = {number, threads, vote, 0};
  together("bar", arrive_as_warp, &own);
  Block& block = *running->block;
  NamedBarrier& barrier = block.barriers[number];
  wait_until(
      barrier.waiters, [&] { return !waits || barrier.phase != own.phase; },
      [&] {
        return "barrier " + to_string(number) + ", which " + to_string(barrier.arrived) + " of " +
               to_string(expected_at(block, barrier)) + " threads have reached,";
      });
  return barrier.result;
}

void release_if_complete(Cluster& cluster) {
  if (!cluster.arrived || cluster.arrived < cluster.live_threads) return;
  cluster.arrived = 0, ++cluster.phase;
  wake(cluster.waiters);
}

void arrive_in_cluster() {
  Cluster& cluster = *running->block->cluster;
  require(!running->cluster_phase, "two arrivals at the cluster's barrier with no wait between");
  running->cluster_phase = cluster.phase + 1, ++cluster.arrived;
  release_if_complete(cluster);
}

void wait_for_cluster() {
  Cluster& cluster = *running->block->cluster;
  require(running->cluster_phase, "a wait at the cluster's barrier with no arrival");
  wait_until(
      cluster.waiters, [&] { return cluster.phase >= running->cluster_phase; },
      [&] {
        return "the cluster's barrier, which " + to_string(cluster.arrived) + " of " +
               to_string(cluster.live_threads) + " threads have reached,";
      });
  running->cluster_phase = 0;
}

void init_mbarrier(u32 address, u32 arrivals) {
  require(arrivals >= 1 && arrivals <= kMostCounted, "an mbarrier with an invalid count");
  auto& all = running->block->mbarriers;
  own_shared(address, 8, 8);
  handle_at(address) = {Handle::kMagic, u32(all.size())};
  all.push_back({address, arrivals, int(arrivals)});
}

u64 update_mbarrier(u32 address, u32 arrivals, int bytes) {
  Mbarrier& barrier = mbarrier_at(address);
  const u32 phase = barrier.phase;
  barrier.pending_bytes += bytes, barrier.pending_arrivals -= arrivals;
  require(barrier.pending_arrivals >= 0, "more arrivals at an mbarrier than its phase expects");
  require(std::abs(barrier.pending_bytes) <= kMostCounted, "an mbarrier's byte count overflows");
  if (!barrier.pending_arrivals && !barrier.pending_bytes) {
    barrier.pending_arrivals = barrier.arrivals, ++barrier.phase;
    wake(barrier.waiters);
  }
  return phase;
}

bool test_mbarrier(u32 address, u32 parity, bool blocks) {
  own_shared(address, 8, 8);
  Mbarrier& barrier = mbarrier_at(address);
  const auto is_complete = [&] { return barrier.phase % 2 != parity % 2; };
  if (!blocks && !is_complete()) return poll(), false;
  wait_until(barrier.waiters, is_complete, [&barrier] {
    return "phase " + to_string(barrier.phase) + " of the mbarrier at byte " +
           to_string(address_in_block(barrier.address, 0) - kFirstShared) + ", which lacks " +
           to_string(barrier.pending_arrivals) + " of " + to_string(barrier.arrivals) +
           " arrivals and " + to_string(barrier.pending_bytes) + " bytes,";
  });
  return true;
}

}  // namespace emulator::ptx
