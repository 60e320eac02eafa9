// The online softmax of the forward passes, for the rows that a thread shares with its quad.
#pragma once

#include "../../arch/fragment.cuh"
#include "../../arch/math.cuh"
#include "precise_output.cuh"
#include "problem.h"

namespace jax_gqa {

// Beyond this, rounding max * log2(e) would visibly shift a row's weights, so the maximum is
// subtracted before the scores are scaled.
constexpr float kHugeScore = 512;

// What the output so far must be multiplied by before the newest weights are added to it.
struct Correction {
  bool needed;  // the same in the whole wave
  float factors[kLaneRows];
};

// An output that delta is taken from must be divided by the sum of the weights as P V rounds them.
// In TF32 that is the output itself, and in 16 bits the one that the low bits complete.
constexpr bool kSumsRoundedWeights = kLowBits || kTf32;

struct RowTotal {
  float row_max, log_sum;
  float inverse;          // normalises the row's weights; 0 if it saw no key
  float precise_inverse;  // the same for the low bits

  // `of_keys` is the sum of the weights exp(score - max), and `rounded` that of the rounded ones.
  // `sink` counts only with kSinks.
  JAX_GQA_INLINE static RowTotal of(float max, float of_keys, float rounded, float sink) {
    const float row_max = kSinks ? fmaxf(max, sink) : max;
    const float shrink = kSinks ? fast_exp2((max - row_max) * kLog2E) : 1;
    const float of_sink = kSinks ? fast_exp2((sink - row_max) * kLog2E) : 0;
    const auto with_sink = [&](float sum) { return kSinks ? fmaf(sum, shrink, of_sink) : sum; };
    const bool empty = of_keys == 0;
    const auto inverse = [&](float sum) {
      return empty ? 0 : shrink * fast_reciprocal(with_sink(sum));
    };
    return {empty ? minus_infinity() : row_max, empty ? 0 : fast_log(with_sink(of_keys)),
            inverse(kTf32 ? rounded : of_keys), inverse(rounded)};
  }

  // An element of the output, from the weighted sum of values. A row that saw no key gets 0 even if
  // another row's value is inf.
  JAX_GQA_INLINE float normalised(float weighted, float rescale, bool refused) const {
    return inverse != 0 ? weighted * (inverse * rescale) : refused ? not_a_number() : 0;
  }

  // Those of two adjacent elements.
  JAX_GQA_INLINE u32 low_bits(float first, float second, float rescale) const {
    return packed_low_bits(first, second, precise_inverse * rescale);
  }
};

// A wave votes on the work that it can skip. With kBatchInvariant the votes change no row's bits:
// each row raises its maximum, and takes the form for huge scores, only on its own account. A block
// that hides all of a row's keys leaves its state as it was, with a correction of exactly 1.
template <bool kSumsRounded = kSumsRoundedWeights>
class OnlineSoftmax {
 public:
  // The maximum is finite, so that a row with only hidden keys never computes inf - inf.
  JAX_GQA_INLINE OnlineSoftmax() {
    JAX_GQA_UNROLL
    for (int half = 0; half < kLaneRows; ++half) max_[half] = largest_[half] = -kLargestFloat;
  }

  // Turns a block of scores, in multiples of `unit`, into weights exp(score - row_max).
  template <int kColumns>
  JAX_GQA_INLINE Correction online_softmax(Fragment<kColumns>& scores, float unit) {
    track_largest(scores, [&](float x) { return __fmul_rn(x, unit); });
    Correction correction;
    correction.needed = false;
    if (huge_ || may_pass_max(scores, unit)) {
      correction = raise_max(scores, [&](float x) { return __fmul_rn(x, unit); });
    }
    float factor = unit * kLog2E;
    float offsets[kLaneRows];
    JAX_GQA_UNROLL
    for (int half = 0; half < kLaneRows; ++half) offsets[half] = -max_[half] * kLog2E;
    if constexpr (kBatchInvariant && !kFloat32) {
      if (huge_) {
        scores.for_each([&](float& x, int, int half, int) {
          x = is_huge(half) ? __fmul_rn(x, unit) - max_[half] : x;
        });
      }
      exponentiate(scores, [&](float x, int half) {
        return fmaf(x, is_huge(half) ? kLog2E : factor, is_huge(half) ? 0 : offsets[half]);
      });
      return correction;
    }
    // Full precision would show the rounding of the offsets at any size.
    if (huge_ || (kFloat32 && (!kTf32 || kBatchInvariant))) {
      scores.for_each([&](float& x, int, int half, int) { x = __fmul_rn(x, unit) - max_[half]; });
      factor = kLog2E;
      offsets[0] = offsets[kLaneRows - 1] = 0;
    }
    exponentiate(scores, [&](float x, int half) { return fmaf(x, factor, offsets[half]); });
    return correction;
  }

  // The same for scores that are x * ratio(x) in base 2. They must rise with x, and none may be
  // huge or above `bound`. Not for kBatchInvariant, since it rounds in another way.
  template <int kColumns, class Ratio>
  JAX_GQA_INLINE Correction online_softmax_of_polynomial(Fragment<kColumns>& scores, float bound,
                                                         Ratio ratio) {
    const auto score_of = [&](float x) { return x * ratio(x) * (1 / kLog2E); };
    track_largest(scores, score_of);
    Correction correction;
    correction.needed = false;
    if (any_lane(bound - fminf(max_[0], max_[kLaneRows - 1]) > kSlack)) {
      correction = raise_max(scores, score_of);
    }
    exponentiate(scores,
                 [&](float x, int half) { return fmaf(x, ratio(x), -max_[half] * kLog2E); });
    return correction;
  }

