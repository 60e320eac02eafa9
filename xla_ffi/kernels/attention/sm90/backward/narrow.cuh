// The backward consumers for head sizes up to 128. Each owns 64 of the tile's 128 keys.
//
// They use the tensor cores in ping-pong. In its turn, one starts a step's dV and dK, the last
// step's dQ, and the next step's Q K^T. It works out P and dS during the other's turn.
#pragma once

#include "../softcap.cuh"
#include "shared.cuh"

namespace jax_gqa::sm90 {

// The left operands of dV's and dK's products. Both are short of dropout's rescale.
struct WeightsAndGrads {
  PackedFragment<kQueryTile> kept_weights, score_grads;
};

// One warp's part in one step. Q K^T has arrived, and dP is the one product still running.
struct BackwardSoftmax {
  const ScoreHooks& hooks;
  const RowTerms& terms;
  BackwardDropout::Flags flags;
  BlockFlags block;
  Scores &scores, &weight_grads;
  WeightsAndGrads& results;

  // Call this and then `differentiate`. add_terms() calls the hooks' add_bias_and_terms.
  template <class AddTerms>
  JAX_GQA_INLINE void recompute(AddTerms add_terms) const {
    if constexpr (ScoreMod::kCapsAlone) return recompute_with_softcap();
    hooks.score_mod.cap(scores);
    if constexpr (kHasDerivatives) {
      // They are used up at once, as there are no registers to keep them in.
      finish_products<0>(weight_grads);
      terms.centre(weight_grads, flags);
    }
    if constexpr (ScoreMod::kHasDerivative) {
      weight_grads.for_each([&](float& x, int group, int half, int odd) {
        x *= hooks.score_mod.cap_derivative(scores.at(group, half, odd));
      });
    }
    add_terms();
    hooks.user.apply(scores, weight_grads);
    hooks.mask.apply(scores, block);
    terms.recompute_softmax(scores, hooks.score_mod.unit());
    pin(scores);
  }

  JAX_GQA_INLINE void differentiate() const {
    finish_products<0>(weight_grads);
    if constexpr (ScoreMod::kCapsAlone) {
      if constexpr (kWeightsGoAhead) multiply_grads();
      return;
    }
    // With P' the weights that dropout keeps, dS = P' dP - P delta.
    flags.for_each([&](bool keep, int group, int half, int odd) {
      float &weight = scores.at(group, half, odd), &grad = weight_grads.at(group, half, odd);
      const float kept = keep ? weight : 0, delta = terms.of_column(terms.delta, group, odd);
      if constexpr (kHasDerivatives) {
        grad = weighted(grad, weight);
      } else {
        grad = kDropout ? fmaf(kept, grad, -weight * delta) : weight * (grad - delta);
      }
      weight = kept;
    });
    results = {packed(scores), packed(weight_grads)};
  }

 private:
  static constexpr bool kHasDerivatives = ScoreMod::kHasDerivative || UserScoreMod::kHasDerivative;

  // With a cap alone, the weights are worked out and packed while dP runs, if registers can hold
  // them beside both fragments. Otherwise `recompute` waits for dP and does the whole step.
  static constexpr bool kWeightsGoAhead = kQueryTile == 64 && kConsumerRegisters >= 240;

  JAX_GQA_INLINE void recompute_with_softcap() const {
    const bool approximate = hooks.mask.is_full(block) && !terms.shifted &&
                             HardwareSoftcap::suits(hooks.score_mod, largest_magnitude(scores));
    if constexpr (!kWeightsGoAhead) finish_products<0>(weight_grads);
    if (approximate) {
      const float factor = hooks.score_mod.tanh_factor();
      scores.for_each([&](float& x, int, int, int) { x = hardware_tanh(x * factor); });
      exponentiate([&](auto... score) { return terms.unshifted_weight(score...); });
    } else {
      hooks.score_mod.cap(scores);
      hooks.mask.apply(scores, block);
      exponentiate([&](auto... score) { return terms.weight(score...); });
    }
    if constexpr (kWeightsGoAhead) pin(scores), pin(results.kept_weights);
  }

  // PingPong each tanh into its weight times the cap's derivative.
  template <class WeightOf>
  JAX_GQA_INLINE void exponentiate(WeightOf weight_of) const {
    Scores kept;
    flags.for_each([&](bool keep, int group, int half, int odd) {
      float& x = scores.at(group, half, odd);
      const float weight = weight_of(x, hooks.score_mod.unit(), group, odd);
      kept.at(group, half, odd) = keep ? weight : 0;
      x = weight *
          __saturatef(hooks.score_mod.cap_derivative(x));  // which is -inf for a hidden score
    });
    results.kept_weights = packed(kept);
    if constexpr (!kWeightsGoAhead) multiply_grads();
  }

