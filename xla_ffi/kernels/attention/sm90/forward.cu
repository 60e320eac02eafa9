// The attention forward pass on Hopper. docs/internals/hopper-kernels.md explains the design.
//
// A persistent, warp-specialised kernel, whose CTAs work through tiles of queries. Each consumer
// warpgroup owns 64 of a tile's rows. At every step it starts the next key block's Q K^T and the
// last one's P V together, and computes the softmax while they and other consumers' GEMMs run.
#include "../common/softmax.cuh"
#include "forward_producers.cuh"
#include "scores.cuh"
#include "softcap.cuh"

namespace jax_gqa::sm90 {

class ForwardConsumer {
 public:
  JAX_GQA_INLINE ForwardConsumer(const ForwardParams& params, ForwardShared& shared, int index)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        ping_pong_(index),
        group_row_(64 * index),
        warp_row_(64 * index + 16 * warp_in_group()) {}

  JAX_GQA_INLINE void run() {
    if constexpr (kQueryStages == 1 && !kFreesQueries) {
      // The next queries cannot arrive until this output has left, so tiles do not overlap.
      for (; shared_.scheduler.wait(tile_); ++tile_) {
        first_step();
        middle_steps();
        last_step();
      }
    } else if (shared_.scheduler.wait(0)) {
      first_step();
      while (true) {
        middle_steps();
        if (!shared_.scheduler.wait(tile_ + 1)) break;
        step_into_next_tile();
      }
      last_step();
    }
  }

 private:
  // The tensor cores sum the rounded weights, since doing that here would cost 12% of the pass.
  using Softmax = OnlineSoftmax</*kSumsRounded=*/false>;
  // Those sums count the weights that dropout drops, so its mask must wait for them.
  static constexpr bool kDropsLate = kLowBits && kDropout;
  // Such results leave from registers, so the next queries may arrive as soon as these are held.
  static constexpr bool kFreesQueries = kSplitsKeys && kHeldChannels == kHeadDim;
  static constexpr bool kSumsWithOutput =
      kLowBits && !kDropout && (kValueDim == 64 || kOnesFollowValues);

  struct Normaliser {
    float factors[2];       // 0 for a row that saw no key
    float sink_weights[2];  // on the scale of the keys' weights
  };

  // What write_output takes.
  JAX_GQA_INLINE auto finish_softmax(u32 tile, const Softmax& state) const {
    if constexpr (kSplitsKeys) {
      return state;
    } else {
      return write_statistics(tile, state);
    }
  }

  JAX_GQA_INLINE void first_step() {
    Scores scores;
    enter_tile();
    start_scores</*kAfterWeights=*/false>(scores);
    ping_pong_.pass();
    softmax<0>(scores);
    keep_weights(scores);
    clear_output();
  }

  JAX_GQA_INLINE void middle_steps() {
#pragma unroll 1
    while (next_block()) {
      Scores scores;
      start_scores(scores);
      start_output<1>();
      ping_pong_.pass();
      const Correction correction = softmax<1>(scores);
      finish_output();
      keep_weights(scores);
      if (correction.needed) {
        output_.scale_rows(correction.factors);
        if constexpr (kLowBits) rounded_sums_.scale_rows(correction.factors);
      }
    }
  }

  // The last P V of one tile runs with the first Q K^T of the next.
  JAX_GQA_INLINE void step_into_next_tile() {
    Scores scores;
    const Softmax finished = softmax_;
    ++tile_;
    enter_tile();
    start_scores(scores);
    start_output<1>();
    ping_pong_.pass();
    const auto normaliser = finish_softmax(tile_ - 1, finished);
    if constexpr (kLowBits) {  // which would keep too many registers through the softmax
      finish_output();
      write_output(tile_ - 1, normaliser);
      softmax<0>(scores);
      keep_weights(scores);
    } else {
      softmax<1>(scores);
      finish_output();
      keep_weights(scores);
      write_output(tile_ - 1, normaliser);
    }
    clear_output();
  }

  JAX_GQA_INLINE void last_step() {
    start_sums();
    start_output<0>();
    const auto normaliser = finish_softmax(tile_, softmax_);
    finish_output();
    write_output(tile_, normaliser);
  }

  JAX_GQA_INLINE void clear_output() {
    output_.clear();
    rounded_sums_.clear();
  }

