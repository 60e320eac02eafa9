// The instructions that a warp's lanes take together, but for products.
#include "grid.h"

namespace emulator::ptx {
namespace {

struct MatrixMove {
  int count;
  bool transposed;
  u32 address, *words;
};

// Lane l gives the address of row l % 8 of matrix l / 8, and holds a pair from row l / 4 of each.
template <bool kStores>
void move_matrices(Warp& warp, const Arguments& lanes) {
  require(warp.live == ~0u, "ldmatrix or stmatrix in a warp with lanes that have ended");
  const auto of = [&](int lane) { return static_cast<MatrixMove*>(lanes[lane]); };
  for (int line = 0; line < 8 * of(0)->count; ++line) {
    u8* memory = own_shared(of(line)->address, 16, 16);
    for (int i = 0; i < 8; ++i) {
      const int element = of(0)->transposed ? 8 * i + line % 8 : line % 8 * 8 + i;
      u8* held = reinterpret_cast<u8*>(of(element / 2)->words + line / 8) + element % 2 * 2;
      kStores ? std::memcpy(memory + 2 * i, held, 2) : std::memcpy(held, memory + 2 * i, 2);
    }
  }
}

}  // namespace

const Offers& exchange(const char* instruction, u32 members, u64 value) {
  Warp& own = *running->warp;
  require(!(own.live & ~members), "a warp operation on only some lanes is not emulated");
  const auto collect = [](Warp& warp, const Arguments& lanes) {
    for (int lane = 0; lane < kLanes; ++lane) warp.offers.values[lane] = u64(lanes[lane]);
    warp.offers.live = warp.live;
  };
  together(instruction, collect, reinterpret_cast<void*>(value));
  return own.offers;
}

void load_matrices(int count, bool transposed, u32 address, u32* words) {
  MatrixMove own = {count, transposed, address, words};
  together("ldmatrix", move_matrices<false>, &own);
}

void store_matrices(int count, bool transposed, u32 address, u32* words) {
  MatrixMove own = {count, transposed, address, words};
  together("stmatrix", move_matrices<true>, &own);
}

// A warp starts with as many as the launch bounds allow.
void set_registers(bool increases, u32 count) {
  require(count >= 24 && count <= 256 && count % 8 == 0, "setmaxnreg with an invalid count");
  Warp& warp = *running->warp;
  Block& block = *running->block;
  require(increases ? count >= warp.registers : count <= warp.registers,
          "setmaxnreg goes the other way than it says");
  exchange("setmaxnreg", ~0u);
  if (running->bit == 1) {
    wait_until(
        block.register_waiters, [&] { return block.spare_registers + warp.registers >= count; },
        [=] { return std::to_string(count) + " registers, which the block cannot spare,"; });
    block.spare_registers += std::exchange(warp.registers, count) - count;
    wake(block.register_waiters);
  }
  exchange("setmaxnreg", ~0u);
}

}  // namespace emulator::ptx
