// The backward consumers for head sizes above 128, where one warpgroup cannot hold both dK and dV.
// Both work on the same 64 keys. One computes P and dV, and hands P to the other for dS and dK.
#pragma once

#include "shared.cuh"

namespace jax_gqa::sm90 {

template <bool kOwnsValues>
class WideConsumer {
 public:
  JAX_GQA_INLINE WideConsumer(const BackwardParams& params, BackwardShared& shared)
      : params_(params), problem_(params.problem), shared_(shared), warp_(warp_in_group()) {}

  JAX_GQA_INLINE void run() {
    for (u32 item = 0; shared_.scheduler.wait(item); ++item) {
      const Work& work = shared_.scheduler[item];
      const Range within_bounds = work.blocks_within_bounds(warp_row());
      const u32 first_head = uniform(work.flat_head), first_step = step_;
      QueryGradTarget last_target = {};
      grad_.clear();
      shared_.key_pipe.wait(item);
      for_each_step(params_, work, [&](const BlockIterator& blocks, int member) {
        if constexpr (kOwnsValues) {
          add_to_value_grad(work, blocks, member, within_bounds);
        } else {
          add_to_key_grad();
        }
        if (step_ != first_step) add_last_query_grad(work, last_target);
        last_target = {flat_query_tile(problem_, first_head + member, blocks.block()),
                       blocks.block()};
        ++step_;
      });
      add_last_query_grad(work, last_target);
      shared_.key_pipe.release(item);
      write_key_rows<kOwnsValues>(params_, work, warp_row(), grad_);
    }
  }

 private:
  JAX_GQA_INLINE int warp_row() const { return 16 * warp_; }

  JAX_GQA_INLINE void add_to_value_grad(const Work& work, const BlockIterator& blocks, int member,
                                        Range within_bounds) {
    Scores scores;
    const u32 stage = shared_.query_pipe.wait(step_);
    start_product<kHeadDim>(scores, shared_.keys.over_channels(),
                            shared_.queries[stage].over_channels());
    const WarpTile tile = {work, member, warp_row(), blocks.block()};
    const ScoreHooks hooks(problem_, params_.mods, tile,
                           ModMask::of(problem_, params_.mods, tile, blocks.is_unmasked()));
    const BackwardDropout::Flags flags = shared_.read_flags(step_, warp_row());
    shared_.release_flags(step_);
    finish_products<0>(scores);
    hooks.score_mod.cap(scores);
    const Scores capped = scores;
    hooks.add_bias_and_terms(scores);
    Scores derivatives;  // of a user's function
    derivatives.for_each([](float& x, int, int, int) { x = 1; });
    hooks.user.apply(scores, derivatives);
    hooks.mask.apply(scores, blocks.flags(within_bounds));
    shared_.row_terms[stage].recompute_softmax(scores, hooks.score_mod.unit());
    hand_over(scores, capped, derivatives);

    flags.for_each([&](bool kept, int group, int half, int odd) {
      if (!kept) scores.at(group, half, odd) = 0;
    });
    PackedFragment<kQueryTile> kept_weights = packed(scores);
    const auto& output_grads = shared_.output_grads[shared_.output_grad_pipe.wait(step_)];
    start_adding_product(grad_, kept_weights, output_grads.over_rows());
    complete_shared_loads();
    shared_.query_pipe.release(step_);
    finish_products<0>(grad_, kept_weights);
    shared_.output_grad_pipe.release(step_);
  }

  // The weights go to the other warpgroup, multiplied by the scores' derivatives.
  JAX_GQA_INLINE void hand_over(const Scores& weights, const Scores& capped,
                                const Scores& derivatives) {
    const auto handed = [&](int i) {
      return weighted(derivatives.values[i], weights.values[i]) *
             (ScoreMod::kHasDerivative ? ScoreMod::cap_derivative(capped.values[i]) : 1);
    };
    shared_.weight_pipe.acquire(step_);
    JAX_GQA_UNROLL
    for (int group = 0; group < Scores::kGroups; ++group) {
      shared_.handed_weights[warp_].groups[group][lane()] = {
          handed(4 * group), handed(4 * group + 1), handed(4 * group + 2), handed(4 * group + 3)};
    }
    shared_.weight_pipe.full[step_].arrive_as_warp();
  }

  JAX_GQA_INLINE void add_to_key_grad() {
    Scores grads;
    const auto& output_grads = shared_.output_grads[shared_.output_grad_pipe.wait(step_)];
    start_product<kValueDim>(grads, shared_.values.over_channels(), output_grads.over_channels());
    const BackwardDropout::Flags flags = shared_.read_flags(step_, warp_row());
    shared_.release_flags(step_);
    const u32 stage = shared_.query_pipe.wait(step_);
    finish_products<0>(grads);
    shared_.output_grad_pipe.release(step_);
    shared_.row_terms[stage].centre(grads, flags);

    shared_.weight_pipe.wait(step_);
    PackedFragment<kQueryTile> score_grads;
    JAX_GQA_UNROLL
    for (int group = 0; group < Scores::kGroups; ++group) {
      const float4 weights = shared_.handed_weights[warp_].groups[group][lane()];
      const float* centred = &grads.at(group, 0, 0);
      score_grads.pair(group, 0) = pack<kBfloat16>(weights.x * centred[0], weights.y * centred[1]);
      score_grads.pair(group, 1) = pack<kBfloat16>(weights.z * centred[2], weights.w * centred[3]);
    }
    shared_.weight_pipe.release(step_);

    shared_.score_grads[shared_.score_pipe.acquire(step_)].write_rows(warp_row(), score_grads);
    start_adding_product(grad_, score_grads, shared_.queries[stage].over_rows());
    publish_shared_stores();
    shared_.score_pipe.full[step_].arrive_as_warp();
    finish_products<0>(grad_, score_grads);
    shared_.query_pipe.release(step_);
  }

  // The two warpgroups take the pieces of the last step's dQ alternately.
  JAX_GQA_INLINE void add_last_query_grad(const Work& work, QueryGradTarget target) {
    constexpr int kFirst = kOwnsValues, kMine = (QueryGradPiece::kCount - kFirst + 1) / 2;
    static_assert(kMine > 0);
    QueryGradPiece pieces[kMine];
    const u32 stage = shared_.score_pipe.wait(step_ - 1);
    JAX_GQA_UNROLL
    for (int i = 0; i < kMine; ++i) pieces[i].start(shared_, stage, kFirst + 2 * i);
    shared_.wait_to_add(params_, work, step_ - 1, target, 4 * kFirst + warp_);
    JAX_GQA_UNROLL
    for (int i = 0; i < kMine; ++i) pieces[i].template finish<0>();
    shared_.score_pipe.release(step_ - 1);
    JAX_GQA_UNROLL
    for (int i = 0; i < kMine; ++i) pieces[i].add_to(params_, target, 4 * (kFirst + 2 * i) + warp_);
    target.let_later_keys_add(params_, work, 4 * kFirst + warp_);
  }

  const BackwardParams& params_;
  const Problem& problem_;
  BackwardShared& shared_;
  const int warp_;

  u32 step_ = 0;  // counted over the block's whole life
  Fragment<kOwnsValues ? kValueDim : kHeadDim> grad_;
};

}  // namespace jax_gqa::sm90
