// Forward mode on Hopper; attention_call.h has the formulas.
//
// As in the forward pass, a persistent CTA works through tiles of queries, and two consumers own 64
// rows each. In its turn a consumer starts a block's S and S', and the last block's products with V
// and V'. It recomputes the weights, from the forward pass's statistics, during the other's turn.
#include "../../arch/sm90/wgmma.cuh"
#include "../common/softmax_tangent.cuh"
#include "loader.cuh"
#include "scores.cuh"
#include "tile_scheduler.cuh"

namespace jax_gqa::sm90 {

// The CTAs of a pair each take half of a tile, and each fetch half of every block for both.
constexpr int kOwnQueries = kQueryTile / kQueryParts;
constexpr int kConsumers = kOwnQueries / 64, kConsumerWarps = 4 * kConsumers;
static_assert(!kPaired || !kSegments, "a CTA clears only the padding that it has loaded");

struct TangentShared {
  template <int kRows, int kChannels, bool kHasOnes = false>
  struct Stage {
    TileAndOnes<SharedTile<kRows, kChannels>, kHasOnes> primal;
    SharedTile<kRows, kChannels> tangent;
  };

  Stage<kOwnQueries, kHeadDim> queries[kQueryStages];
  Stage<kKeyTile, kHeadDim> keys[kKeyStages];
  Stage<kKeyTile, kValueDim, kOnesFollowValues> values[kKeyStages];

  Ones ones;

  TileScheduler scheduler;
  Barrier landed;
  Pipeline<kQueryStages> query_pipe;          // one step for each tile
  Pipeline<kKeyStages> key_pipe, value_pipe;  // one step for each block of keys

  JAX_GQA_INLINE void init_barriers() {
    constexpr int kWriters = 2 + kUnderSanitizer;  // see load_stage
    scheduler.init();
    landed.init(1);
    query_pipe.init(kWriters, kConsumerWarps);
    key_pipe.init(kWriters, kConsumerWarps * kQueryParts);
    value_pipe.init(kWriters, kConsumerWarps * kQueryParts);
  }
};

// A whole warp fills a stage. `place` gives the tile's TmaAddress in a tensor map.
template <bool kMulticasts, class Stage, int kStages, class Place>
JAX_GQA_INLINE void load_stage(TileLoader& loader, Stage (&stages)[kStages],
                               Pipeline<kStages>& pipe, u32 step, const TensorMap& primal,
                               const TensorMap& tangent, Place place,
                               const int* padded_ids = nullptr) {
  Stage& stage = stages[pipe.acquire(step)];
  if constexpr (kMulticasts) {
    if (elected()) {
      stage.primal.load_in_pair(place(primal), pipe.full[step], query_part());
      stage.tangent.load_in_pair(place(tangent), pipe.full[step], 1 - query_part());
    }
    sync_wave();
  } else {
    loader.load(stage.primal, place(primal), pipe.full[step], padded_ids);
    loader.load(stage.tangent, place(tangent), pipe.full[step], padded_ids);
  }
  // racecheck must see every lane arrive somewhere before the Work's entry is used again.
  if constexpr (kUnderSanitizer) pipe.full[step].arrive_as_warp();
}

JAX_GQA_INLINE void write_empty_tile(const TangentParams& params, const Work& work) {
  const Problem& problem = params.problem;
  const Range rows = {work.first_row, smaller(work.first_row + kQueryTile, problem.queries)};
  fill_rows(params.output_tangent, work.batch, work.head, rows, problem.value_dim, 0);
  for (int row = rows.begin + lane(); row < rows.end; row += kLanes) {
    params.lse_tangent[work.sequence(problem).flat_query(work.flat_head, row)] = 0;
  }
}

// The warp that loads keys also claims the tiles, which is late enough to balance the CTAs' loads.
// Only values need their padding zeroed: that of queries and keys ends in hidden scores.
template <bool kOfKeys>
JAX_GQA_INLINE void load_blocks(const TangentParams& params, TangentShared& shared) {
  const Problem& problem = params.problem;
  const auto has_tile = [&](u32 tile) {
    if constexpr (!kOfKeys) return shared.scheduler.wait(tile);
    return shared.scheduler.claim(problem, params.mods, params.schedule, tile,
                                  [&](const Work& work) { write_empty_tile(params, work); });
  };
  TileLoader loader(shared.landed);
  for (u32 tile = 0, step = 0; has_tile(tile); ++tile) {
    const Work& work = shared.scheduler[tile];
    BlockIterator blocks(problem, params.mods, work);
    const auto place = [&](const TensorMap& map) {
      return work.column_block(problem, map, blocks.block());
    };
#pragma unroll 1
    do {
      if constexpr (kOfKeys) {
        load_stage<kPaired>(loader, shared.keys, shared.key_pipe, step++, params.key_map,
                            params.key_tangent_map, place);
      } else {
        load_stage<kPaired>(loader, shared.values, shared.value_pipe, step++, params.value_map,
                            params.value_tangent_map, place,
                            blocks.padded_column_ids(problem, work));
      }
    } while (blocks.advance(problem, params.mods, work));
  }
}

// Also fetches into L2 what the consumers will read of the output.
JAX_GQA_INLINE void load_queries(const TangentParams& params, TangentShared& shared) {
  TileLoader loader(shared.landed);
  for (u32 tile = 0; shared.scheduler.wait(tile); ++tile) {
    const auto place = [&](const TensorMap& map) {
      return shared.scheduler[tile]
          .row_tile(params.problem, map)
          .moved(query_part() * kOwnQueries, 0);
    };
    if (elected()) {
      shared.queries[0].primal.prefetch(place(params.query_map));
      shared.queries[0].primal.prefetch(place(params.query_tangent_map));
      shared.queries[0].primal.prefetch(place(params.output_map));
      shared.queries[0].primal.prefetch(place(params.low_bits_map));
    }
    load_stage<false>(loader, shared.queries, shared.query_pipe, tile, params.query_map,
                      params.query_tangent_map, place);
  }
}

class TangentConsumer {
 public:
  JAX_GQA_INLINE TangentConsumer(const TangentParams& params, TangentShared& shared, int index)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        ping_pong_(index),
        group_row_(64 * index),
        warp_row_(kOwnQueries * query_part() + 64 * index + 16 * warp_in_group()) {}