  JAX_GQA_INLINE void multiply_grads() const {
    terms.centre(weight_grads, flags);
    weight_grads.for_each(
        [&](float& x, int group, int half, int odd) { x *= scores.at(group, half, odd); });
    results.score_grads = packed(weight_grads);
  }
};

// 64 queries by 64 channels of one step's dQ, summed over all the tile's keys. A step has one piece
// for each chunk of channels. With a single chunk it has two: halves of 128 queries, or else of the
// channels.
class QueryGradPiece {
 public:
  static constexpr int kCount = larger(kHeadChunks, 2);
  static_assert(kHeadChunks == 1 || kQueryTile == 64);

  JAX_GQA_INLINE void start(BackwardShared& shared, u32 stage, int piece) {
    const auto& score_grads = shared.score_grads[stage];
    auto keys = shared.keys.over_rows(kHeadChunks == 1 ? 0 : piece);
    if constexpr (kHalvesChunk) keys.address += piece * kChannels * sizeof(Element);
    start_product<kKeyTile>(part_, score_grads.over_rows(kQueryTile == 128 ? piece : 0), keys);
  }

  // Waits for the product, which kLater others have followed.
  template <int kLater>
  JAX_GQA_INLINE void finish() {
    finish_products<kLater>(part_);
  }

  // `slab` is 4 * piece + the warp's place in its warpgroup.
  JAX_GQA_INLINE void add_to(const BackwardParams& params, QueryGradTarget target, int slab) {
    Slab* slabs = &query_grad_sum(params, target.flat_tile)->slabs[0][0];
    const int first_group = kHalvesChunk ? slab / 4 * 4 : 0;
    add_fragment(slabs + slab - first_group, part_, first_group,
                 real_groups(slab / (kQueryTile / 16)) - first_group);
  }

 private:
  static constexpr bool kHalvesChunk = kHeadChunks == 1 && kQueryTile == 64;
  static constexpr int kChannels = kHalvesChunk ? 32 : smaller(kHeadDim, kChunkChannels);

  Fragment<kChannels> part_;
};

class NarrowConsumer {
  static_assert(kWide || QueryGradPiece::kCount == 2, "each consumer takes one piece of dQ");
  static_assert(kWide || (kQueryStages > 1 && kOutputGradStages > 1), "a turn spans two steps");

 public:
  JAX_GQA_INLINE NarrowConsumer(const BackwardParams& params, BackwardShared& shared, int index)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        ping_pong_(index),
        index_(index),
        warp_(4 * index + warp_in_group()) {}

  JAX_GQA_INLINE void run() {
    for (u32 item = 0; shared_.scheduler.wait(item); ++item) {
      const Work& work = shared_.scheduler[item];
      StepIterator steps(params_, work);
      const int interleaved_heads = uniform(work.interleaved_heads);
      within_bounds_ = work.blocks_within_bounds(warp_row());
      first_head_ = uniform(work.flat_head);
      first_step_ = step_;
      key_grad_.clear();
      value_grad_.clear();
      shared_.key_pipe.wait(item);
      keys_.take(shared_.keys, 64 * index_);

      first_step(work, steps);
#pragma unroll 1
      while (steps.advance(params_, work, interleaved_heads)) next_step(work, steps);
      last_step(work);

      shared_.key_pipe.release(item);
      target_.let_later_keys_add(params_, work, warp_);
      write_key_rows</*kOfValues=*/true>(params_, work, warp_row(), value_grad_);
      write_key_rows</*kOfValues=*/false>(params_, work, warp_row(), key_grad_);
    }
  }

 private:
  // The ping-pong alone guards the buffers of dS. With only two, the other consumer may be reading
  // the next one until its turn ends.
  static constexpr bool kSharesInTurn = kScoreGradStages == 2;

  JAX_GQA_INLINE int warp_row() const { return 16 * warp_; }

  JAX_GQA_INLINE void first_step(const Work& work, const StepIterator& steps) {
    Scores scores;
    start_scores(scores);
    differentiate_scores(work, steps, scores);
  }

  JAX_GQA_INLINE void next_step(const Work& work, const StepIterator& steps) {
    Scores scores;
    take_turn_for_gradients(work);
    start_scores(scores);
    ping_pong_.pass();
    differentiate_scores(work, steps, scores);
  }

