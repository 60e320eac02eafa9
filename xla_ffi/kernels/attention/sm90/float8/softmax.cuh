// The online softmax for float8 weights, which span only five decimal orders.
//
// A block's weights are taken against its own maximum, so many small ones are not lost beside a
// large one elsewhere. The running maximum comes in through the factor with which the block's P V
// is added to the output.
#pragma once

#include "../../common/softmax.cuh"
#include "rounding.cuh"

namespace jax_gqa::sm90 {

using Weights = PackedFragment<kKeyTile / 2>;

JAX_GQA_INLINE float quad_max_or_nan(float x) {
  x = max_or_nan(x, shuffle_xor(x, 1));
  return max_or_nan(x, shuffle_xor(x, 2));
}

// NaN if any element is. That is how a NaN reaches the output, since its weight is 0.
JAX_GQA_INLINE float row_max(Scores& scores, int half) {
  float even = scores.at(0, half, 0), odd = scores.at(0, half, 1);
  JAX_GQA_UNROLL
  for (int group = 1; group < Scores::kGroups; ++group) {
    even = max_or_nan(even, scores.at(group, half, 0));
    odd = max_or_nan(odd, scores.at(group, half, 1));
  }
  return quad_max_or_nan(max_or_nan(even, odd));
}

// The same, or some negative element if there are only such. It takes half the instructions, as
// only integers have a maximum of three operands. The tensor cores' NaN is the largest integer.
JAX_GQA_INLINE float row_max_if_positive(Scores& scores, int half) {
  int chains[2] = {int(kSignBit), int(kSignBit)};
  JAX_GQA_UNROLL
  for (int group = 0; group < Scores::kGroups; ++group) {
    int& chain = chains[group % 2];
    chain = larger(larger(chain, __float_as_uint(scores.at(group, half, 0))),
                   __float_as_uint(scores.at(group, half, 1)));
  }
  return quad_max_or_nan(__uint_as_float(larger(chains[0], chains[1])));
}

// A block's element x has the weight exp(x * unit - offset), which is 1 at its row's `max`.
struct Exponents {
  float unit[2], offset[2], max[2];
};

// Each row's weighted sum of values, and the sum of its weights.
class BlockSoftmax {
 public:
  JAX_GQA_INLINE void clear() {
    output_.clear();
    JAX_GQA_UNROLL
    for (int half = 0; half < 2; ++half) {
      max_[half] = largest_[half] = -kLargestFloat;
      sum_[half] = 0;
    }
  }

  // Takes scores in multiples of their row's `unit`. With kAreProducts they are the tensor cores'
  // own, or -inf. Others may well be all negative, and their NaN may have any bits.
  template <bool kAreProducts>
  JAX_GQA_INLINE Exponents find_max(Scores& scores, const float (&unit)[2]) {
    Exponents block = {{unit[0], unit[1]}};
    bool is_usual = kAreProducts;
    JAX_GQA_UNROLL
    for (int half = 0; kAreProducts && half < 2; ++half) {
      const float largest = row_max_if_positive(scores, half);
      block.offset[half] = block.max[half] = __fmul_rn(largest, unit[half]);
      is_usual &= (largest >= 0) & (block.max[half] <= fminf(max_[half] + kSlack, kHugeScore));
    }
    if (!kAreProducts || any_lane(!is_usual)) {
      JAX_GQA_UNROLL
      for (int half = 0; half < 2; ++half) {
        block.offset[half] = block.max[half] =
            max_or_nan(__fmul_rn(row_max(scores, half), unit[half]), -kLargestFloat);
      }
      if (any_lane(fmaxf(block.max[0] - max_[0], block.max[1] - max_[1]) > kSlack)) {
        raise_max(block.max);
      }
      if (any_lane(fmaxf(fabsf(block.max[0]), fabsf(block.max[1])) > kHugeScore)) {
        scores.for_each(
            [&](float& x, int, int half, int) { x = __fmul_rn(x, unit[half]) - block.max[half]; });
        block = {{1, 1}, {0, 0}, {block.max[0], block.max[1]}};
      }
    }
    if constexpr (kMaxLogit) {
      largest_[0] = fmaxf(largest_[0], block.max[0]),
      largest_[1] = fmaxf(largest_[1], block.max[1]);
    }
    return block;
  }

