// The backward pass for keys that all fit one tile. docs/internals/short-kernels.md explains it.
//
// In each step a wave first takes 16 rows, for which it works out the softmax, delta and dQ. It
// then takes a share of dK and dV, and sums that over all the rows.
#include "../common/softmax.cuh"
#include "weight_grads.cuh"

namespace jax_gqa::short_keys {

struct BackwardShared {
  Pipeline<QueriesAndGrads> pipeline;
  Tile<kQueryTile, kKeyTile> weights, score_grads;
};

// Turns products into their gradient, and leaves the weights in `saved`. Both lack dropout's
// rescale, and the gradient lacks the scale.
JAX_GQA_INLINE void differentiate(const BackwardParams& params, const Step& step, Scorer& scorer,
                                  const QueriesAndGrads& rows, const Keys& keys,
                                  const KeptBits& kept, Scores& scores,
                                  Tile<kQueryTile, kKeyTile>& saved) {
  Scores derivatives;
  OnlineSoftmax<false> softmax;
  const float unit = scorer.apply(step, scores, derivatives);
  softmax.online_softmax(scores, unit);

  Scores grads = weight_grads<kKeyTile>(rows, scorer.square, keys, kept);
  float deltas[kLaneRows] = {}, inverses[kLaneRows];
  grads.for_each([&](float grad, int group, int half, int odd) {
    deltas[half] = fmaf(scores.at(group, half, odd), grad, deltas[half]);
  });
  JAX_GQA_UNROLL
  for (int half = 0; half < kLaneRows; ++half) {
    const Row row = scorer.row(step, half);
    const float sum = softmax.sum(half), weighted_sum = quad_sum(deltas[half]);
    const bool counts = row.exists && sum != 0;
    inverses[half] = counts ? fast_reciprocal(sum) : 0;
    const float lse_grad = params.lse_grad ? __ldg(params.lse_grad + step.flat_query(row)) : 0;
    deltas[half] = counts ? weighted_sum * inverses[half] - lse_grad / step.rescale() : 0;
    if (params.delta && row.exists && leads_quad())
      params.delta[step.flat_query(row)] = deltas[half] * step.rescale();
  }
  scores.scale_rows(inverses);
  Scores dropped = scores;
  scorer.drop(kept, dropped);
  Weights(dropped).write(saved, scorer.square);
  grads.for_each([&](float grad, int group, int half, int odd) {
    float& weight = scores.at(group, half, odd);
    weight = weighted((grad - deltas[half]) * derivatives.at(group, half, odd), weight);
  });
}

// A wave's share of dK or of dV: one of kKeyParts parts of the keys, by one of kChannelParts.
template <int kChannels>
class KeySums {
 public:
  JAX_GQA_INLINE explicit KeySums(u32 wave)
      : down_(wave % kKeyParts * kDown), across_(wave / kKeyParts % kChannelParts * kAcross) {}

  // += factors^T @ rows
  JAX_GQA_INLINE void add(const Tile<kQueryTile, kKeyTile>& factors,
                          const Tile<kQueryTile, kChannels>& rows) {
    JAX_GQA_UNROLL
    for (int slice = 0; slice < kQueryTile / 16; ++slice) {
      Square left[kDown];
      JAX_GQA_UNROLL
      for (int i = 0; i < kDown; ++i) left[i] = factors.transposed_left(slice, down_ + i);
      JAX_GQA_UNROLL
      for (int j = 0; j < kAcross; ++j) {
        const Square right = rows.transposed_right(slice, across_ + j);
        JAX_GQA_UNROLL
        for (int i = 0; i < kDown; ++i) add_product(&sums_[i].at(2 * j, 0, 0), left[i], right);
      }
    }
  }

  // `partial` is null, or takes the place of the array: it is key 0 of this block's partials.
  JAX_GQA_INLINE void write(const Step& step, const Strided& array, int channels, float factor,
                            float* partial = nullptr) {
    const Problem& problem = step.inputs->problem;
    factor *= step.rescale();
    JAX_GQA_UNROLL
    for (int i = 0; i < kDown * kLaneRows; ++i) {
      const int half = i % kLaneRows, first = 16 * across_;
      const int key = 16 * (down_ + i / kLaneRows) + fragment_row(half);
      const int left = key < problem.keys ? channels - first : 0;
      Fragment<16 * kAcross>& sums = sums_[i / kLaneRows];
      if (!partial) {
        portable::write_row(held(step.line(array, key) + first), left, sums, half,
                            [&](float x) { return x * factor; });
        continue;
      }
      float* line = partial + key * (problem.head_dim + problem.value_dim) + first;
      JAX_GQA_UNROLL
      for (int group = 0; group < 2 * kAcross; ++group) {
        if (fragment_column(group) >= left) break;
        *reinterpret_cast<float2*>(line + fragment_column(group)) = {
            sums.at(group, half, 0) * factor, sums.at(group, half, 1) * factor};
      }
    }
    JAX_GQA_UNROLL
    for (int i = 0; i < kDown; ++i) sums_[i].clear();
  }