  JAX_GQA_INLINE void run() {
    for (u32 tile = 0; shared_.scheduler.wait(tile); ++tile) {
      const Work& work = shared_.scheduler[tile];
      enter_tile(work, tile);
      step</*kIsFirst=*/true>(work);
#pragma unroll 1
      while (blocks_.advance(problem_, params_.mods, work)) step</*kIsFirst=*/false>(work);
      if constexpr (!kHoldsAll) shared_.query_pipe.release(tile);
      ping_pong_.wait();
      start_sums();
      ping_pong_.pass();
      write_results(work);
    }
  }

 private:
  // Every instruction on a score holds up the tensor cores, so those sum the rounded P S' too.
  using Softmax = SoftmaxTangent</*kSumsRounded=*/false>;
  using Rows = PackedFragment<kValueDim>;
  using QueryTile = SharedTile<kOwnQueries, kHeadDim>;
  static constexpr bool kHoldsAll = kHeldChannels == 2 * kHeadDim;
  static constexpr int kHeldQueries = smaller(kHeldChannels, kHeadDim);  // two products read them
  // Up to this, a row's maximum folds into its offset, whose rounding lse' does not yet show.
  static constexpr float kLargestFolded = 32;

  JAX_GQA_INLINE void enter_tile(const Work& work, u32 tile) {
    blocks_ = BlockIterator(problem_, params_.mods, work);
    within_bounds_ = work.blocks_within_bounds(warp_row_);
    softmax_ = Softmax(ScoreMod(problem_, work.flat_kv_head).tangent_unit());
    sums_.clear();
    rounded_sums_.clear();
    JAX_GQA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const i64 row = flat_row(work, half);
      const float row_max = __ldg(problem_.row_max + row), log_sum = __ldg(problem_.log_sum + row);
      const bool sees_keys = row_max != minus_infinity();
      shift_[half] = sees_keys && fabsf(row_max) > kLargestFolded ? row_max : 0;
      offset_[half] =
          sees_keys ? fmaf(shift_[half] - row_max, kLog2E, -log_sum * kLog2E) : minus_infinity();
    }
    shifts_ = any_lane(shift_[0] != 0 || shift_[1] != 0);
    const auto& stage = shared_.queries[shared_.query_pipe.wait(tile)];
    queries_.take(stage.primal, group_row_);
    query_tangents_.take(stage.tangent, group_row_);
    if constexpr (kHoldsAll) {
      complete_shared_loads();
      shared_.query_pipe.release(tile);
    }
  }

