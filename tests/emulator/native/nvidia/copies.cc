// Asynchronous copies. Each does harm as early, and good as late, as it may: a destination in
// shared memory turns to NaN at once, and gets its data only when something waits for it.
#include "grid.h"
#include "tensor_map.h"

namespace emulator::ptx {
namespace {

void spoil(u8* memory, u32 bytes) { std::memset(memory, GuardedMemory::kPoison, bytes); }

template <class Number>
Number combined(Reduction reduction, Number a, Number b) {
  if (reduction == Reduction::kAdd) return a + b;
  return reduction == Reduction::kMin ? std::min(a, b) : std::max(a, b);
}

TensorMap map_at(u64 address, int rank) {
  TensorMap map;
  std::memcpy(&map, global(address, 64), sizeof(map));
  require(map.magic == TensorMap::kMagic, "a tensor map that was not encoded");
  require(map.rank == rank, "a TMA instruction of another rank than its tensor map");
  return map;
}

// The part of an array that one instruction copies.
class Box {
 public:
  Box(u64 map, int rank, const int* corner) : map_(map_at(map, rank)) {
    std::copy_n(corner, rank, corner_);
    require(corner[0] * size_of(type()) % 16 == 0, "a box that starts within 16 bytes");
    require(!map_.swizzle_bytes || row_bytes() == map_.swizzle_bytes,
            "a box that is narrower than its swizzle is not emulated");
    for (int axis = 1; axis < rank; ++axis) rows_ *= map_.box[axis];
  }

  Type type() const { return map_.type; }
  u32 bytes() const { return rows_ * row_bytes(); }

  // `address` is that of `tile`, on which the swizzle depends.
  void load(u32 address, u8* tile) const {
    for_each_unit(address, [&](u32 offset, const u8* array, u32 bytes) {
      u32 words[4] = {};
      if (map_.fills_with_nan) std::fill_n(words, 4, 0x7ff77ff7);
      if (bytes) std::memcpy(words, array, bytes);
      for (u32& word : words) {
        if (type() == Type::kTf32) word = encoded(Type::kTf32, as<float>(word));
      }
      std::memcpy(tile + offset, words, 16);
    });
  }

  void store(u32 address, const u8* tile, Reduction reduction) const {
    for_each_unit(address, [&](u32 offset, u8* array, u32 bytes) {
      if (bytes) reduce(reduction, type(), array, tile + offset, bytes);
    });
  }

 private:
  u32 row_bytes() const { return map_.box[0] * size_of(type()); }

  // Gives each 16 bytes' offset in the tile, their place in the array, and how many are in bounds.
  template <class Visit>
  void for_each_unit(u32 address, Visit visit) const {
    const s64 size = size_of(type()), width = map_.sizes[0] * size;
    for (u32 row = 0; row < rows_; ++row) {
      u64 line = map_.data;  // which may wrap around
      bool is_inside = true;
      for (u32 axis = 1, rest = row; axis < map_.rank; rest /= map_.box[axis++]) {
        const s64 index = s64(corner_[axis]) + rest % map_.box[axis];
        is_inside &= u64(index) < map_.sizes[axis];
        line += index * map_.strides[axis];
      }
      for (u32 byte = 0; byte < row_bytes(); byte += 16) {
        const s64 first = corner_[0] * size + byte;
        const u32 place = address + row * row_bytes() + byte;
        visit(swizzled(place, std::max<u32>(map_.swizzle_bytes, 16)) - address,
              reinterpret_cast<u8*>(line + first),
              is_inside && first >= 0 ? std::clamp<s64>(width - first, 0, 16) : 0);
      }
    }
  }

  TensorMap map_;
  int corner_[5];
  u32 rows_ = 1;
};

using Fill = std::function<void(u32 address, u8* memory)>;

void deliver(u32 to, u32 bytes, u32 alignment, u32 mbarrier, bool overwrites, Fill fill) {
  require(&block_at(to) == &block_at(mbarrier), "a copy and its mbarrier are in different blocks");
  update_mbarrier(mbarrier, 0, 0);  // which must exist by now
  u8* memory = cluster_shared(to, bytes, alignment);
  if (overwrites) spoil(memory, bytes), note_async_write(block_at(to), memory, bytes);
  land_later([=] {
    Block& block = block_at(to);  // which must not have ended
    fill(to, memory);
    note_async_write(block, memory, bytes);
    update_mbarrier(mbarrier, 0, -bytes);
  });
}

void multicast(u32 to, u32 bytes, u32 alignment, u32 mbarrier, u32 blocks, Fill fill) {
  if (blocks == kNoMulticast) return deliver(to, bytes, alignment, mbarrier, true, fill);
  for (; blocks; blocks &= blocks - 1) {
    const u32 rank = __builtin_ctz(blocks);
    deliver(address_in_block(to, rank), bytes, alignment, address_in_block(mbarrier, rank), true,
            fill);
  }
}

// What a copy reads from shared memory, which must stay as it is until the copy is done with it.
class Source {
 public:
  Source(u32 address, u32 bytes, u32 alignment) : address_(address) {
    require(bytes % 16 == 0, "a bulk copy whose size is no multiple of 16");
    const u8* memory = own_shared(address, bytes, alignment);
    require_fenced(memory, bytes);
    bytes_ = std::make_shared<Bytes>(memory, memory + bytes);
  }