 private:
  static constexpr int kDown = kKeySquares / kKeyParts, kAcross = kChannels / 16 / kChannelParts;
  static_assert(kDown * kKeyParts == kKeySquares && 16 * kAcross * kChannelParts == kChannels);

  const int down_, across_;  // its first square
  Fragment<16 * kAcross> sums_[kDown] = {};
};

JAX_GQA_KERNEL(kThreads, kResidentBlocks)
jax_gqa_short_backward(JAX_GQA_PARAMS BackwardParams params) {
  BackwardShared& shared = shared_memory<BackwardShared>();
  const Problem& problem = params.problem;
  const auto step_at = [&](u32 index) { return Step::at(params, own_place(params.split), index); };
  const int wave = wave_index();
  Scorer scorer(params.mods, step_at(own_part(params.split)), wave);
  KeySums<kHeadDim> key_sums(wave);
  KeySums<kValueDim> value_sums(wave);

  const auto take_rows = [&](const Step& step, const QueriesAndGrads& rows, const Keys& keys,
                             const KeptBits& kept) {
    Scores scores = products(rows.queries, wave, keys.keys);
    differentiate(params, step, scorer, rows, keys, kept, scores, shared.weights);
    const Weights score_grads(scores);
    score_grads.write(shared.score_grads, wave);
    ResultRow results[kLaneRows];
    JAX_GQA_UNROLL
    for (int half = 0; half < kLaneRows; ++half)
      results[half] = step.result(params.query_grad, scorer.row(step, half), problem.head_dim);
    const float factor = problem.scale * step.rescale();
    score_grads.multiply(keys.keys, [&](auto& sums, int first) {
      JAX_GQA_UNROLL
      for (int half = 0; half < kLaneRows; ++half)
        results[half].write(first, sums, half, [&](float x) { return x * factor; });
    });
  };
  shared.pipeline.run(
      params, step_at,
      [&](const Step& step, const QueriesAndGrads& rows, const Keys& keys, const KeptBits& kept) {
        if (kQueryTile * kLanes == 16 * kThreads || 16 * wave < kQueryTile)
          take_rows(step, rows, keys, kept);
        sync_block();
        value_sums.add(shared.weights, rows.output_grads);
        if constexpr (kOneTile) value_sums.write(step, params.value_grad, problem.value_dim, 1);
        key_sums.add(shared.score_grads, rows.queries);
        if constexpr (kOneTile)
          key_sums.write(step, params.key_grad, problem.head_dim, problem.scale);
      });

  if constexpr (!kOneTile) {
    const u64 start = u64(block_index()) * problem.keys * (problem.head_dim + problem.value_dim);
    float* partial = params.partials ? params.partials + start : nullptr;
    key_sums.write(step_at(0), params.key_grad, problem.head_dim, problem.scale, partial);
    value_sums.write(step_at(0), params.value_grad, problem.value_dim, 1,
                     partial ? partial + problem.head_dim : nullptr);
  }
}

// A thread adds up the partials of two channels of a key.
JAX_GQA_KERNEL(kHelperThreads, 1)
jax_gqa_short_backward_sum(JAX_GQA_PARAMS BackwardParams params) {
  const Problem& problem = params.problem;
  const u32 channels = problem.head_dim + problem.value_dim;
  const u32 floats = params.split.places.value * problem.keys * channels;
  const u32 index = 2 * (block_index() * kHelperThreads + thread_index());
  if (index >= floats) return;
  const int channel = index % channels, key = index / channels % problem.keys;
  const Step step = Step::of(params, index / channels / problem.keys, 0, 0);
  const auto sum = [&](u32 i) {
    return sum_of_parts(params.partials + i, params.split.parts, floats);
  };
  ElementPair::rounding(sum(index), sum(index + 1))
      .store(channel < problem.head_dim
                 ? step.line(params.key_grad, key) + channel
                 : step.line(params.value_grad, key) + (channel - problem.head_dim));
}

}  // namespace jax_gqa::short_keys
