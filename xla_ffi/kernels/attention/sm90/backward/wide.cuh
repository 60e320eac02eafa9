// The backward consumers for head sizes above 128, where one warpgroup cannot hold both dK and dV.
// Three work on the same 64 keys. The first computes P and dV, and hands P to the second for dS and
// dK. That hands dS to the third, so waiting for additions to dQ holds up no other product.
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
      grad_.clear();
      shared_.key_pipe.wait(item);
      if constexpr (kOwnsValues) {
        keys_.take(shared_.keys, 0);
      } else {
        values_.take(shared_.values, 0);
      }
      for_each_step(params_, work, [&](const BlockIterator& blocks, int member) {
        if constexpr (kOwnsValues) {
          add_to_value_grad(work, blocks, member, within_bounds);
        } else {
          add_to_key_grad();
        }
        ++step_;
      });
      shared_.key_pipe.release(item);
      write_key_rows<kOwnsValues>(params_, work, warp_row(), grad_);
    }
  }

 private:
  // Within the Work's tile.
  JAX_GQA_INLINE int warp_row() const { return kOwnKeys * key_part() + 16 * warp_; }

  JAX_GQA_INLINE void add_to_value_grad(const Work& work, const BlockIterator& blocks, int member,
                                        Range within_bounds) {
    Scores scores;
    const u32 stage = shared_.query_pipe.wait(step_);
    start_product<kHeadDim>(scores, keys_, shared_.queries[stage].over_channels());
    const WarpTile tile = {work, member, warp_row(), blocks.block()};
    const ScoreHooks hooks(problem_, params_.mods, tile,
                           ModMask::of(problem_, params_.mods, tile, blocks.is_unmasked()));
    const BackwardDropout::Flags flags = shared_.read_flags(step_, warp_row());
    shared_.release_flags(step_);
    finish_products<0>(scores);
    add_other_channels(scores);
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
    release_to_loaders(shared_.query_pipe);
    finish_products<0>(grad_, kept_weights);
    release_to_loaders(shared_.output_grad_pipe);
  }

  JAX_GQA_INLINE void add_other_channels(Scores& part) {
    if constexpr (kChannelParts > 1) {
      shared_.pair_sums[0].add(shared_.partial_sums[0], part, step_, kOwnsValues ? 0 : 1);
    }
  }

  template <int kStages>
  JAX_GQA_INLINE void release_to_loaders(Pipeline<kStages>& pipe) const {
    pipe.release(step_);
    if constexpr (kMulticasts) arrive_at_peer(pipe.empty[step_]);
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
      shared_.wide[0].handed_weights[warp_].groups[group][lane()] = {
          handed(4 * group), handed(4 * group + 1), handed(4 * group + 2), handed(4 * group + 3)};
    }
    shared_.weight_pipe.full[step_].arrive_as_warp();
  }

  JAX_GQA_INLINE void add_to_key_grad() {
    Scores grads;
    const auto& output_grads = shared_.output_grads[shared_.output_grad_pipe.wait(step_)];
    start_product<kValueDim>(grads, values_, output_grads.over_channels());
    const BackwardDropout::Flags flags = shared_.read_flags(step_, warp_row());
    shared_.release_flags(step_);
    const u32 stage = shared_.query_pipe.wait(step_);
    finish_products<0>(grads);
    release_to_loaders(shared_.output_grad_pipe);
    add_other_channels(grads);
    shared_.row_terms[stage].centre(grads, flags);

    shared_.weight_pipe.wait(step_);
    PackedFragment<kQueryTile> score_grads;
    JAX_GQA_UNROLL
    for (int group = 0; group < Scores::kGroups; ++group) {
      const float4 weights = shared_.wide[0].handed_weights[warp_].groups[group][lane()];
      const float* centred = &grads.at(group, 0, 0);
      score_grads.pair(group, 0) = pack<kBfloat16>(weights.x * centred[0], weights.y * centred[1]);
      score_grads.pair(group, 1) = pack<kBfloat16>(weights.z * centred[2], weights.w * centred[3]);
    }
    shared_.weight_pipe.release(step_);

    shared_.score_grads[shared_.score_pipe.acquire(step_)].write_rows(16 * warp_, score_grads);
    start_adding_product(grad_, score_grads, shared_.queries[stage].over_rows());
    announce_score_grads();
    finish_products<0>(grad_, score_grads);
    release_to_loaders(shared_.query_pipe);
  }

  JAX_GQA_INLINE void announce_score_grads() {
    Barrier& full = shared_.score_pipe.full[step_];
    publish_shared_stores();
    if constexpr (kKeyParts > 1) {
      constexpr u32 kBytes = 16 * kQueryTile * sizeof(Element);
      const u32 stage = step_ % kScoreGradStages;
      copy_to_peer(&shared_.peer[0].score_grads[stage].unit(16 * warp_, 0),
                   &shared_.score_grads[stage].unit(16 * warp_, 0), kBytes, full);
      full.arrive_as_warp_expecting(kBytes);
    } else {
      full.arrive_as_warp();
    }
  }

  const BackwardParams& params_;
  const Problem& problem_;
  BackwardShared& shared_;
  const int warp_;

  u32 step_ = 0;  // counted over the block's whole life
  HeldRows<decltype(BackwardShared::keys), kHeldChannels> keys_;
  HeldRows<decltype(BackwardShared::values), kHeldValueChannels> values_;
  Fragment<kOwnsValues ? kValueDim : kHeadDim> grad_;
};

