// The forward kernel's shared memory, and the warps that fill it and store its outputs.
#pragma once

#include "../../arch/sm90/wgmma.cuh"
#include "bias.cuh"
#include "dequantize.cuh"
#include "dropout.cuh"
#include "forward_empty_tiles.cuh"
#include "forward_splits.cuh"

namespace jax_gqa::sm90 {

constexpr int kConsumers = kQueryTile / 64;  // warpgroups
constexpr int kConsumerWarps = 4 * kConsumers;

// Where registers hold all of the next tile's queries, low bits leave through their buffer.
constexpr bool kStagesLowBits =
    kLowBits && kHeldChannels == kHeadDim && kQueryStages > 1 && !kSplitsKeys;

struct QuantizedBytes {
  QuantizedTile<kHeadDim>::Bytes keys;
  QuantizedTile<kValueDim>::Bytes values;
};

// For float8.cu an element is two bytes, and the values are transposed, with eight more channels.
using ValueTile =
    SharedTile<kFloat8 ? kValueDim + 8 : kKeyTile, kFloat8 ? kKeyTile / 2 : kValueDim>;
using PartialScores = PairSums<kKeyTile, kPairSlots>;

struct ForwardShared {
  // A tile's output leaves through the buffer that held its queries.
  union {
    SharedTile<kQueryTile, kHeadDim> queries;
    SharedTile<kQueryTile, kValueDim> outputs;
  } rows[kQueryStages];
  SharedTile<kKeyTile, kFloat8 ? kHeadDim / 2 : kHeadDim> keys[kKeyStages];
  TileAndOnes<ValueTile, kOnesFollowValues> values[kKeyStages];
  union {  // no kernel has two of these, and an empty member would cost the next its alignment
    BiasTiles::Stages bias_stages;
    QuantizedBytes bytes;
    OptionalStages<PartialScores::Slots, kPaired> partial_scores;
  };
  OptionalStages<ForwardDropout, kDropout * kDropoutStages> dropout;

  TileScheduler scheduler;
  Barrier time_to_claim, values_landed;
  Pipeline<kQueryStages> row_pipe;  // one step for each tile
  StageBarriers<kQueryStages> output_written;
  Pipeline<kKeyStages> key_pipe, value_pipe;  // one step for each block of keys
  Pipeline<kDropoutStages> dropout_pipe;
  BiasTiles bias;
  OptionalStages<QuantizedTile<kHeadDim>, kByteCache> quantized_keys;
  OptionalStages<QuantizedTile<kValueDim>, kByteCache> quantized_values;
  OptionalStages<PartialScores, kPaired> pair_sums;
  OptionalStages<Ones, kLowBits> ones;  // at a higher address than the values

  JAX_GQA_INLINE auto& low_bits(u32 tile) { return rows[(tile + 1) % kQueryStages].outputs; }

  JAX_GQA_INLINE void init_barriers() {
    scheduler.init();
    time_to_claim.init(1);
    values_landed.init(1);
    bias.init();
    row_pipe.init(1, kSplitsKeys ? kConsumerWarps : 1);
    output_written.init(kConsumerWarps);
    key_pipe.init(kByteCache ? kDequantizingWarps : 1, kConsumerWarps);
    // For the sanitizer's arrival, see load_values.
    value_pipe.init(kByteCache ? kDequantizingWarps : 1 + kUnderSanitizer, kConsumerWarps);
    if constexpr (kByteCache) quantized_keys[0].init(), quantized_values[0].init();
    dropout_pipe.init(ForwardDropout::kDrawingWarps, kConsumerWarps);
    if constexpr (kPaired) pair_sums[0].init();
  }

