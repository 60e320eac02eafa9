// The attention forward pass with float8 products. docs/internals/float8.md explains the design.
//
// Two kernels center and round the keys and values. The main one has forward.cu's scheduler and
// producers. Its consumers round their own queries, and add each block's P V to the output
// themselves, because the tensor cores would drop its low bits.
#include "float8/center.cuh"
#include "float8/softmax.cuh"
#include "forward_producers.cuh"
#include "scores.cuh"

namespace jax_gqa::sm90 {

class Float8Consumer {
 public:
  JAX_GQA_INLINE Float8Consumer(const Float8Params& params, ForwardShared& shared, int index)
      : params_(params),
        problem_(params.forward.problem),
        mods_(params.forward.mods),
        shared_(shared),
        ping_pong_(index),
        index_(index),
        warp_row_(64 * index + 16 * warp_in_group()) {}

  JAX_GQA_INLINE void run() {
    for (; shared_.scheduler.wait(tile_); ++tile_) {
      Scores scores;
      enter_tile();
      start_scores(scores);
      finish_scores(scores);
#pragma unroll 1
      while (true) {
        softmax(scores);
        if (!next_block()) break;
        if constexpr (kOverlapsProducts) {
          ValueProduct product;
          shared_.key_pipe.wait(step_);
          start_values(product);
          start_scores</*kHasKeys=*/true>(scores);
          finish_values<1>(product);
        } else {
          add_values(scores);
          start_scores(scores);
        }
        finish_scores(scores);
      }
      add_values(scores);
      write_results();
    }
  }

 private:
  // Whether an option needs each score's true value. Else the exponent takes care of the scales.
  static constexpr bool kFormsScores = kSoftcap || kBias || kPrescale || ScoreMod::kHasTerms;
  // Wide values take several products, between which the consumers would get in each other's way.
  static constexpr bool kIsWide = kValueDim > kKeyTile, kPingPongs = kIsWide;
  using ValueProduct = Fragment<smaller(kValueDim, kKeyTile) + 8>;  // with the weights' sums
  static_assert(!(kIsWide && kOverlapsProducts));
  static_assert(kRestoresCenter || !(kSoftcap || kHasScoreMod || kSinks || kMaxLogit));

  JAX_GQA_INLINE const Work& work() const { return shared_.scheduler[tile_]; }
  JAX_GQA_INLINE WarpTile warp_tile() const { return {work(), 0, warp_row_, blocks_.block()}; }
  JAX_GQA_INLINE i64 flat_block() const {
    return params_.rounded.flat_block(work().flat_kv_head, blocks_.block());
  }

  JAX_GQA_INLINE void enter_tile() {
    blocks_ = BlockIterator(problem_, mods_, work());
    within_bounds_ = work().blocks_within_bounds(warp_row_);
    auto& queries = shared_.rows[shared_.row_pipe.wait(tile_)].queries;
    const float* center = params_.center_of(work().flat_kv_head, kHeadDim);
    JAX_GQA_UNROLL
    for (int half = 0; half < 2; ++half) {
      terms_[half] = round_query(queries, afresh(warp_row_ + fragment_row(half)), center);
    }
    publish_shared_stores();
    sync_warpgroup(1 + kConsumers + index_);
    queries_ = queries.over_channels(64 * index_);
    softmax_.clear();
    evaluate_mask_mod();
  }

  JAX_GQA_INLINE bool next_block() {
    if (!blocks_.advance(problem_, mods_, work())) return false;
    evaluate_mask_mod();
    return true;
  }

  JAX_GQA_INLINE void evaluate_mask_mod() {
    mod_mask_ = ModMask::of(problem_, mods_, warp_tile(), blocks_.is_unmasked());
  }

  template <bool kHasKeys = false>
  JAX_GQA_INLINE void start_scores(Scores& scores) {
    if constexpr (!kHasKeys) shared_.key_pipe.wait(step_);
    if constexpr (kPingPongs) ping_pong_.wait();
    start_float8_product<kHeadDim>(scores, queries_,
                                   shared_.keys[step_ % kKeyStages].over_channels());
    if constexpr (kPingPongs) ping_pong_.pass();
    scales_ = __ldg(reinterpret_cast<const float2*>(params_.rounded.block_scales) + flat_block());
  }

  JAX_GQA_INLINE void finish_scores(Scores& scores) {
    // For the next step. Its branch keeps the assembler from waiting ahead of finish_values' sums.
    shared_.value_pipe.wait(step_);
    finish_products<0>(scores);
    shared_.key_pipe.release(step_);
  }

