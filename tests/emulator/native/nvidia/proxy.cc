// The async proxy's view of shared memory, through which wgmma and bulk copies read. Ordinary
// stores reach it at the next fence.proxy.async of any thread in the block.
#include "grid.h"

namespace emulator::ptx {
namespace {

// Null for static shared memory, which is not checked.
u8* in_view(Block& block, const u8* memory) {
  const size_t offset = u64(memory) - u64(block.dynamic_shared->data());
  if (offset >= block.dynamic_shared->size()) return nullptr;
  settle_fence(block);
  block.async_view.resize(block.dynamic_shared->size(), GuardedMemory::kPoison);
  return &block.async_view[offset];
}

}  // namespace

void fence_async_proxy(bool whole_cluster) {
  for (Block& block : running->block->cluster->blocks) {
    block.has_unsettled_fence |= whole_cluster || &block == running->block;
  }
}

void settle_fence(Block& block) {
  if (!std::exchange(block.has_unsettled_fence, false)) return;
  const u8* memory = block.dynamic_shared->data();
  block.async_view.assign(memory, memory + block.dynamic_shared->size());
}

void require_fenced(const u8* memory, u32 bytes) {
  const u8* view = in_view(*running->block, memory);
  require(!view || !std::memcmp(view, memory, bytes),
          "a wgmma or a bulk copy reads a store that no fence.proxy.async has followed");
}

void note_async_write(Block& block, const u8* memory, u32 bytes) {
  if (u8* view = in_view(block, memory)) std::memcpy(view, memory, bytes);
}

}  // namespace emulator::ptx