  const u8* data() const { return bytes_->data(); }

  void check() const {
    require(!std::memcmp(data(), cluster_shared(address_, bytes_->size(), 16), bytes_->size()),
            "the source of a bulk copy changed before the copy was waited for");
  }

 private:
  u32 address_;
  std::shared_ptr<Bytes> bytes_;
};

void start_store(const Source& source, Action write) {
  running->store_reads.add([=] { source.check(); });
  running->store_writes.add(std::move(write));
  note_progress();
}

}  // namespace

void reduce(Reduction reduction, Type type, void* sums, const void* terms, u32 bytes) {
  if (reduction == Reduction::kNone) return void(std::memcpy(sums, terms, bytes));
  const u32 size = size_of(type);
  for (u32 offset = 0; offset < bytes; offset += size) {
    u64 a = 0, b = 0;
    std::memcpy(&a, static_cast<u8*>(sums) + offset, size);
    std::memcpy(&b, static_cast<const u8*>(terms) + offset, size);
    if (type == Type::kS32) {
      a = combined<s64>(reduction, s32(a), s32(b));
    } else if (type == Type::kU32 || type == Type::kU64) {
      a = combined(reduction, a, b);
    } else {
      a = encoded(type, combined(reduction, decoded(type, a), decoded(type, b)));
    }
    std::memcpy(static_cast<u8*>(sums) + offset, &a, size);
  }
}

void start_copy(u32 to, u64 from, u32 bytes, u32 bytes_read) {
  require(bytes_read <= bytes, "cp.async reads more than it writes");
  u8* memory = own_shared(to, bytes, bytes);
  u8 data[16] = {};
  if (bytes_read) std::memcpy(data, global(from, bytes), bytes_read);
  spoil(memory, bytes);
  running->copies.add([=] { std::memcpy(memory, data, bytes); });
}

void commit_copies() { running->copies.commit(); }
void wait_for_copies(u32 pending) { running->copies.finish(pending); }

void arrive_after_copies(u32 mbarrier, bool is_counted) {
  if (!is_counted) update_mbarrier(mbarrier, -1, 0);
  land_later([=, thread = running, mark = running->copies.mark()] {
    thread->copies.finish_before(mark);
    update_mbarrier(mbarrier, 1, 0);
  });
}

void load_bulk(u32 to, u64 from, u32 bytes, u32 mbarrier, u32 blocks) {
  require(bytes % 16 == 0, "a bulk copy whose size is no multiple of 16");
  multicast(to, bytes, 16, mbarrier, blocks,
            [=](u32, u8* memory) { std::memcpy(memory, global(from, 16), bytes); });
}

void load_tensor(u32 to, u64 map, int rank, const int* corner, u32 mbarrier, u32 blocks) {
  const Box box(map, rank, corner);
  multicast(to, box.bytes(), 128, mbarrier, blocks,
            [=](u32 address, u8* tile) { box.load(address, tile); });
}

void copy_to_peer(u32 to, u32 from, u32 bytes, u32 mbarrier, Reduction reduction, Type type) {
  const Source source(from, bytes, 16);
  deliver(to, bytes, 16, mbarrier, reduction == Reduction::kNone, [=](u32, u8* memory) {
    source.check();
    reduce(reduction, type, memory, source.data(), bytes);
  });
}

void store_to_peer(u32 to, const void* values, u32 bytes, u32 mbarrier, Reduction reduction,
                   Type type) {
  u8 data[16];
  std::memcpy(data, values, bytes);
  deliver(to, bytes, bytes, mbarrier, reduction == Reduction::kNone,
          [=](u32, u8* memory) { reduce(reduction, type, memory, data, bytes); });
}

void store_bulk(u64 to, u32 from, u32 bytes, Reduction reduction, Type type) {
  const Source source(from, bytes, 16);
  start_store(source, [=] { reduce(reduction, type, global(to, 16), source.data(), bytes); });
}

void store_tensor(u64 map, int rank, const int* corner, u32 from, Reduction reduction) {
  require(*std::min_element(corner, corner + rank) >= 0, "a TMA store at a negative coordinate");
  const Box box(map, rank, corner);
  const Source source(from, box.bytes(), 128);
  start_store(source, [=] { box.store(from, source.data(), reduction); });
}

void commit_stores() { running->store_reads.commit(), running->store_writes.commit(); }

void wait_for_stores(u32 pending, bool only_reads) {
  running->store_reads.finish(pending);
  if (!only_reads) running->store_writes.finish(pending);
}

}  // namespace emulator::ptx