// dQ += dS K. Two CTAs that share the keys each take half of the channels, over all those keys.
class WideQueryGrads {
 public:
  JAX_GQA_INLINE WideQueryGrads(const BackwardParams& params, BackwardShared& shared)
      : params_(params), shared_(shared), warp_(warp_in_group()) {}

  JAX_GQA_INLINE void run() {
    for (u32 item = 0; shared_.scheduler.wait(item); ++item) {
      const Work& work = shared_.scheduler[item];
      const u32 first_head = uniform(work.flat_head);
      shared_.key_pipe.wait(item);
      for_each_step(params_, work, [&](const BlockIterator& blocks, int member) {
        const int tile = blocks.block();
        add_step(work, {flat_query_tile(params_.problem, first_head + member, tile), tile});
        ++step_;
      });
      shared_.key_pipe.release(item);
    }
    wait_for_stores_to_leave<0>();
  }

 private:
  static_assert(!kWide || !kGatesSums);
  static constexpr int kOwnChunks = kHeadChunks / kKeyParts;

  JAX_GQA_INLINE void add_step(const Work& work, QueryGradTarget target) {
    const int adder = 4 * rank_in_pair() + warp_;
    if constexpr (kReproducible) {
      target.wait_for_earlier_keys(params_, work, adder);
      order_tma_in_global_memory();
    }
    shared_.score_pipe.wait(step_);
    if constexpr (kHeadChunks % kKeyParts != 0) {  // the CTAs take turns at the middle chunk
      if (target.flat_tile % 2 == key_part()) add_chunk(target, kOwnChunks, /*is_last=*/false);
    }
    const int first = key_part() * (kHeadChunks - kOwnChunks);
    JAX_GQA_UNROLL
    for (int i = 0; i < kOwnChunks; ++i) add_chunk(target, first + i, i == kOwnChunks - 1);
    if constexpr (kReproducible) wait_for_stores_to_land();
    target.let_later_keys_add(params_, work, adder);
  }

  JAX_GQA_INLINE void add_chunk(QueryGradTarget target, int chunk, bool is_last) {
    const u32 stage = step_ % kScoreGradStages;
    Fragment<kChunkChannels> part;
    start_product<kOwnKeys>(part, shared_.score_grads[stage].over_rows(),
                            shared_.keys.over_rows(chunk));
    if constexpr (kKeyParts > 1) {
      const PeerTiles& peer = shared_.peer[0];
      start_wgmma_group<kOwnKeys, /*kAdd=*/true>(part, peer.score_grads[stage].over_rows(),
                                                 peer.keys.over_rows(chunk - peer.first_chunk()));
    }
    finish_products<0>(part);
    if (is_last) {
      shared_.score_pipe.release(step_);
      if constexpr (kKeyParts > 1) arrive_at_peer(shared_.score_pipe.empty[step_]);
    }
    QueryGradSum& sum = *query_grad_sum(params_, target.flat_tile);
    add_by_tma(sum.slabs[channel_part() * kHeadChunks + chunk][warp_], part);
  }

  // That is faster than atomics from registers, though it takes a trip through shared memory.
  JAX_GQA_INLINE void add_by_tma(Slab& sum, Fragment<kChunkChannels>& part) {
    JAX_GQA_UNROLL
    for (int first = 0; first < part.kGroups; first += WideBuffers::kStagedGroups) {
      auto& staged = shared_.wide[0].query_grads[staged_++ % kSumStages][warp_];
      wait_for_stores_to_leave<kSumStages - 1>();
      sync_wave();
      JAX_GQA_UNROLL
      for (int group = 0; group < WideBuffers::kStagedGroups; ++group) {
        const float* own = &part.at(first + group, 0, 0);
        staged[group][lane()] = {own[0], own[1], own[2], own[3]};
      }
      publish_shared_stores();
      bulk_add(sum.groups[first], staged);
      commit_stores();
    }
  }

  const BackwardParams& params_;
  BackwardShared& shared_;
  const int warp_;
  u32 step_ = 0, staged_ = 0;  // counted over the block's whole life
};

}  // namespace jax_gqa::sm90