  // The last step's weights, times its values' channels from `first`.
  template <int kColumns>
  JAX_GQA_INLINE void start_values(Fragment<kColumns>& product, int first = 0) {
    const auto values = shared_.values[(step_ - 1) % kKeyStages].over_channels();
    pin(weights_);
    start_float8_product<kKeyTile>(product, weights_, values.from_column(first));
  }

  // kLater other products have followed it.
  template <int kLater, int kColumns>
  JAX_GQA_INLINE void finish_values(Fragment<kColumns>& product, int first = 0) {
    finish_products<kLater>(product, weights_);
    if (first + kColumns > kValueDim) shared_.value_pipe.release(step_ - 1);
    softmax_.add(product, first);
  }

  // Wide values go through the scores' registers in halves. The assembler spills unless those are
  // one and the same variable.
  JAX_GQA_INLINE void add_values(Scores& room) {
    if constexpr (kIsWide) {
      RowSums sums;
      start_values(room);
      finish_values<0>(room);
      start_values(room, kKeyTile);
      start_values(sums, kValueDim);
      finish_values<1>(room, kKeyTile);
      finish_values<0>(sums, kValueDim);
    } else {
      ValueProduct product;
      start_values(product);
      finish_values<0>(product);
    }
  }

  // Ends a step. Its weights meet their values in the next one.
  JAX_GQA_INLINE void softmax(Scores& scores) {
    const ScoreHooks hooks(problem_, mods_, warp_tile(), mod_mask_);
    const BlockFlags flags = blocks_.flags(within_bounds_);
    const bool keys_differ = any_lane(scales_.x == 0), values_differ = any_lane(scales_.y == 0);
    const float key_scale = keys_differ ? 1 : scales_.x;
    float unit[2] = {terms_[0].scale * key_scale, terms_[1].scale * key_scale};
    if (kFormsScores || keys_differ || !hooks.mask.is_full(flags)) {  // most blocks take one branch
      if (keys_differ) scale_columns(scores, /*of_values=*/false);
      if constexpr (kFormsScores) form_scores(hooks, scores, unit);
      hooks.mask.apply(scores, flags);
    }
    JAX_GQA_UNROLL
    for (float& of_row : unit) {  // 0 would turn a hidden score into NaN
      of_row = fmaxf(of_row * hooks.score_mod.unit(), 0x1p-100f);
    }
    const Exponents block = softmax_.find_max<!kFormsScores>(scores, unit);
    if (values_differ) {
      weights_ = softmax_.scaled_weights(scores, block,
                                         [&](Scores& x) { scale_columns(x, /*of_values=*/true); });
    } else {
      weights_ = softmax_.weights(scores, block, scales_.y);
    }
    ++step_;
  }

  JAX_GQA_INLINE void form_scores(const ScoreHooks& hooks, Scores& scores, float (&unit)[2]) {
    scores.for_each([&](float& x, int, int half, int) {
      x = fmaf(x, unit[half], terms_[half].shift);
      // Its error is far below float8's, and no exponential needs its unit.
      if constexpr (kSoftcap) x = hardware_tanh(x * hooks.score_mod.tanh_factor());
    });
    unit[0] = unit[1] = 1;
    if constexpr (!kSoftcap) hooks.score_mod.cap(scores);
    hooks.add_bias_and_terms(scores, shared_, step_, warp_row_ / 16);
    hooks.user.apply(scores);
  }

  // For a block whose tokens have scales of their own.
  JAX_GQA_INLINE void scale_columns(Scores& scores, bool of_values) const {
    TokenScales::multiply_columns(params_.rounded, 2 * flat_block() + of_values, scores);
  }

  JAX_GQA_INLINE void write_results() {
    const i64 first = work().sequence(problem_).flat_query(work().flat_head, 0);
    const float sink = kSinks ? __ldg(params_.forward.sinks + work().flat_head) : 0;
    float inverses[2];
    JAX_GQA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float shift =
          kFormsScores || !kRestoresCenter ? 0 : terms_[half].shift * problem_.scale;
      const RowTotal total = softmax_.total(half, shift, sink);
      const int row = warp_tile().row(half);
      if (leads_quad() && row < problem_.queries) {
        problem_.row_max[first + row] = total.row_max;
        problem_.log_sum[first + row] = total.log_sum;
        if (kMaxLogit)
          params_.forward.max_logit[first + row] = softmax_.max_logit(half, shift, total);
      }
      inverses[half] = total.inverse;
    }
    Fragment<kValueDim>& output = softmax_.output();
    output.scale_rows(inverses);
    if constexpr (!kBfloat16) {  // rounding may have taken a value past float16's largest
      output.for_each(
          [](float& x, int, int, int) { x = max_or_nan(min_or_nan(x, 65504), -65504); });
    }
    PackedFragment<kValueDim> rows = packed(output);
    JAX_GQA_UNROLL
    for (int i = 0; i < 2 * rows.kGroups; ++i) {
      if (inverses[i % 2] == 0) rows.words[i] = 0;  // even if another row's value is NaN
    }
    shared_.rows[tile_ % kQueryStages].outputs.write_rows(warp_row_, rows);
    publish_shared_stores();
    shared_.output_written[tile_].arrive_as_warp();
  }

