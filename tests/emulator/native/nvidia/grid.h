// The state of a launch. One host thread runs all of it, with a fiber for each of its threads.
//
// A lane runs alone until its next warp operation, and a warp until it has to wait. The resident
// clusters take turns.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "../fiber.h"
#include "../guarded_memory.h"
#include "launch.h"
#include "numbers.h"

namespace emulator::ptx {

struct Thread;
struct Warp;
struct Block;
struct Cluster;

constexpr u32 kFirstShared = 1024;  // the driver keeps the addresses before

using Bytes = std::vector<u8>;
using Action = std::function<void()>;
using Waiters = std::vector<Thread*>;

// Asynchronous work that is committed, and waited for, in groups.
class Groups {
 public:
  void add(Action action) { entries_.push_back({added_++, commits_, std::move(action)}); }
  void commit() { ++commits_; }
  bool empty() const { return entries_.empty(); }

  // Does all but the last `pending` groups.
  void finish(u32 pending) {
    finish_while([&](const Entry& entry) { return entry.group + pending < commits_; });
  }

  // Does what was added before `mark` was taken.
  u32 mark() const { return added_; }
  void finish_before(u32 mark) {
    finish_while([&](const Entry& entry) { return entry.index < mark; });
  }

  void finish_all() { commit(), finish(0); }

 private:
  struct Entry {
    u32 index, group;
    Action action;
  };

  template <class IsDue>
  void finish_while(IsDue is_due) {
    auto entry = entries_.begin();
    for (; entry != entries_.end() && is_due(*entry); ++entry) entry->action();
    entries_.erase(entries_.begin(), entry);
  }

  std::vector<Entry> entries_;
  u32 added_ = 0, commits_ = 0;
};

// Where a thread is in the kernel's source.
struct Origin {
  u32 block, thread;
  const void* calls[16];  // return addresses, innermost first, up to a null
};

struct Thread {
  Place place;
  Fiber fiber;
  Warp* warp;
  Block* block;
  u32 bit;                                        // of its lane
  const void* frame;                              // where it stopped
  const std::function<std::string()>* waits_for;  // unless it is at a warp operation, or polling
  u32 cluster_phase;                              // that it last arrived in, plus 1
  Groups copies, store_reads, store_writes;
};

// Each live lane's argument, or null.
using Arguments = void* [kLanes];
using WarpOperation = void (*)(Warp&, const Arguments&);

struct Warp {
  Thread* lanes;
  u32 live, ready, polling, arrived;  // a bit for each lane
  const char* instruction;            // that the lanes have arrived at
  WarpOperation operation;
  Arguments arguments;
  Offers offers;
  u32 registers;
  bool has_fenced;
  Groups products;
};

struct NamedBarrier {
  u32 threads, arrived, phase;
  Votes votes, result;
  Waiters waiters;
};

struct Mbarrier {
  u32 address, arrivals;
  int pending_arrivals, pending_bytes;
  u32 phase;
  Waiters waiters;
};

struct Block {
  Cluster* cluster;
  u32 live_warps;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::unique_ptr<GuardedMemory> dynamic_shared, static_shared;
  std::map<const void*, u32> static_offsets;
  u32 static_bytes;
  Bytes async_view;
  bool has_unsettled_fence;  // the view is copied once for all of a warp's lanes
  NamedBarrier barriers[16];
  std::deque<Mbarrier> mbarriers;
  u32 spare_registers;  // for each lane of one warp
  Waiters register_waiters;
};

struct Transfer {
  Origin origin;
  Action land;
};

struct Cluster {
  std::vector<Block> blocks;
  std::vector<Warp*> order;
  u32 live_threads, arrived, phase;
  Waiters waiters;
  std::deque<Transfer> in_flight;
};

inline Thread* running;

[[noreturn]] inline void fail(const std::string& cause) { trap(cause.c_str()); }
inline void require(bool holds, const char* cause) {
  if (!holds) trap(cause);
}

// grid.cc
[[noreturn]] void end_launch(const char* cause, const void* frame, const void* instruction);
Origin origin_of(const Thread& thread, const void* frame, const void* instruction = nullptr);
void sleep_in(Waiters& waiters, const std::function<std::string()>& what);
void wake(Waiters& waiters);
void together(const char* instruction, WarpOperation operation, void* argument = nullptr);
void land_later(Action land);
Block& block_at(u32 address);

template <class Condition, class Description>
void wait_until(Waiters& waiters, Condition holds, Description what) {
  while (!holds()) sleep_in(waiters, what);
}

// barriers.cc
void release_if_complete(Block& block, NamedBarrier& barrier);
void release_if_complete(Cluster& cluster);

// proxy.cc
void settle_fence(Block& block);
void require_fenced(const u8* memory, u32 bytes);
void note_async_write(Block& block, const u8* memory, u32 bytes);

// report.cc
std::string describe(const Origin& origin, const Kernel* kernel);
std::string describe_waits(const Cluster& cluster, const Kernel* kernel);

// A 16-byte unit's place under the swizzle of rows of 32, 64 or 128 bytes. 16 means none.
inline u32 swizzled(u32 address, u32 row_bytes) {
  return address ^ (address >> 3 & (row_bytes - 16));
}

}  // namespace emulator::ptx
