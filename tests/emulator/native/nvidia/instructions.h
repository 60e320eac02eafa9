// What a running CUDA kernel asks of the emulator: the instructions that have state, or that cross
// lanes. Every kernel build reads this, so it includes nothing.
#pragma once

namespace emulator::ptx {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using s8 = signed char;
using s16 = short;
using s32 = int;
using s64 = long long;
using f32 = float;

constexpr int kLanes = 32;

enum class Type : u8 { kU8, kS8, kE4m3, kE5m2, kF16, kBf16, kTf32, kF32, kU32, kS32, kU64 };

struct Index {
  u32 x, y, z;
};

struct Place {
  Index thread, block, threads, blocks;
  u32 rank, cluster_blocks;
  u8* dynamic_shared;
};

extern const Place* here;  // the running thread's

// A kernel build exports one for each kernel, under the kernel's name with "emulated_" in front.
struct Kernel {
  void (*run)(void** arguments);
  struct {
    u32 threads = 1024, resident_blocks = 1;
  } bounds;
  Index cluster;
};

// Ends the launch with an error.
[[noreturn]] void trap(const char* cause);

// grid.cc
void poll();           // lets all others run, as the thread may be spinning
void note_progress();  // what a spinning thread waits for may have happened
void* static_shared(const void* declaration, u32 bytes);
u32 shared_address(const void* pointer);
u32 address_in_block(u32 address, u32 rank);
u8* own_shared(u32 address, u32 bytes, u32 alignment);
u8* cluster_shared(u32 address, u32 bytes, u32 alignment);
u8* global(u64 address, u32 alignment);

// warp.cc. Each waits until every live lane of the warp has come to the same instruction.
struct Offers {
  u64 values[kLanes];
  u32 live;
};
const Offers& exchange(const char* instruction, u32 members, u64 value = 0);
void load_matrices(int count, bool transposed, u32 address, u32* words);
void store_matrices(int count, bool transposed, u32 address, u32* words);
void set_registers(bool increases, u32 count);

// barriers.cc
struct Votes {
  u32 ayes, noes;
};
constexpr u32 kWholeBlock = 0;
Votes meet_at_barrier(u32 number, u32 threads, bool waits, bool vote = false);
void arrive_in_cluster();
void wait_for_cluster();
void init_mbarrier(u32 address, u32 arrivals);
u64 update_mbarrier(u32 address, u32 arrivals, int bytes);  // returns the phase before
bool test_mbarrier(u32 address, u32 parity, bool blocks);

// proxy.cc
void fence_async_proxy(bool whole_cluster);

// copies.cc
enum class Reduction : u8 { kNone, kAdd, kMin, kMax };
constexpr u32 kNoMulticast = ~0u;
void reduce(Reduction reduction, Type type, void* sums, const void* terms, u32 bytes);
void start_copy(u32 to, u64 from, u32 bytes, u32 bytes_read);
void commit_copies();
void wait_for_copies(u32 pending);
void arrive_after_copies(u32 mbarrier, bool is_counted);
void load_bulk(u32 to, u64 from, u32 bytes, u32 mbarrier, u32 blocks);
void load_tensor(u32 to, u64 map, int rank, const int* corner, u32 mbarrier, u32 blocks);
void copy_to_peer(u32 to, u32 from, u32 bytes, u32 mbarrier, Reduction, Type);
void store_to_peer(u32 to, const void* values, u32 bytes, u32 mbarrier, Reduction, Type);
void store_bulk(u64 to, u32 from, u32 bytes, Reduction, Type);
void store_tensor(u64 map, int rank, const int* corner, u32 from, Reduction);
void commit_stores();
void wait_for_stores(u32 pending, bool only_reads);

// products.cc. Every shape sums over 32 bytes of each operand.
struct Mma {
  Type left_type, right_type;
  u32 left[4], right[2], sums[4];
};
void multiply(Mma& own);

struct Wgmma {
  Type left_type, right_type;
  int columns;
  bool adds, left_is_shared, left_is_transposed, right_is_transposed;
  int sign;
  u64 left_descriptor, right_descriptor;
  u32 left[4];
  void* const* sums;  // columns / 2 registers
};
void fence_products();
void start_product(const Wgmma& own);
void commit_products();
void wait_for_products(u32 pending);

}  // namespace emulator::ptx