  JAX_GQA_INLINE i64 flat_row(const Work& work, int half) const {
    const int row = smaller(work.first_row + warp_row_ + fragment_row(half), problem_.queries - 1);
    return work.sequence(problem_).flat_query(work.flat_head, row);
  }

  // Scores, in multiples of `unit`, to the weights that the forward pass gave them.
  JAX_GQA_INLINE void recompute_softmax(Scores& scores, float unit) const {
    if (shifts_) {
      scores.for_each([&](float& x, int, int half, int) { x = __fmul_rn(x, unit) - shift_[half]; });
    }
    const float factor = shifts_ ? kLog2E : unit * kLog2E;
    scores.for_each(
        [&](float& x, int, int half, int) { x = fast_exp2(fmaf(x, factor, offset_[half])); });
  }

  // A step's weights meet their values in the next one.
  template <bool kIsFirst>
  JAX_GQA_INLINE void step(const Work& work) {
    const WarpTile tile = {work, 0, warp_row_, blocks_.block()};
    const ModMask of_mod = ModMask::of(problem_, params_.mods, tile, blocks_.is_unmasked());
    const auto& keys = shared_.keys[shared_.key_pipe.wait(step_)];
    Scores scores, tangents;
    ping_pong_.wait();
    start_product<kHeadDim>(scores, queries_, keys.primal.over_channels());
    start_product<kHeadDim>(tangents, query_tangents_, keys.primal.over_channels());
    start_wgmma_group<kHeadDim, /*kAdd=*/true>(tangents, queries_, keys.tangent.over_channels());
    if constexpr (!kIsFirst) start_sums();
    ping_pong_.pass();

    const ScoreHooks hooks(problem_, params_.mods, tile, of_mod);
    const BlockFlags block = blocks_.flags(within_bounds_);
    finish_products<kIsFirst ? 0 : kOnesFollowValues ? 2 : 3>(scores, tangents);
    shared_.key_pipe.empty[step_].arrive_as_warp_in_cluster<kQueryParts>();
    hooks.score_mod.cap(scores, tangents, params_.score_mod_tangents, work.flat_kv_head);
    hooks.add_bias_and_terms(scores);
    hooks.add_tangents(tangents, params_.score_mod_tangents);
    hooks.user.apply(scores, tangents);
    hooks.mask.apply(scores, block);
    recompute_softmax(scores, hooks.score_mod.unit());
    if constexpr (!kIsFirst) finish_sums();
    softmax_.apply(scores, tangents, kBias || kHasScoreMod || !hooks.mask.is_full(block),
                   /*normalises=*/shifts_, sums_, rounded_sums_);
    weights_ = packed(scores);
    weighted_tangents_ = packed(tangents);
    ++step_;
  }

  JAX_GQA_INLINE void start_sums() {
    const auto& values = shared_.values[shared_.value_pipe.wait(step_ - 1)];
    pin(weights_), pin(sums_);
    if constexpr (kOnesFollowValues) {
      start_adding_product_and_sums(sums_, rounded_sums_, weighted_tangents_,
                                    values.primal.over_rows(), shared_.ones);
    } else {
      start_adding_sums(rounded_sums_, weighted_tangents_, shared_.ones);
      start_wgmma_group<kKeyTile, /*kAdd=*/true>(sums_, weighted_tangents_,
                                                 values.primal.over_rows());
    }
    start_wgmma_group<kKeyTile, /*kAdd=*/true>(sums_, weights_, values.tangent.over_rows());
  }