  JAX_GQA_INLINE void last_step(const Work& work) {
    take_turn_for_gradients(work);
    ping_pong_.pass();
    if (step_ - 1 != first_step_) last_target_.let_later_keys_add(params_, work, warp_);
    QueryGradPiece query_grad;
    ping_pong_.wait();  // for the other consumer's dS
    start_query_grad(query_grad);
    ping_pong_.pass();
    shared_.wait_to_add(params_, work, step_ - 1, target_, warp_);
    query_grad.finish<0>();
    query_grad.add_to(params_, target_, warp_);
  }

  JAX_GQA_INLINE void start_scores(Scores& scores) {
    const auto& queries = shared_.queries[shared_.query_pipe.wait(step_)];
    start_product<kHeadDim>(scores, keys_, queries.over_channels());
  }

  // P and dS, from Q K^T and dO V^T.
  JAX_GQA_INLINE void differentiate_scores(const Work& work, const StepIterator& steps,
                                           Scores& scores) {
    Scores weight_grads;
    const auto& output_grads = shared_.output_grads[shared_.output_grad_pipe.wait(step_)];
    start_product<kValueDim>(weight_grads, shared_.values.over_channels(64 * index_),
                             output_grads.over_channels());
    // The last turn added the dQ of two steps ago. The products hide the fence.
    if (step_ - first_step_ > 1) last_target_.let_later_keys_add(params_, work, warp_);
    const BlockIterator& blocks = steps.blocks();
    const RowTerms& terms = shared_.row_terms[step_ % kQueryStages];
    const WarpTile tile = {work, steps.member(), warp_row(), blocks.block()};
    const ScoreHooks hooks(problem_, params_.mods, tile,
                           ModMask::of(problem_, params_.mods, tile, blocks.is_unmasked()));
    const BackwardDropout::Flags flags = shared_.read_flags(step_, warp_row());

    finish_products<1>(scores);
    const BackwardSoftmax softmax = {hooks,  terms,        flags, blocks.flags(within_bounds_),
                                     scores, weight_grads, left_};
    softmax.recompute([&] { hooks.add_bias_and_terms(scores, shared_, step_, warp_); });
    shared_.release_flags(step_);
    softmax.differentiate();
    if constexpr (!kSharesInTurn) share_score_grads();

    last_target_ = target_;
    target_ = {flat_query_tile(problem_, first_head_ + steps.member(), blocks.block()),
               blocks.block()};
  }

  JAX_GQA_INLINE void share_score_grads() {
    shared_.score_grads[step_ % kScoreGradStages].write_rows(warp_row(), left_.score_grads);
  }

  // Ends a step. dQ needs both consumers' dS, so it lags by one.
  JAX_GQA_INLINE void take_turn_for_gradients(const Work& work) {
    if (step_ == first_step_) {
      ping_pong_.wait();
      start_key_and_value_grads();
    } else {
      QueryGradPiece query_grad;
      shared_.wait_to_add(params_, work, step_ - 1, last_target_, warp_);
      ping_pong_.wait();
      start_query_grad(query_grad);
      start_key_and_value_grads();
      query_grad.finish<2>();
      query_grad.add_to(params_, last_target_, warp_);
    }
    finish_products<1>(value_grad_, left_.kept_weights);
    shared_.output_grad_pipe.release(step_);
    finish_products<0>(key_grad_, left_.score_grads);
    shared_.query_pipe.release(step_);
    ++step_;
  }

  JAX_GQA_INLINE void start_query_grad(QueryGradPiece& query_grad) {
    query_grad.start(shared_, (step_ - 1) % kScoreGradStages, index_);
  }

  JAX_GQA_INLINE void start_key_and_value_grads() {
    start_adding_product(value_grad_, left_.kept_weights,
                         shared_.output_grads[step_ % kOutputGradStages].over_rows());
    start_adding_product(key_grad_, left_.score_grads,
                         shared_.queries[step_ % kQueryStages].over_rows());
    if constexpr (kSharesInTurn) share_score_grads();
    publish_shared_stores();
  }

  const BackwardParams& params_;
  const Problem& problem_;
  BackwardShared& shared_;
  const PingPong<2> ping_pong_;
  const int index_;
  const int warp_;  // counted through both consumers

  u32 step_ = 0;                 // counted over the block's whole life
  u32 first_step_, first_head_;  // of the item
  Range within_bounds_;
  QueryGradTarget target_ = {}, last_target_;

  HeldRows<decltype(BackwardShared::keys), kHeldChannels> keys_;
  WeightsAndGrads left_;
  Fragment<kHeadDim> key_grad_;
  Fragment<kValueDim> value_grad_;
};

}  // namespace jax_gqa::sm90
