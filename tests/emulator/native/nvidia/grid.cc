#include "grid.h"

#include <cfenv>
#include <mutex>

#include "../order.h"
#include "signals.h"

namespace emulator::ptx {

const Place* here;

namespace {

constexpr size_t kStackBytes = 256 << 10;
constexpr u32 kMostStaticShared = 48 << 10, kRankShift = 24;
constexpr int kMostIdleTurns = 5000, kMostOperationsInATurn = 20000;

struct Grid {
  const Launch& launch;
  std::vector<int> cluster_order, lane_order;
  std::vector<Cluster> resident;
  size_t started = 0;
  u64 progress = 0;
  std::minstd_rand random;
  Fiber host, scheduler;
  const Origin* landing = nullptr;  // of the transfer that is landing now
  Origin culprit;
  char fault[300] = "";
  bool is_stuck = false;
};

Grid* grid;

char* stack(size_t index) {
  static auto& stacks = *new std::vector<std::unique_ptr<char[]>>;
  while (stacks.size() <= index) stacks.emplace_back(new char[kStackBytes]);
  return stacks[index].get();
}

void yield() {
  running->frame = __builtin_frame_address(0);
  running->fiber.switch_to(grid->scheduler);
}

void run_thread() {
  grid->launch.kernel->run(grid->launch.arguments);
  Thread& thread = *running;
  Block& block = *thread.block;
  require(thread.warp->products.empty(), "a thread ends with a wgmma that it has not waited for");
  thread.copies.finish_all();
  thread.store_reads.finish_all();
  thread.store_writes.finish_all();
  if (!(thread.warp->live &= ~thread.bit)) {
    --block.live_warps;
    release_if_complete(block, block.barriers[0]);
    require(block.live_warps || block.dynamic_shared->margins_are_intact(),
            "a write outside shared memory");
  }
  --block.cluster->live_threads;
  if (thread.cluster_phase > block.cluster->phase) --block.cluster->arrived;
  release_if_complete(*block.cluster);
  note_progress();
  yield();
}

void start_block(Block& block, Cluster& cluster, u32 index, size_t first_stack) {
  const Launch& launch = grid->launch;
  const u32 size = cluster.blocks.size(), warps = (launch.threads + kLanes - 1) / kLanes;
  Block fresh = {};
  fresh.dynamic_shared = std::move(block.dynamic_shared);
  fresh.threads = std::move(block.threads);
  block = std::move(fresh);
  if (!block.dynamic_shared) {
    block.dynamic_shared = std::make_unique<GuardedMemory>(launch.shared_bytes, 1024);
  }
  block.dynamic_shared->spoil();
  block.cluster = &cluster;
  block.live_warps = warps;
  block.warps.resize(warps);
  block.threads.assign(launch.threads, {});
  const auto [most_threads, resident_blocks] = launch.kernel->bounds;
  for (u32 i = 0; i < launch.threads; ++i) {
    Thread& thread = block.threads[i];
    Warp& warp = block.warps[i / kLanes];
    thread.place = {{i, 0, 0},    {index, 0, 0}, {launch.threads, 1, 1},      {launch.blocks, 1, 1},
                    index % size, size,          block.dynamic_shared->data()};
    thread.warp = &warp, thread.block = &block, thread.bit = 1u << i % kLanes;
    // Stacks that all ended at the same place in a page would fight over a few cache sets.
    thread.fiber.prepare(stack(first_stack + i), kStackBytes - 64 * (i % 64), run_thread);
    warp.lanes = &thread - i % kLanes;
    warp.ready = warp.live |= thread.bit;
    warp.registers = std::min(65536 / (most_threads * resident_blocks) / 8 * 8, 256u);
  }
}

// False if none is left.
bool start_next(Cluster& cluster) {
  if (grid->started == grid->cluster_order.size()) return false;
  const u32 size = cluster.blocks.size(), index = grid->cluster_order[grid->started++];
  const u32 slot = &cluster - grid->resident.data(), threads = grid->launch.threads;
  cluster.live_threads = size * threads, cluster.arrived = cluster.phase = 0;
  for (u32 rank = 0; rank < size; ++rank) {
    start_block(cluster.blocks[rank], cluster, index * size + rank,
                1 + (slot * size + rank) * threads);
  }
  const int warps = cluster.blocks[0].warps.size();
  cluster.order.clear();
  for (int i : order_of(size * warps, grid->launch.seed + index)) {
    cluster.order.push_back(&cluster.blocks[i / warps].warps[i % warps]);
  }
  return true;
}

void run_warp(Warp& warp) {
  warp.ready |= std::exchange(warp.polling, 0);
  for (int operations = 0; warp.ready && operations < kMostOperationsInATurn; ++operations) {
    for (int lane : grid->lane_order) {
      if (!(warp.ready >> lane & 1)) continue;
      warp.ready &= ~(1u << lane);
      running = warp.lanes + lane, here = &running->place;
      grid->scheduler.switch_to(running->fiber);
    }
    for (Block& block : running->block->cluster->blocks) settle_fence(block);
    if (warp.arrived && warp.arrived == warp.live) {
      running = warp.lanes + __builtin_ctz(warp.live), here = &running->place;
      warp.operation(warp, warp.arguments);
      std::fill_n(warp.arguments, kLanes, nullptr);
      warp.ready = std::exchange(warp.arrived, 0);
    }
  }
}

// By the seed: the oldest or any, once no warp can do without, or else the newest at once.
void land_transfers(Cluster& cluster) {
  const u32 mode = grid->launch.seed % 3;
  const auto is_ready = [](const Warp* warp) { return warp->ready; };
  auto& transfers = cluster.in_flight;
  while (!transfers.empty()) {
    if (mode != 1 && std::any_of(cluster.order.begin(), cluster.order.end(), is_ready)) return;
    const size_t count = transfers.size();
    const auto chosen = transfers.begin() + (mode == 0   ? 0
                                             : mode == 1 ? count - 1
                                                         : grid->random() % count);
    const Transfer transfer = std::move(*chosen);
    transfers.erase(chosen);
    running = &cluster.blocks[transfer.origin.block % cluster.blocks.size()].threads[0];
    here = &running->place, grid->landing = &transfer.origin;
    transfer.land();
    grid->landing = nullptr;
    note_progress();
  }
}

void run_clusters() {
  for (int idle_turns = 0; !grid->is_stuck; grid->is_stuck = idle_turns > kMostIdleTurns) {
    const u64 progress = grid->progress;
    bool any_is_live = false;
    for (Cluster& cluster : grid->resident) {
      if (!cluster.live_threads && !start_next(cluster)) continue;
      any_is_live = true;
      if (grid->launch.seed % 3 == 2) {
        std::shuffle(cluster.order.begin(), cluster.order.end(), grid->random);
      }
      for (Warp* warp : cluster.order) run_warp(*warp);
      land_transfers(cluster);
    }
    if (!any_is_live) break;
    idle_turns = progress == grid->progress ? idle_turns + 1 : 0;
  }
  grid->scheduler.switch_to(grid->host);
}

u32 first_static_shared() {
  return kFirstShared + (grid->launch.shared_bytes + 1023) / 1024 * 1024;
}

}  // namespace

void end_launch(const char* cause, const void* frame, const void* instruction) {
  std::snprintf(grid->fault, sizeof(grid->fault), "%s", cause);
  grid->culprit = grid->landing ? *grid->landing : origin_of(*running, frame, instruction);
  Fiber().switch_to(grid->host);
  __builtin_unreachable();
}

void trap(const char* cause) { end_launch(cause, __builtin_frame_address(0), nullptr); }

void note_progress() { ++grid->progress; }

void poll() {
  running->warp->polling |= running->bit;
  yield();
}

void sleep_in(Waiters& waiters, const std::function<std::string()>& what) {
  waiters.push_back(running);
  running->waits_for = &what;
  yield();
  running->waits_for = nullptr;
}

void wake(Waiters& waiters) {
  for (Thread* thread : waiters) thread->warp->ready |= thread->bit;
  waiters.clear();
  note_progress();
}

void together(const char* instruction, WarpOperation operation, void* argument) {
  Warp& warp = *running->warp;
  if (warp.arrived && warp.instruction != instruction && strcmp(warp.instruction, instruction)) {
    fail(std::string("the lanes of a warp wait at both ") + warp.instruction + " and " +
         instruction);
  }
  warp.instruction = instruction, warp.operation = operation;
  warp.arguments[here->thread.x % kLanes] = argument;
  warp.arrived |= running->bit;
  yield();
}

void land_later(Action land) {
  running->block->cluster->in_flight.push_back(
      {origin_of(*running, __builtin_frame_address(0)), std::move(land)});
}

// A warp operation runs on the scheduler's stack, and counts as its lane's.
Origin origin_of(const Thread& thread, const void* frame, const void* instruction) {
  const auto is_near = [](const void* inner, const void* outer) {
    return inner < outer && u64(outer) - u64(inner) < kStackBytes && u64(outer) % 8 == 0;
  };
  if (is_near(stack(0), frame)) frame = thread.frame, instruction = nullptr;
  Origin origin = {thread.place.block.x, thread.place.thread.x, {instruction}};
  const size_t slot = thread.block->cluster - grid->resident.data();
  const char* own =
      stack(1 + (slot * thread.place.cluster_blocks + thread.place.rank) * grid->launch.threads +
            origin.thread);
  for (size_t i = instruction != nullptr; i + 1 < std::size(origin.calls); ++i) {
    if (!is_near(own, frame)) break;
    origin.calls[i] = static_cast<const void* const*>(frame)[1];
    frame = static_cast<const void* const*>(frame)[0];
  }
  return origin;
}

void* static_shared(const void* declaration, u32 bytes) {
  Block& block = *running->block;
  if (!block.static_shared) {
    block.static_shared = std::make_unique<GuardedMemory>(kMostStaticShared, 1024);
  }
  const auto [entry, is_new] = block.static_offsets.try_emplace(declaration, block.static_bytes);
  if (is_new) block.static_bytes += (bytes + 127) / 128 * 128;
  require(block.static_bytes <= kMostStaticShared, "too much static shared memory");
  return block.static_shared->data() + entry->second;
}

u32 shared_address(const void* pointer) {
  const Block& block = *running->block;
  u32 offset = kFirstShared + (u64(pointer) - u64(here->dynamic_shared));
  if (block.static_shared && u64(pointer) - u64(block.static_shared->data()) < block.static_bytes) {
    offset = first_static_shared() + (u64(pointer) - u64(block.static_shared->data()));
  }
  return (here->rank << kRankShift) + offset;
}

u32 address_in_block(u32 address, u32 rank) {
  return rank << kRankShift | address % (1 << kRankShift);
}

Block& block_at(u32 address) {
  auto& blocks = running->block->cluster->blocks;
  require(address >> kRankShift < blocks.size(), "a shared address outside the cluster");
  Block& block = blocks[address >> kRankShift];
  require(block.live_warps, "an access to the shared memory of a block that has ended");
  return block;
}

u8* cluster_shared(u32 address, u32 bytes, u32 alignment) {
  const Block& block = block_at(address);
  require(address % alignment == 0, "a misaligned access to shared memory");
  address %= 1 << kRankShift;
  if (u64(address - kFirstShared) + bytes <= grid->launch.shared_bytes) {
    return block.dynamic_shared->data() + (address - kFirstShared);
  }
  const u32 offset = address - first_static_shared();
  require(u64(offset) + bytes <= block.static_bytes, "an access outside shared memory");
  return block.static_shared->data() + offset;
}

u8* own_shared(u32 address, u32 bytes, u32 alignment) {
  require(address >> kRankShift == here->rank, "a shared::cta address of another block");
  return cluster_shared(address, bytes, alignment);
}

u8* global(u64 address, u32 alignment) {
  require(address % alignment == 0, "a misaligned access to global memory");
  return reinterpret_cast<u8*>(address);
}

void run_grid(const Launch& launch, std::string& fault) {
  static auto& mutex = *new std::mutex;  // launches take turns, and share the stacks
  const std::lock_guard lock(mutex);
  const u32 size = launch.kernel->cluster.x, clusters = launch.blocks / size;
  Grid state = {launch, order_of(clusters, launch.seed), order_of(kLanes, launch.seed)};
  state.random.seed(launch.seed);
  state.resident = std::vector<Cluster>(std::clamp(launch.multiprocessors / size, 1u, clusters));
  for (Cluster& cluster : state.resident) cluster.blocks = std::vector<Block>(size);
  state.scheduler.prepare(stack(0), kStackBytes, run_clusters);
  grid = &state;

  std::fenv_t xla;  // XLA's threads flush subnormal numbers to zero, and a GPU does not
  std::fegetenv(&xla);
  std::fesetenv(FE_DFL_ENV);
  {
    const FaultCatcher catcher(launch);
    state.host.switch_to(state.scheduler);
  }
  std::fesetenv(&xla);

  if (state.fault[0]) fault = state.fault + describe(state.culprit, launch.kernel);
  if (!state.is_stuck) return;
  fault = "a deadlock";
  int shown = 0;
  for (const Cluster& cluster : state.resident) {
    if (cluster.live_threads && shown++ < 2) fault += describe_waits(cluster, launch.kernel);
  }
}

}  // namespace emulator::ptx