  JAX_GQA_INLINE void finish_sums() {
    finish_products<0>(sums_, rounded_sums_, weights_, weighted_tangents_);
    shared_.value_pipe.empty[step_ - 1].arrive_as_warp_in_cluster<kQueryParts>();
  }

  // Reads the output while the last products run.
  JAX_GQA_INLINE void write_results(const Work& work) {
    const SequenceInfo sequence = work.sequence(problem_);
    const int first_row = work.first_row + warp_row_, rows = problem_.queries - first_row;
    const auto read = [&](const Strided& array) {
      return Rows::load(sequence.query_row(array, work.head, first_row), array.row_stride, rows,
                        problem_.value_dim);
    };
    const Rows output = read(params_.output), low_bits = read(params_.low_bits);
    const float sink = kSinks ? __ldg(params_.sinks + work.flat_head) : 0;
    const float sink_tangent = kSinks ? __ldg(params_.sink_tangents + work.flat_head) : 0;
    finish_sums();

    Rows results;
    JAX_GQA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const bool sees_keys = offset_[half] != minus_infinity();
      const float sink_weight =
          kSinks ? fast_exp2(fmaf(sink - shift_[half], kLog2E, offset_[half])) : 0;
      const float unit = softmax_.unit(half);
      const float lse_tangent = softmax_.lse_tangent(half, shifts_, sink_weight, sink_tangent);
      const float factor =
          softmax_.factor_of_output(half, rounded_sums_.at(0, half, 0), sink_weight, sink_tangent);
      if (fragment_row(half) < rows && leads_quad()) {
        params_.lse_tangent[flat_row(work, half)] = sees_keys ? lse_tangent : 0;
      }
      JAX_GQA_UNROLL
      for (int group = 0; group < Rows::kGroups; ++group) {
        const float2 precise =
            precise_pair(unpack<kBfloat16>(output.pair(group, half)), low_bits.pair(group, half));
        const u32 pair = pack<kBfloat16>(sums_.at(group, half, 0) * unit - factor * precise.x,
                                         sums_.at(group, half, 1) * unit - factor * precise.y);
        results.pair(group, half) = sees_keys ? pair : 0;
      }
    }
    results.store(sequence.query_row(params_.output_tangent, work.head, first_row),
                  params_.output_tangent.row_stride, rows, problem_.value_dim);
  }

  const TangentParams& params_;
  const Problem& problem_;
  TangentShared& shared_;
  const PingPong<kConsumers> ping_pong_;
  const int group_row_, warp_row_;  // within the CTA's rows, and within the tile

  u32 step_ = 0;  // counted over the CTA's whole life
  HeldRows<QueryTile, kHeldQueries> queries_;
  HeldRows<QueryTile, kHeldChannels - kHeldQueries> query_tangents_;
  BlockIterator blocks_;
  Range within_bounds_;

  float shift_[2], offset_[2];  // of a row's exponents
  bool shifts_;
  Softmax softmax_;
  PackedFragment<kKeyTile> weights_, weighted_tangents_;
  Fragment<kValueDim> sums_;
  RowSums rounded_sums_;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1) JAX_GQA_PAIR_DIMS
    jax_gqa_tangent(const __grid_constant__ TangentParams params) {
  TangentShared& shared = shared_memory<TangentShared>();
  if (threadIdx.x == 0) shared.init_barriers();
  shared.ones.fill_as_block();
  for (auto& stage : shared.values) stage.primal.fill_ones_as_block();
  publish_barriers();
  if constexpr (kPaired) sync_cluster();

  const int role = warpgroup(), warp = warp_in_group();
  if (role == 0) {
    set_registers<kProducerRegisters>();
    if (warp == 0) {
      load_blocks</*kOfKeys=*/true>(params, shared);
    } else if (warp == 1) {
      load_blocks</*kOfKeys=*/false>(params, shared);
    } else if (warp == 2) {
      load_queries(params, shared);
    }
  } else {
    set_registers<kConsumerRegisters>();
    TangentConsumer(params, shared, role - 1).run();
  }
  if constexpr (kPaired) sync_cluster();  // the peer may still arrive at a barrier
}

}  // namespace jax_gqa::sm90