  const Float8Params& params_;
  const Problem& problem_;
  const Mods& mods_;
  ForwardShared& shared_;
  const PingPong<kConsumers> ping_pong_;
  const int index_, warp_row_;

  u32 tile_ = 0, step_ = 0;  // counted over the block's whole life
  SharedOperand<SharedTile<kQueryTile, kHeadDim>::kChunkBytes, false> queries_;
  QueryTerms terms_[2];
  BlockIterator blocks_;
  Range within_bounds_;
  ModMask mod_mask_;
  float2 scales_;  // of the block's keys and values; 0 where the tokens have their own

  BlockSoftmax softmax_;
  Weights weights_;
};

// Eight channels of ones follow each block's values, so P V also sums the weights as they are.
JAX_GQA_INLINE void write_ones(ForwardShared& shared) {
  constexpr u32 kOnes = 0x38383838;
  if (threadIdx.x >= 64) return;
  for (auto& stage : shared.values) {
    stage.unit(kValueDim + threadIdx.x / 8, threadIdx.x % 8) = {kOnes, kOnes, kOnes, kOnes};
  }
  publish_shared_stores();
}

JAX_GQA_INLINE void load_rounded_values(const Float8Params& params, ForwardShared& shared) {
  for_each_block(
      params.forward, shared, [&](u32, const Work& work, const BlockIterator& blocks, u32 step) {
        const int block = params.rounded.flat_block(work.flat_kv_head, blocks.block());
        const TmaAddress from(params.forward.value_map, block, 0, 0, kValueDim, kValueDim);
        auto& values = shared.values[shared.value_pipe.acquire(step)];
        if (elected()) {
          shared.value_pipe.full[step].arrive_expecting(kValueDim * kKeyTile);
          values.load_strip(0, from, shared.value_pipe.full[step]);
        }
        sync_wave();
        if constexpr (kUnderSanitizer)
          shared.value_pipe.full[step].arrive_as_warp();  // see load_values
      });
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    jax_gqa_float8_forward(const __grid_constant__ Float8Params params) {
  ForwardShared& shared = shared_memory<ForwardShared>();
  if (threadIdx.x == 0) shared.init_barriers();
  write_ones(shared);
  publish_barriers();

  const int role = warpgroup();
  if (role == 0) {
    set_registers<kProducerRegisters>();
    const int warp = warp_in_group();
    if (warp == 0) {
      claim_tiles_and_load_queries(params.forward, shared);
    } else if (warp == 1) {
      load_keys(params.forward, shared);
    } else if (warp == 2) {
      load_rounded_values(params, shared);
    } else {
      store_outputs(params.forward, shared);
    }
  } else {
    set_registers<kConsumerRegisters>();
    Float8Consumer(params, shared, role - 1).run();
  }
}

extern "C" __global__ void __launch_bounds__(kHelperThreads)
    jax_gqa_float8_center(const __grid_constant__ Float8Params params) {
  __shared__ SampledKeys samples;
  find_center(params, blockIdx.x, samples);
}

// The grid is [batch, block, keys or values, kv_head], which follows the order in memory.
extern "C" __global__ void __launch_bounds__(kHelperThreads)
    jax_gqa_float8_round(const __grid_constant__ Float8Params params) {
  __shared__ BlockRounder<false>::Magnitudes magnitudes;
  const u32 kv_heads = params.forward.problem.kv_heads, blocks = params.rounded.blocks;
  const u32 kv_head = blockIdx.x % kv_heads, rest = blockIdx.x / kv_heads;
  const u32 block = rest / 2 % blocks, batch = rest / 2 / blocks;
  if (rest % 2) {
    BlockRounder</*kOfValues=*/true>(params, batch, kv_head, block).run(magnitudes);
  } else {
    BlockRounder</*kOfValues=*/false>(params, batch, kv_head, block).run(magnitudes);
  }
}

}  // namespace jax_gqa::sm90
