// Elementary functions, as fast as their uses allow.
#pragma once

#include "fragment.cuh"

namespace jax_gqa {

constexpr float kLog2E = 1.44269504088896341f;
constexpr float kLargestFloat = 3.40282346638528860e38f;

JAX_GQA_INLINE float minus_infinity() { return __uint_as_float(0xff800000u); }

JAX_GQA_INLINE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

JAX_GQA_INLINE float fast_reciprocal(float x) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
  return inverse;
}

// x = tanh(factor * x), to about 1e-7. The hardware's tanh is off by up to 5e-4, which a cap of 50
// would turn into 2% of a weight.
template <int kColumns>
JAX_GQA_INLINE void tanh_of_scaled(Fragment<kColumns>& fragment, float factor) {
  float largest[2] = {};
  fragment.for_each(
      [&](float& x, int, int half, int) { largest[half] = fmaxf(largest[half], fabsf(x)); });
  if (__any_sync(kAllLanes, fmaxf(largest[0], largest[1]) * fabsf(factor) > 0.6f)) {
    const float exponent = 2 * kLog2E * factor;
    fragment.for_each([&](float& x, int, int, int) {
      x = fmaf(-2, fast_reciprocal(1 + fast_exp2(x * exponent)), 1);
    });
  } else {
    // A minimax fit on [-0.6, 0.6]. It leaves the special-function unit to the softmax.
    fragment.for_each([&](float& x, int, int, int) {
      const float y = x * factor, square = y * y;
      float series = fmaf(0.0156126265f, square, -0.0522118027f);
      series = fmaf(fmaf(series, square, 0.133131166f), square, -0.333325975f);
      x = y * fmaf(series, square, 1);
    });
  }
}

}  // namespace jax_gqa