  // Rows of padding are zeros, and hiding their scores would slow every block. They may stay if
  // they lie past the array, or if write_split clears them and no option reads their padding.
  // They sway the warp's votes, so nothing but the bounds may decide which blocks are full.
  JAX_GQA_INLINE bool ignores_padding(const Work& work) const {
    if constexpr (kMask || kSegments || kHasMaskMod) return false;
    if constexpr (kDropout) return false;  // which has no register to spare
    return (kSplitsKeys && !kBias && !ScoreMod::kHasTerms) ||
           work.bounds.queries == problem_.queries;
  }

  JAX_GQA_INLINE void enter_tile() {
    const Work& work = shared_.scheduler[tile_];
    blocks_ = BlockIterator(problem_, params_.mods, work);
    within_bounds_ = ignores_padding(work) ? work.blocks_within_bounds_of_real_rows(warp_row_)
                                           : work.blocks_within_bounds(warp_row_);
    softmax_ = {};
    queries_.take(shared_.rows[shared_.row_pipe.wait(tile_)].queries, group_row_);
    if constexpr (kFreesQueries) release_queries(tile_);
    evaluate_mask_mod();
  }

  JAX_GQA_INLINE void release_queries(u32 tile) {
    complete_shared_loads();
    shared_.row_pipe.release(tile);
  }

  JAX_GQA_INLINE WarpTile warp_tile() const {
    return {shared_.scheduler[tile_], 0, warp_row_, blocks_.block()};
  }

  // Each cycle between a softmax and the next products shows, so unmasked blocks in a row skip the
  // search.
  JAX_GQA_INLINE bool next_block() {
    mod_mask_ = {/*unmasked=*/true};
    if (blocks_.advance_among_unmasked()) return true;
    if (!blocks_.advance(problem_, params_.mods, shared_.scheduler[tile_])) return false;
    evaluate_mask_mod();
    return true;
  }

  // A mask_mod goes first, while the scores' registers are free and another consumer has its turn.
  JAX_GQA_INLINE void evaluate_mask_mod() {
    mod_mask_ = ModMask::of(problem_, params_.mods, warp_tile(), blocks_.is_unmasked());
  }

  template <bool kAfterWeights = true>
  JAX_GQA_INLINE void start_scores(Scores& scores) {
    const auto& keys = shared_.keys[shared_.key_pipe.wait(step_)];
    ping_pong_.wait();
    if constexpr (kAfterWeights) start_sums();
    start_product<kHeadDim>(scores, queries_, keys.over_channels());
  }

  // Waits for Q K^T, which kLater other products have followed, and turns it into weights.
  template <int kLater>
  JAX_GQA_INLINE Correction softmax(Scores& scores) {
    const ScoreHooks hooks(problem_, params_.mods, warp_tile(), mod_mask_);
    finish_products<kLater>(scores);
    shared_.key_pipe.release(step_);
    if constexpr (kPaired) {
      shared_.pair_sums[0].add(shared_.partial_scores[0], scores, step_, group_row_ / 64);
    }
    const BlockFlags block = blocks_.flags(within_bounds_);
    const Correction correction = ScoreMod::kCapsAlone
                                      ? softcap_and_softmax(hooks, block, scores)
                                      : score_mod_and_softmax(hooks, block, scores);
    pin(scores);  // keeps the exponentials ahead of the work on the output
    if constexpr (kDropout && !kDropsLate) shared_.dropout_pipe.wait(step_);  // while P V runs
    return correction;
  }

  JAX_GQA_INLINE Correction softcap_and_softmax(const ScoreHooks& hooks, BlockFlags block,
                                                Scores& scores) {
    const ScoreMod& score_mod = hooks.score_mod;
    const float largest = largest_magnitude(scores);
    if (!kBatchInvariant && hooks.mask.is_full(block) && !softmax_.has_huge_max()) {
      const auto softmax_with = [&](auto cap) {
        return softmax_.online_softmax_of_polynomial(scores, largest * score_mod.scale(),
                                                     [&](float x) { return cap.ratio(x); });
      };
      using Short = PolynomialSoftcap<ShortTanhPolynomial>;
      using Long = PolynomialSoftcap<LongTanhPolynomial>;
      if (Short::suits(score_mod, largest)) return softmax_with(Short(score_mod));
      if (Long::suits(score_mod, largest)) return softmax_with(Long(score_mod));
    }
    tanh_of_scaled(scores, score_mod.tanh_factor(), largest);
    hooks.mask.apply(scores, block);
    return softmax_.online_softmax(scores, score_mod.unit());
  }