  // The whole block zeroes the rows that a tile's heads leave over, which no load ever fills.
  JAX_GQA_INLINE void clear_spare_rows() {
    if (threadIdx.x < kPackedHeads * kRowTokens || threadIdx.x >= kQueryTile) return;
    for (auto& stage : rows) stage.queries.clear_row(threadIdx.x);
    publish_shared_stores();
  }
};

JAX_GQA_INLINE bool claim_tile(const ForwardParams& params, ForwardShared& shared, u32 tile) {
  if constexpr (kSplitsKeys) {
    return shared.scheduler.announce(tile, claim_split(params, shared.scheduler[tile]));
  } else {
    const auto on_empty = [&](const Work& work) { pass_over(params, work); };
    return shared.scheduler.claim(params.problem, params.mods, params.schedule, tile, on_empty);
  }
}

JAX_GQA_INLINE void claim_tiles_and_load_queries(const ForwardParams& params,
                                                 ForwardShared& shared) {
  for (u32 tile = 0; claim_tile(params, shared, tile); ++tile) {
    if (elected()) {
      const Work& work = shared.scheduler[tile];
      const TmaAddress from =
          work.row_tile(params.problem, params.query_map).moved(0, first_head_channel());
      if constexpr (kQueryStages < 3) shared.rows[0].queries.prefetch(from);
      auto& queries = shared.rows[shared.row_pipe.acquire(tile)].queries;
      Barrier& full = shared.row_pipe.full[tile];
      full.arrive_expecting(sizeof(queries) / kQueryTile * kPackedHeads * kRowTokens);
      queries.load_strip(0, from, full);
    }
    sync_wave();
    shared.time_to_claim.wait(tile);
  }
}

// Calls visit(tile, work, blocks, step) for each block of keys of each tile.
template <class Visit>
JAX_GQA_INLINE void for_each_block(const ForwardParams& params, ForwardShared& shared,
                                   Visit visit) {
  for (u32 tile = 0, step = 0; shared.scheduler.wait(tile); ++tile) {
    const Work& work = shared.scheduler[tile];
    BlockIterator blocks(params.problem, params.mods, work);
#pragma unroll 1
    do {
      visit(tile, work, blocks, step++);
    } while (blocks.advance(params.problem, params.mods, work));
  }
}

JAX_GQA_INLINE void load_keys(const ForwardParams& params, ForwardShared& shared) {
  const Problem& problem = params.problem;
  u32 claims = 0;
  for_each_block(
      params, shared, [&](u32 tile, const Work& work, const BlockIterator& blocks, u32 step) {
        // Claiming late balances the blocks' loads. This still hides the claim's latency.
        if (claims == tile && blocks.most_blocks_left() <= (kSplitsKeys ? 2 : 1)) {
          shared.time_to_claim.arrive_as_warp();
          ++claims;
        }
        if constexpr (kByteCache) {
          return shared.quantized_keys[0].load(shared.bytes.keys, params, params.key_map,
                                               params.key_scales, work, blocks.block() * kKeyTile,
                                               step);
        } else if constexpr (kCached) {
          return load_from_cache(params, params.key_map, work, blocks.block() * kKeyTile,
                                 shared.keys, shared.key_pipe, step, shared.key_pipe.full[step]);
        }
        const TmaAddress from = work.column_block(problem, params.key_map, blocks.block())
                                    .moved(0, first_head_channel());
        auto& keys = shared.keys[shared.key_pipe.acquire(step)];
        const bool read_once = work.reads_once();
        if (elected()) keys.load(from, shared.key_pipe.full[step], read_once);
        sync_wave();
        if constexpr (kBiasStages > 0) {
          shared.bias.load(shared.bias_stages, params.bias_map, problem, step, work.bias_slice,
                           work.first_row, blocks.block() * kKeyTile);
        }
      });
}

// Only values need their padding zeroed: that of queries and keys ends in hidden scores.
JAX_GQA_INLINE void load_values(const ForwardParams& params, ForwardShared& shared) {
  const Problem& problem = params.problem;
  TileLoader loader(shared.values_landed);
  for_each_block(params, shared, [&](u32, const Work& work, const BlockIterator& blocks, u32 step) {
    if constexpr (kByteCache) {
      return shared.quantized_values[0].load(shared.bytes.values, params, params.value_map,
                                             params.value_scales, work, blocks.block() * kKeyTile,
                                             step);
    } else if constexpr (kCached) {
      // Before the window, a circular cache may hold tokens that were dropped.
      const int first_key = blocks.block() * kKeyTile;
      const int stale = kCircular ? uniform(work.bounds.low) - first_key : 0;
      Barrier& full = shared.value_pipe.full[step];
      load_from_cache(params, params.value_map, work, first_key, shared.values, shared.value_pipe,
                      step, stale > 0 ? shared.values_landed : full);
      if (stale > 0) {
        loader.clear_rows(shared.values[step % kKeyStages], full,
                          [&](int row) { return row < stale; });
      }
    } else {
      const TmaAddress from = work.column_block(problem, params.value_map, blocks.block())
                                  .moved(0, first_value_channel());
      loader.load(shared.values[shared.value_pipe.acquire(step)], from,
                  shared.value_pipe.full[step], blocks.padded_column_ids(problem, work),
                  work.reads_once());
    }
    // racecheck must see every lane arrive somewhere before the Work's entry is used again.
    if constexpr (kUnderSanitizer) shared.value_pipe.full[step].arrive_as_warp();
  });
}

// In the order in which the consumers take them: a step's keys, and then the last step's values.
JAX_GQA_INLINE void dequantize_blocks(const ForwardParams& params, ForwardShared& shared) {
  const auto values_of = [&](u32 step) {
    shared.quantized_values[0].dequantize(shared.bytes.values, shared.values, shared.value_pipe,
                                          step);
  };
  u32 steps = 0;
  for_each_block(params, shared, [&](u32, const Work&, const BlockIterator&, u32 step) {
    shared.quantized_keys[0].dequantize(shared.bytes.keys, shared.keys, shared.key_pipe, step);
    if (steps++ > 0) values_of(step - 1);
  });
  if (steps > 0) values_of(steps - 1);
}

JAX_GQA_INLINE void store_outputs(const ForwardParams& params, ForwardShared& shared) {
  const int rows = params.problem.queries;
  BlankTiles blanks;
  for (u32 tile = 0;; ++tile) {
    const bool more = shared.scheduler.wait(tile);
#pragma unroll 1
    while (!(more && shared.output_written.is_complete(tile)) && blanks.advance(params)) {
    }
    if (!more) return;
    const Work& work = shared.scheduler[tile];
    const auto& outputs = shared.rows[shared.output_written.wait(tile)].outputs;
    if constexpr (kUnderSanitizer) {  // initcheck does not see TMA's stores
      const auto fill = [&](Strided array) {
        array.data = static_cast<Element*>(array.data) + first_value_channel();
        fill_rows(array, work.batch, work.head, rows_of_tile(params.problem, work.first_row),
                  smaller(params.problem.value_dim - first_value_channel(), kValueDim), kTwoNans);
      };
      fill(params.output);
      if (kStagesLowBits) fill(params.low_bits);
      complete_global_stores();
      sync_wave();
    }
    if (elected()) {
      const auto in = [&](const TensorMap& map) {
        return TmaAddress(map, work.batch, work.head, work.first_row, rows, rows,
                          first_value_channel());
      };
      outputs.store(in(params.output_map));
      if constexpr (kStagesLowBits) shared.low_bits(tile).store(in(params.low_bits_map));
      wait_for_stores_to_leave<0>();
    }
    shared.row_pipe.release(tile);
  }
}

JAX_GQA_INLINE void draw_dropout(const ForwardParams& params, ForwardShared& shared) {
  const Problem& problem = params.problem;
  const int warp = warp_in_group();
  for (u32 tile = 0, step = 0; shared.scheduler.wait(tile); ++tile) {
    const Work& work = shared.scheduler[tile];
    const DropoutSource source(problem, work.flat_head);
    const int first_row = uniform(work.first_row);
    BlockIterator blocks(problem, params.mods, work);
#pragma unroll 1
    do {
      ForwardDropout& mask = shared.dropout[shared.dropout_pipe.acquire(step)];
      mask.draw(source, warp, first_row, blocks.block() * kKeyTile);
      shared.dropout_pipe.full[step++].arrive_as_warp();
    } while (blocks.advance(problem, params.mods, work));
  }
}

}  // namespace jax_gqa::sm90
