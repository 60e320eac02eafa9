// Registers as bits, and the instructions that work on one thread's.
#pragma once

#include "instructions.h"

#define EMULATOR_INLINE inline __attribute__((always_inline))

namespace emulator::ptx {

// The same bits, cut or extended.
template <class To, class From>
EMULATOR_INLINE To as(From x) {
  if constexpr (__is_same(To, From)) {
    return x;
  } else if constexpr (__is_same(From, float)) {
    return (To) __builtin_bit_cast(u32, x);
  } else if constexpr (__is_same(To, float)) {
    return __builtin_bit_cast(float, (u32)x);
  } else {
    return (To)(u64)x;
  }
}

template <class Register, class Value>
EMULATOR_INLINE void set(Register& to, Value value) {
  to = as<Register>(value);
}

EMULATOR_INLINE float flushed(float x) {
  return __builtin_fabsf(x) < __FLT_MIN__ ? __builtin_copysignf(0, x) : x;
}

// A NaN loses against a number, and -0 is less than 0.
EMULATOR_INLINE float greater(float a, float b) {
  return a > b || b != b || (a == b && __builtin_signbit(b)) ? a : b;
}
EMULATOR_INLINE float lesser(float a, float b) { return -greater(-a, -b); }
EMULATOR_INLINE float saturated(float x) { return lesser(greater(x, 0), 1); }

EMULATOR_INLINE u32 saturated_byte(int x) { return x < 0 ? 0 : x > 255 ? 255 : x; }

// It saturates, and NaN gives 0.
EMULATOR_INLINE int nearest_integer(float x) {
  return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : int(__builtin_rintf(greater(x, -0x1p31f)));
}

constexpr u32 size_of(Type type) {
  return type < Type::kF16 ? 1 : type < Type::kTf32 ? 2 : type < Type::kU64 ? 4 : 8;
}

// Bits above the type's own are ignored, as are the lowest 13 of a TF32 number.
EMULATOR_INLINE float decoded(Type type, u32 bits) {
  const auto half = [](u16 x) { return float(__builtin_bit_cast(_Float16, x)); };
  switch (type) {
    case Type::kU8:
      return u8(bits);
    case Type::kS8:
      return s8(bits);
    case Type::kE4m3:
      if ((bits & 0x7f) == 0x7f) return __builtin_nanf("");
      return 256 * half((bits & 0x80) << 8 | (bits & 0x7f) << 7);
    case Type::kE5m2:
      return half(bits << 8);
    case Type::kF16:
      return half(bits);
    case Type::kBf16:
      return as<float>(bits << 16);
    case Type::kTf32:
      return as<float>(bits & ~0x1fffu);
    default:
      return as<float>(bits);
  }
}

// The nearest finite float8, and the even one in a tie.
inline u32 encoded_float8(Type type, float x) {
  if (x != x) return 0x7f;
  const bool is_e4m3 = type == Type::kE4m3;
  const int mantissa = is_e4m3 ? 3 : 2, lowest = is_e4m3 ? -6 : -14;
  const float size = lesser(__builtin_fabsf(x), is_e4m3 ? 448 : 57344);
  const int own = int(as<u32>(size) >> 23) - 127, exponent = own < lowest ? lowest : own;
  const u32 steps = __builtin_rintf(size * as<float>((127 + mantissa - exponent) << 23));
  return (((exponent - lowest) << mantissa) + steps) | (as<u32>(x) >> 24 & 0x80);
}

// To the nearest, and to even in a tie.
EMULATOR_INLINE u32 encoded(Type type, float x) {
  const u32 bits = as<u32>(x);
  switch (type) {
    case Type::kE4m3:
    case Type::kE5m2:
      return encoded_float8(type, x);
    case Type::kF16:
      return x != x ? 0x7fff : __builtin_bit_cast(u16, _Float16(x));
    case Type::kBf16:
      return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    case Type::kTf32:
      return x != x ? 0x7fffe000 : (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu;
    default:
      return bits;
  }
}

// A tie goes away from zero.
EMULATOR_INLINE u32 encoded_tf32_away(float x) {
  return (as<u32>(x) + (__builtin_isfinite(x) ? 0x1000 : 0)) & ~0x1fffu;
}

// With 8 added, a selector spreads its byte's sign.
inline u32 permuted(u32 low, u32 high, u32 selectors) {
  u32 word = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const s8 byte = (u64(high) << 32 | low) >> 8 * (selectors & 7);
    word |= u32(u8(selectors & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return word;
}

EMULATOR_INLINE u32 looked_up(u32 a, u32 b, u32 c, u32 table) {
  u32 word = 0;
  for (int i = 0; i < 8; ++i) {
    if (table >> i & 1) word |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  }
  return word;
}

}  // namespace emulator::ptx