  JAX_GQA_INLINE Correction score_mod_and_softmax(const ScoreHooks& hooks, BlockFlags block,
                                                  Scores& scores) {
    hooks.score_mod.cap(scores);
    hooks.add_bias_and_terms(scores, shared_, step_, warp_row_ / 16);
    hooks.user.apply(scores);
    hooks.mask.apply(scores, block);
    return softmax_.online_softmax(scores, hooks.score_mod.unit());
  }

  // Ends a step. Its weights meet their values in the next one.
  JAX_GQA_INLINE void keep_weights(const Scores& scores) {
    weights_ = packed(scores);
    if constexpr (kDropsLate) {
      pin(weights_);
      shared_.dropout_pipe.wait(step_);  // its branch keeps the assembler from packing any later
    }
    if constexpr (!kDropsLate) drop_weights(step_);
    ++step_;
  }

  JAX_GQA_INLINE void drop_weights(u32 step) {
    if constexpr (kDropout) {
      shared_.dropout[step % kDropoutStages].apply(weights_, warp_row_);
      shared_.dropout_pipe.release(step);
    }
  }

  JAX_GQA_INLINE void start_sums() {
    if constexpr (kLowBits && !kSumsWithOutput)
      start_adding_sums(rounded_sums_, weights_, shared_.ones[0]);
  }

  // kStarted products are running that are not the sums.
  template <int kStarted>
  JAX_GQA_INLINE void start_output() {
    if constexpr (kDropsLate) {
      finish_products<kStarted>(rounded_sums_, weights_);
      drop_weights(step_ - 1);
    }
    const auto& values = shared_.values[shared_.value_pipe.wait(step_ - 1)];
    if constexpr (kSumsWithOutput) {
      start_adding_product_and_sums(output_, rounded_sums_, weights_, values.over_rows(),
                                    shared_.ones[0]);
    } else {
      start_adding_product(output_, weights_, values.over_rows());
    }
  }

  JAX_GQA_INLINE void finish_output() {
    finish_products<0>(output_, weights_);
    if constexpr (kLowBits) pin(rounded_sums_);
    shared_.value_pipe.release(step_ - 1);
  }

  JAX_GQA_INLINE float rescale_of(u32 tile) const {
    return dropout_of(problem_, shared_.scheduler[tile].flat_kv_head).rescale;
  }

  JAX_GQA_INLINE Normaliser write_statistics(u32 tile, const Softmax& state) const {
    const Work& work = shared_.scheduler[tile];
    const i64 first = work.sequence(problem_).flat_query(work.flat_head, 0);
    const float sink = kSinks ? __ldg(params_.sinks + work.flat_head) : 0;
    Normaliser normaliser;
    JAX_GQA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const RowTotal total = state.total(half, sink);
      const float max_logit = state.max_logit(half, total);
      const int row = work.first_row + warp_row_ + fragment_row(half);
      if (lane() % 4 == 0 && row < problem_.queries && channel_part() == 0) {
        problem_.row_max[first + row] = total.row_max;
        problem_.log_sum[first + row] = total.log_sum;
        if constexpr (kMaxLogit) params_.max_logit[first + row] = max_logit;
      }
      normaliser.factors[half] = total.inverse * rescale_of(tile);
      normaliser.sink_weights[half] = fast_exp2((sink - state.max(half)) * kLog2E);
    }
    return normaliser;
  }

  JAX_GQA_INLINE void write_low_bits(u32 tile, const Normaliser& normaliser) {
    PackedFragment<kValueDim> rows;
    JAX_GQA_UNROLL
    for (int i = 0; i < 2 * rows.kGroups; ++i) {
      const float sum = rounded_sums_.at(0, i % 2, 0);
      const float factor =
          rescale_of(tile) * fast_reciprocal(kSinks ? sum + normaliser.sink_weights[i % 2] : sum);
      rows.words[i] = packed_low_bits(output_.values[2 * i], output_.values[2 * i + 1], factor);
    }
    if constexpr (kStagesLowBits) {
      // The last tile's low bits have left this tile's buffer, and its output any other.
      shared_.row_pipe.acquire(tile - 1 + kQueryStages);
      shared_.low_bits(tile).write_rows(warp_row_, rows);
    } else {
      const Work& work = shared_.scheduler[tile];
      const int row = work.first_row + warp_row_;
      Element* corner = work.sequence(problem_).query_row(params_.low_bits, work.head, row);
      auto& staged = shared_.rows[tile % kQueryStages].outputs;
      staged.write_rows(warp_row_, rows);
      sync_wave();
      staged.copy_rows(warp_row_, corner + first_value_channel(), params_.low_bits.row_stride,
                       problem_.queries - row, problem_.value_dim - first_value_channel());
      sync_wave();
    }
  }