  // The bits of a float8 are close to 8 log2 of its value, plus a constant. So rounding the
  // exponent to an integer gives the weight, with no exponential and little more error than
  // rounding has.
  JAX_GQA_INLINE Weights weights(Scores& scores, const Exponents& block, float value_scale) {
    constexpr float kSlope = 8 * kLog2E;
    scores.for_each([&](float& x, int, int half, int) {
      x = fmaf(x, block.unit[half] * kSlope, fmaf(block.offset[half], -kSlope, kTopByte));
    });
    JAX_GQA_UNROLL
    for (int half = 0; half < 2; ++half) {
      of_sums_[half] = share(block, half) * (1 / kTopWeight);
      of_values_[half] = of_sums_[half] * value_scale;
    }
    return packed_bytes<pack_integers>(scores);
  }

  // The same where each value has a scale of its own, which scale_columns(weights) applies.
  template <class ScaleColumns>
  JAX_GQA_INLINE Weights scaled_weights(Scores& scores, const Exponents& block,
                                        ScaleColumns scale_columns) {
    float sums[2] = {}, inverses[2];
    scores.for_each([&](float& x, int, int half, int) {
      x = fast_exp2(fmaf(x, block.unit[half] * kLog2E, -block.offset[half] * kLog2E));
      sums[half] += x;
    });
    scale_columns(scores);
    JAX_GQA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Scale scale = Scale::of(row_max(scores, half));
      sum_[half] = fmaf(quad_sum(sums[half]), share(block, half), sum_[half]);
      of_sums_[half] = 0;
      of_values_[half] = share(block, half) * scale.value;
      inverses[half] = scale.inverse();
    }
    scores.scale_rows(inverses);
    return packed_bytes<pack_float8>(scores);
  }

  // Adds the last weights' product with the values' channels from `first`, and then with ones.
  template <int kColumns>
  JAX_GQA_INLINE void add(Fragment<kColumns>& product, int first) {
    product.for_each([&](float& x, int group, int half, int odd) {
      if (first + 8 * group < kValueDim) {
        float& total = output_.at(first / 8 + group, half, odd);
        total = fmaf(x, of_values_[half], total);
      } else if (!odd) {
        sum_[half] = fmaf(x, of_sums_[half], sum_[half]);
      }
    });
    pin(output_);
  }

  // `shift` is added to all of the row's scores.
  JAX_GQA_INLINE RowTotal total(int half, float shift, float sink) const {
    return RowTotal::of(sum_[half] == 0 ? 0 : max_[half] + shift, sum_[half], sum_[half], sink);
  }
  JAX_GQA_INLINE float max_logit(int half, float shift, const RowTotal& total) const {
    if (total.log_sum != total.log_sum) return total.log_sum;  // largest_ passes over NaN
    return total.row_max == minus_infinity() ? total.row_max : largest_[half] + shift;
  }
  JAX_GQA_INLINE Fragment<kValueDim>& output() { return output_; }

 private:
  // Between powers of two a float8 is up to 6% above the exponential of its bits, and 4% on
  // average. At this byte it is 4% too, so a row's largest weight is in proportion to the others.
  static constexpr float kTopByte = 126, kTopWeight = 448;
  static constexpr float kSlack = 5.5f;  // by which the running maximum may lag

  JAX_GQA_INLINE float share(const Exponents& block, int half) const {
    return fast_exp2((block.max[half] - max_[half]) * kLog2E);
  }

  JAX_GQA_INLINE void raise_max(const float (&block_max)[2]) {
    float corrections[2];
    JAX_GQA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float raised = fmaxf(max_[half], block_max[half]);
      corrections[half] = fast_exp2((max_[half] - raised) * kLog2E);
      max_[half] = raised;
      sum_[half] *= corrections[half];
    }
    output_.scale_rows(corrections);
  }

  Fragment<kValueDim> output_;
  float sum_[2], max_[2];
  float largest_[2];                 // with kMaxLogit
  float of_sums_[2], of_values_[2];  // the factors of the last weights' products
};

}  // namespace jax_gqa::sm90
