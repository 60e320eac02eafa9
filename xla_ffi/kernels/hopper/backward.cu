// The attention backward pass on Hopper. docs/hopper-kernels.md explains the design.
//
// One block stays on each multiprocessor and works through tiles of keys. For a tile it visits
// every query that sees it, in every head of the group, so dK and dV stay in registers. Scores are
// transposed, [key, query], which makes P and dS the left operands of dV += P dO and dK += dS Q.
#include "backward_helpers.cuh"
#include "backward_producers.cuh"
#include "backward_query_grad.cuh"

namespace jax_gqa {

// A warpgroup that owns 64 of the tile's keys.
class BackwardConsumer {
 public:
  JAX_GQA_INLINE BackwardConsumer(const BackwardParams& params, BackwardShared& shared, int index)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        turns_(index),
        group_row_(64 * index),
        warp_(4 * index + warp_in_group()) {}

  JAX_GQA_INLINE void run() {
    for (u32 item = 0; shared_.work.wait(item); ++item) {
      const Work& work = shared_.work[item];
      const Range unmasked = fully_visible_blocks(work, work.first_row + warp_row(), kQueryTile);
      const u32 first_head = uniform(u32(work.flat_head(problem_))), first_step = step_;
      key_grad_.clear();
      value_grad_.clear();
      const KeyStage& keys = shared_.key_stages[shared_.key_pipe.wait(item)];
      for_each_step(work, problem_, [&](int tile, int member) {
        PackedScores kept_weights, score_grads;
        differentiate_scores(work, keys, tile, unmasked.contains(tile), kept_weights, score_grads);
        if (step_ == first_step) {
          accumulate<false>(keys, kept_weights, score_grads);
        } else {
          accumulate<true>(keys, kept_weights, score_grads);
        }
        last_tile_ = flat_query_tile(problem_, first_head + member, tile);
        ++step_;
      });
      QueryGradPiece query_grad;
      query_grad.start(shared_, keys, step_ - 1, warp_);
      query_grad.finish<0>(shared_, query_grad_sum(params_, last_tile_), step_ - 1, warp_);
      shared_.key_pipe.release(item);

      const float rescale = problem_.dropout.rescale;
      write(params_.value_grad, work, value_grad_, rescale, problem_.value_dim);
      write(params_.key_grad, work, key_grad_, rescale * problem_.scale, problem_.head_dim);
    }
  }

 private:
  using KeyStage = BackwardShared::KeyStage;
  using Scores = Fragment<kQueryTile>;
  using PackedScores = PackedFragment<kQueryTile>;

  JAX_GQA_INLINE int warp_row() const { return 16 * warp_; }

  // The first half of a step: P and dS from Q K^T and dO V^T.
  JAX_GQA_INLINE void differentiate_scores(const Work& work, const KeyStage& keys, int tile,
                                           bool unmasked, PackedScores& kept_weights,
                                           PackedScores& score_grads) {
    Scores scores, weight_grads;
    const u32 stage = shared_.query_pipe.wait(step_);
    start_product<kHeadDim>(scores, keys.keys.over_channels(group_row_),
                            shared_.queries[stage].over_channels());
    const auto& output_grads = shared_.output_grads[shared_.output_grad_pipe.wait(step_)];
    start_product<kValueDim>(weight_grads, keys.values.over_channels(group_row_),
                             output_grads.over_channels());
    const RowTerms& terms = shared_.row_terms[stage];
    const bool shifted = terms.shifted;
    BackwardMask::Flags flags;
    if constexpr (kDropout) {
      flags = shared_.masks[shared_.mask_pipe.wait(step_)].read(warp_row());
      shared_.mask_pipe.release(step_);
    }

    finish_products<1>(scores);
    transform_scores(scores, problem_);
    if (!unmasked) {
      hide_invisible(scores, work.bounds, work.first_row + warp_row(), tile * kQueryTile);
    }
    weigh(scores, terms, shifted);
    // Waiting here also stops the assembler from lifting the next wait above the exponentials.
    auto& shared_score_grads = shared_.score_grads[shared_.score_pipe.acquire(step_)];
    finish_products<0>(weight_grads);
    differentiate(scores, weight_grads, terms, flags, kept_weights, score_grads);
    shared_score_grads.write_rows(warp_row(), score_grads);
  }