  JAX_GQA_INLINE void write_output(u32 tile, const Normaliser& normaliser) {
    if constexpr (kLowBits) write_low_bits(tile, normaliser);
    output_.scale_rows(normaliser.factors);
    PackedFragment<kValueDim> rows = packed(output_);
    JAX_GQA_UNROLL
    for (int i = 0; i < 2 * rows.kGroups; ++i) {
      if (normaliser.factors[i % 2] == 0) rows.words[i] = 0;  // even if another row's value is inf
    }
    shared_.rows[tile % kQueryStages].outputs.write_rows(warp_row_, rows);
    publish_shared_stores();
    shared_.output_written[tile].arrive_as_warp();
  }

  JAX_GQA_INLINE void write_output(u32 tile, const Softmax& state) {
    write_split(params_, shared_.scheduler[tile], warp_row_, state, output_, rounded_sums_);
    if constexpr (!kFreesQueries) release_queries(tile);
  }

  const ForwardParams& params_;
  const Problem& problem_;
  ForwardShared& shared_;
  const PingPong<kConsumers> ping_pong_;
  const int group_row_, warp_row_;  // within the tile

  u32 tile_ = 0, step_ = 0;  // counted over the block's whole life
  HeldRows<SharedTile<kQueryTile, kHeadDim>, kHeldChannels> queries_;
  BlockIterator blocks_;
  Range within_bounds_;
  ModMask mod_mask_;

  Softmax softmax_;
  PackedFragment<kKeyTile> weights_;
  Fragment<kValueDim> output_;
  RowSums rounded_sums_;  // with kLowBits
};

extern "C" __global__ void __launch_bounds__(kThreads, 1) JAX_GQA_PAIR_DIMS
    jax_gqa_forward(const __grid_constant__ ForwardParams params) {
  ForwardShared& shared = shared_memory<ForwardShared>();
  if (threadIdx.x == 0) shared.init_barriers();
  if (kSplitsKeys && threadIdx.x == kLanes) {
    prefetch_map(params.query_map), prefetch_map(params.key_map), prefetch_map(params.value_map);
  }
  if constexpr (kLowBits) shared.ones[0].fill_as_block();
  for (auto& stage : shared.values) stage.fill_ones_as_block();
  if constexpr (kPackedHeads * kRowTokens < kQueryTile) shared.clear_spare_rows();
  publish_barriers();
  if constexpr (kPaired) sync_cluster();

  const int role = warpgroup();
  if (role == 0) {
    set_registers<kProducerRegisters>();
    const int warp = warp_in_group();
    if (warp == 0) {
      claim_tiles_and_load_queries(params, shared);
    } else if (warp == 1) {
      load_keys(params, shared);
    } else if (warp == 2) {
      load_values(params, shared);
    } else if (!kSplitsKeys) {
      store_outputs(params, shared);
    }
  } else if ((kDropout || kByteCache) && role == 1 + kConsumers) {
    set_registers<kAssistantRegisters>();
    if constexpr (kDropout) draw_dropout(params, shared);
    if constexpr (kByteCache) dequantize_blocks(params, shared);
  } else {
    set_registers<kConsumerRegisters>();
    ForwardConsumer(params, shared, role - 1).run();
  }
  if constexpr (kPaired) sync_cluster();  // the peer may still arrive at a barrier
}

extern "C" __global__ void __launch_bounds__(kLanes)
    jax_gqa_forward_plan(const __grid_constant__ ForwardParams params) {
  if constexpr (kSplitsKeys) plan_splits(params);
}

extern "C" __global__ void __launch_bounds__(kHelperThreads, 4)
    jax_gqa_forward_combine(const __grid_constant__ ForwardParams params) {
  if constexpr (kSplitsKeys) combine_splits(params);
}

}  // namespace jax_gqa::sm90
