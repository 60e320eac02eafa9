// What the stand-in driver writes into a CUtensorMap.
#pragma once

#include "instructions.h"

namespace emulator::ptx {

struct TensorMap {
  static constexpr u32 kMagic = 0x70614d54;

  u64 data, sizes[5], strides[5];  // the strides in bytes
  u32 magic;
  u16 box[5];
  u8 rank, swizzle_bytes;
  Type type;  // integers of one and two bytes are kU8 and kF16
  bool fills_with_nan;
};
static_assert(sizeof(TensorMap) <= 128);

}  // namespace emulator::ptx