  // The second half: this step's dV and dK, and the last step's dQ. dQ needs both consumers' dS;
  // lagging by a step lets them run half a step apart, one multiplying while the other does not.
  template <bool kHasLastStep>
  JAX_GQA_INLINE void accumulate(const KeyStage& keys, PackedScores& kept_weights,
                                 PackedScores& score_grads) {
    QueryGradPiece query_grad;
    turns_.take();
    if constexpr (kHasLastStep) query_grad.start(shared_, keys, step_ - 1, warp_);
    start_adding_product(value_grad_, kept_weights,
                         shared_.output_grads[step_ % kOutputGradStages].over_rows());
    start_adding_product(key_grad_, score_grads, shared_.queries[step_ % kQueryStages].over_rows());
    turns_.pass();
    publish_shared_stores();
    shared_.score_pipe.full[step_].arrive_as_warp();
    if constexpr (kHasLastStep) {
      query_grad.finish<2>(shared_, query_grad_sum(params_, last_tile_), step_ - 1, warp_);
    }
    finish_products<1>(value_grad_, kept_weights);
    shared_.output_grad_pipe.release(step_);
    finish_products<0>(key_grad_, score_grads);
    shared_.query_pipe.release(step_);
  }

  // The terms of this thread's two queries in a group of columns.
  JAX_GQA_INLINE static float2 pair_of(const float* terms, int group) {
    return *reinterpret_cast<const float2*>(terms + fragment_column(group));
  }

  // Scores to weights, as the forward pass had them once normalised.
  JAX_GQA_INLINE void weigh(Scores& scores, const RowTerms& terms, bool shifted) const {
    const float unit = score_unit(problem_);
    if (shifted) {
      scores.for_each([&](float& x, int group, int, int odd) {
        x = __fmul_rn(x, unit) - terms.shift[fragment_column(group) + odd];
      });
    }
    const float factor = shifted ? kLog2E : unit * kLog2E;
    scores.for_each([&](float& x, int group, int, int odd) {
      const float2 offset = pair_of(terms.offset, group);
      x = fast_exp2(fmaf(x, factor, odd ? offset.y : offset.x));
    });
    scores.pin();  // or the exponentials may sink below the wait for dP
  }

  // With P' the weights that dropout keeps, dS = P' dP - P delta, short of dropout's rescale.
  JAX_GQA_INLINE static void differentiate(Scores& weights, Scores& weight_grads,
                                           const RowTerms& terms, BackwardMask::Flags flags,
                                           PackedScores& kept_weights, PackedScores& score_grads) {
    JAX_GQA_UNROLL
    for (int group = 0; group < Scores::kGroups; ++group) {
      const float2 deltas = pair_of(terms.delta, group);
      JAX_GQA_UNROLL
      for (int half = 0; half < 2; ++half) {
        float kept[2], grad[2];
        JAX_GQA_UNROLL
        for (int odd = 0; odd < 2; ++odd) {
          const float weight = weights.at(group, half, odd), delta = odd ? deltas.y : deltas.x;
          const float weight_grad = weight_grads.at(group, half, odd);
          kept[odd] = !kDropout || flags.keeps(group, half, odd) ? weight : 0;
          grad[odd] = kDropout ? fmaf(kept[odd], weight_grad, -weight * delta)
                               : weight * (weight_grad - delta);
        }
        kept_weights.pair(group, half) = pack(kept[0], kept[1]);
        score_grads.pair(group, half) = pack(grad[0], grad[1]);
      }
    }
  }

  // Straight from registers, so that the next keys can load meanwhile.
  template <int kChannels>
  JAX_GQA_INLINE void write(const Strided& array, const Work& work, Fragment<kChannels>& grad,
                            float factor, int channels) const {
    const int row = work.first_row + warp_row();
    grad.scale_rows({factor, factor});
    grad.packed().store(array.row<Element>(work.batch, work.kv_head, row), array.row_stride,
                        problem_.keys - row, channels);
  }

  const BackwardParams& params_;
  const Problem& problem_;
  BackwardShared& shared_;
  const Turns<2> turns_;
  const int group_row_;  // within the tile
  const int warp_;       // counted through both consumers

  u32 step_ = 0;   // counted over the block's whole life
  u32 last_tile_;  // the last step's flat query tile
  Fragment<kHeadDim> key_grad_;
  Fragment<kValueDim> value_grad_;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    jax_gqa_backward(const __grid_constant__ BackwardParams params) {
  BackwardShared& shared = shared_memory<BackwardShared>();
  if (threadIdx.x == 0) shared.init_barriers();
  publish_barriers();

  const int role = warpgroup();
  if (role == 0) {
    set_registers<kProducerRegisters>();
    const int warp = warp_in_group();
    if (warp == 0) {
      claim_work_and_load(params, shared);
    } else if constexpr (kDropout) {
      draw_masks(params.problem, shared, warp - 1);
    }
  } else {
    set_registers<kConsumerRegisters>();
    BackwardConsumer(params, shared, role - 1).run();
  }
}

}  // namespace jax_gqa