  // Also true before a row's first score.
  JAX_GQA_INLINE bool has_huge_max() const { return huge_; }

  JAX_GQA_INLINE float max(int half) const { return max_[half]; }

  // The whole wave must call these.
  JAX_GQA_INLINE float sum(int half) const { return quad_sum(sum_[half]); }
  JAX_GQA_INLINE float rounded_sum(int half) const {
    return kSumsRounded ? quad_sum(rounded_sum_[half]) : 0;
  }
  JAX_GQA_INLINE RowTotal total(int half, float sink) const {
    return RowTotal::of(max_[half], sum(half), rounded_sum(half), sink);
  }
  JAX_GQA_INLINE float max_logit(int half, const RowTotal& total) const {
    if constexpr (!kMaxLogit) return 0;
    const float largest = quad_max(largest_[half]);
    if (total.log_sum != total.log_sum) return total.log_sum;  // a maximum passes over NaN
    return total.row_max == minus_infinity() ? total.row_max : largest;
  }

 private:
  // Apart from max_, which lags, so that the output keeps its bits.
  template <int kColumns, class ScoreOf>
  JAX_GQA_INLINE void track_largest(Fragment<kColumns>& scores, ScoreOf score_of) {
    if constexpr (kMaxLogit) {
      float largest[kLaneRows] = {};
      scores.for_each([&](float& x, int group, int half, int odd) {
        largest[half] = group == 0 && !odd ? x : fmaxf(largest[half], x);
      });
      JAX_GQA_UNROLL
      for (int half = 0; half < kLaneRows; ++half)
        largest_[half] = fmaxf(largest_[half], score_of(largest[half]));
    }
  }

  JAX_GQA_INLINE bool is_huge(int half) const { return fabsf(max_[half]) > kHugeScore; }

  // Whether a product is fused with the next addition must not be left to the compiler.
  JAX_GQA_INLINE static float corrected(float sum, float factor) {
    return kBatchInvariant ? __fmul_rn(sum, factor) : sum * factor;
  }

  template <int kColumns, class ExponentOf>
  JAX_GQA_INLINE void exponentiate(Fragment<kColumns>& scores, ExponentOf exponent_of) {
    scores.for_each([&](float& x, int group, int half, int odd) {
      x = fast_exp2(exponent_of(x, half));
      sum_[half] += x;
      if (kSumsRounded && odd) {
        const float2 rounded = as_multiplied(scores.at(group, half, 0), x);
        rounded_sum_[half] += rounded.x + rounded.y;
      }
    });
  }

  // The maximum may lag by this much, so that most blocks need no correction. Weights then reach
  // 245, which float16 holds.
  static constexpr float kSlack = 5.5f;

  // Takes half the instructions of a true maximum, because only integers have one of three
  // operands. They order positive floats correctly, and 0 bounds the rest.
  template <int kColumns>
  JAX_GQA_INLINE bool may_pass_max(Fragment<kColumns>& scores, float unit) const {
    bool passes = false;
    JAX_GQA_UNROLL
    for (int half = 0; half < kLaneRows; ++half) {
      int bound = 0;
      JAX_GQA_UNROLL
      for (int group = 0; group < scores.kGroups; ++group) {
        bound = larger(larger(bound, __float_as_uint(scores.at(group, half, 0))),
                       __float_as_uint(scores.at(group, half, 1)));
      }
      passes |= __fmul_rn(__uint_as_float(bound), unit) - max_[half] > kSlack;
    }
    return any_lane(passes);
  }

  template <int kColumns, class ScoreOf>
  JAX_GQA_INLINE Correction raise_max(Fragment<kColumns>& scores, ScoreOf score_of) {
    float largest[kLaneRows][2] = {};  // two chains for each row hide the instruction's latency
    scores.for_each([&](float& x, int group, int half, int odd) {
      largest[half][odd] = group == 0 ? x : fmaxf(largest[half][odd], x);
    });
    float block_max[kLaneRows];
    bool passes = false;
    JAX_GQA_UNROLL
    for (int half = 0; half < kLaneRows; ++half) {
      block_max[half] = score_of(fmaxf(largest[half][0], largest[half][1]));
      passes |= block_max[half] - max_[half] > kSlack;
    }
    Correction correction;
    correction.needed = any_lane(passes);
    if (correction.needed) {
      float farthest = 0;
      JAX_GQA_UNROLL
      for (int half = 0; half < kLaneRows; ++half) {
        float raised = fmaxf(max_[half], quad_max(block_max[half]));
        if (kBatchInvariant && !(raised - max_[half] > kSlack)) raised = max_[half];
        correction.factors[half] = fast_exp2((max_[half] - raised) * kLog2E);
        sum_[half] = corrected(sum_[half], correction.factors[half]);
        rounded_sum_[half] = corrected(rounded_sum_[half], correction.factors[half]);
        max_[half] = raised;
        farthest = fmaxf(farthest, fabsf(raised));
      }
      huge_ = any_lane(farthest > kHugeScore);
    }
    return correction;
  }

  float max_[kLaneRows];
  float sum_[kLaneRows] = {}, rounded_sum_[kLaneRows] = {};  // this thread's part
  float largest_[kLaneRows];                                 // with kMaxLogit; this thread's part
  bool huge_ = true;
};

}  // namespace jax_gqa
