// Vectors of the target's width, through the vector extension of GCC and Clang.
#pragma once

namespace jax_gqa::cpu {
namespace {

constexpr int kVectorBytes = JAX_GQA_VECTOR_BYTES;
constexpr int kVectorRegisters = JAX_GQA_VECTOR_REGISTERS;

template <class Lane, int kCount>
struct VectorType {
  typedef Lane Type __attribute__((vector_size(kCount * sizeof(Lane))));
};

template <class Lane>
constexpr int kLanes = kVectorBytes / sizeof(Lane);

template <class Lane, int kCount = kLanes<Lane>>
using Vector = typename VectorType<Lane, kCount>::Type;

template <class Real>
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

template <class To, class From>
JAX_GQA_INLINE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class Lane, int kCount = kLanes<Lane>>
JAX_GQA_INLINE Vector<Lane, kCount> load(const Lane* from) {
  Vector<Lane, kCount> vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Lane, int kCount = kLanes<Lane>>
JAX_GQA_INLINE void store(Lane* to, Vector<Lane, kCount> vector) {
  // Unlike memcpy, a typed store lets the compiler keep sizes and pointers in registers across it.
  typedef Lane Unaligned __attribute__((vector_size(sizeof vector), aligned(sizeof(Lane))));
  *reinterpret_cast<Unaligned*>(to) = vector;
}

template <class Lane>
JAX_GQA_INLINE Vector<Lane> broadcast(Lane value) {
  return value - Vector<Lane>{};
}

// (0, 1, 2, ...)
template <class Lane>
JAX_GQA_INLINE Vector<Lane> lane_numbers() {
  Vector<Lane> numbers{};
  JAX_GQA_UNROLL
  for (int lane = 0; lane < kLanes<Lane>; ++lane) numbers[lane] = Lane(lane);
  return numbers;
}

// `count` rounded up to whole vectors.
template <class Lane>
JAX_GQA_INLINE int whole_vectors(int count) {
  return (count + kLanes<Lane> - 1) / kLanes<Lane> * kLanes<Lane>;
}

template <class Real, int kDegree>
struct ExpSeries {
  constexpr ExpSeries() {
    double term = 1;
    for (int power = 0; power <= kDegree; term /= ++power) coefficients[power] = Real(term);
  }
  Real coefficients[kDegree + 1] = {};
};

// e^x to about one unit in the last place, for x that does not overflow. Results near the
// subnormal range and e^-inf are 0, and NaN stays NaN.
template <class Real>
JAX_GQA_INLINE Vector<Real> exponential(Vector<Real> x) {
  using Limits = std::numeric_limits<Real>;
  using Bits = Vector<std::conditional_t<sizeof(Real) == 4, u32, u64>>;
  constexpr int kFractionBits = Limits::digits - 1;
  constexpr int kDegree = sizeof(Real) == 4 ? 7 : 13;
  constexpr ExpSeries<Real, kDegree> kSeries;
  // ln 2 in two parts, the first so short that its product with n is exact.
  constexpr Real kLn2High = 0.693359375, kLn2Low = Real(-2.1219444005469058277e-4);

  // x = n ln 2 + r. Adding kRounder rounds to n and leaves its biased exponent in the low bits.
  constexpr Real kRounder = Real(3ull << (kFractionBits - 1)) + (Limits::max_exponent - 1);
  const Vector<Real> rounded = x * Real(1.4426950408889634074) + kRounder;
  const Vector<Real> n = rounded - kRounder;
  const Vector<Real> r = x - n * kLn2High - n * kLn2Low;

  Vector<Real> series = broadcast(kSeries.coefficients[kDegree]);
  JAX_GQA_UNROLL
  for (int power = kDegree - 1; power >= 0; --power) {
    series = series * r + kSeries.coefficients[power];
  }
  const auto two_to_n = same_bits<Vector<Real>>(same_bits<Bits>(rounded) << kFractionBits);
  return x < Limits::min_exponent * kLn2High ? Vector<Real>{} : series * two_to_n;
}

}  // namespace
}  // namespace jax_gqa::cpu
