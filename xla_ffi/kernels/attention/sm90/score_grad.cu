// The gradient of one of ScoreMod's arrays on Hopper: dS, summed over whatever shares an entry.
//
// A block takes one tile of the result and recomputes dS for each head that adds to it. The sum
// stays in registers, so it needs no atomics and no float32 copy, and its order is fixed. Scores
// are transposed, [key, query], as in the backward pass.
#include "../../arch/sm90/wgmma.cuh"
#include "../common/score_grad.cuh"
#include "row_terms.cuh"

namespace jax_gqa::sm90 {

constexpr int kStages = kQueryStages, kConsumerWarps = 8;
static_assert(kKeyTile == 128 && kStages <= 4 && (kQueryBlocks == 1 || !kDropout));
static_assert(!kHasScoreMod && !kHasMaskMod, "the portable kernel serves a user's functions");

// The tiles that a block has claimed, in order. One warp claims, a tile ahead of its own work. It
// cannot get sixteen ahead of the slowest warp, so entries need no release.
class ClaimedTiles {
 public:
  JAX_GQA_INLINE void init() { announced_.init(1); }

  JAX_GQA_INLINE void claim(u32* claimed, u32 index) {
    if (elected()) tiles_[index % kEntries] = atomicAdd(claimed, 1);
    announced_[index].arrive_as_warp();
  }

  JAX_GQA_INLINE u32 wait(u32 index) { return uniform(tiles_[announced_.wait(index)]); }

 private:
  static constexpr int kEntries = 16;

  u32 tiles_[kEntries];
  StageBarriers<kEntries> announced_;
};

// One head's part in a tile of the result. Its blocks of queries share one load of the keys.
struct Step {
  Work work;
  int first_block;
  u32 adding;  // a bit for each block that adds anything
  u32 alike;   // the same, as in SegmentWindow
};

struct ScoreGradShared {
  struct Tiles {
    SharedTile<kKeyTile, kHeadDim> keys;
    SharedTile<kKeyTile, kValueDim> values;
    SharedTile<kQueryTile, kHeadDim> queries[kQueryBlocks];
    SharedTile<kQueryTile, kValueDim> output_grads[kQueryBlocks];
  } tiles[kStages];
  OptionalStages<BackwardDropout, kDropout * kStages> dropout;
  RowTerms terms[kStages][kQueryBlocks];
  Step steps[kStages];
  Pipeline<kStages> pipe;
  ClaimedTiles claimed;
};

constexpr int kStepQueries = kQueryBlocks * kQueryTile;

// A tile of the result. If the result has a single row, all the query tiles add to it.
struct ResultTile {
  u32 slice;
  int key_tile;
  Range query_tiles;  // of kStepQueries
};

// Calls visit(tile) for each tile that this block gets. One warp `claims` them.
template <class Visit>
JAX_GQA_INLINE void for_each_tile(const ScoreGradParams& params, ScoreGradShared& shared,
                                  bool claims, Visit visit) {
  const u32 across = u32(params.problem.keys + kKeyTile - 1) / kKeyTile;
  const u32 down = u32(params.sums.rows + kStepQueries - 1) / kStepQueries;
  const int all_down = u32(params.problem.queries + kStepQueries - 1) / kStepQueries;
  if (claims) shared.claimed.claim(params.claimed, 0);
#pragma unroll 1
  for (u32 index = 0, item; (item = shared.claimed.wait(index)) < params.tiles; ++index) {
    if (claims) shared.claimed.claim(params.claimed, index + 1);
    const int query_tile = item / across % down;
    visit(ResultTile{item / across / down,
                     int(item % across),
                     {query_tile, params.sums.rows == 1 ? all_down : query_tile + 1}});
  }
}

// A whole warp loads what a block needs to know of its queries.
JAX_GQA_INLINE void load_terms(const ScoreGradParams& params, const Work& work, int block,
                               RowTerms& terms) {
  const Problem& problem = params.problem;
  constexpr int kOfLane = kQueryTile / kLanes;
  float row_max[kOfLane], log_sum[kOfLane], delta[kOfLane];
  bool huge = false;
  JAX_GQA_UNROLL
  for (int i = 0; i < kOfLane; ++i) {
    const int query = smaller(block * kQueryTile + kLanes * i + lane(), problem.queries - 1);
    const i64 row = work.sequence(problem).flat_query(work.flat_head, query);
    row_max[i] = __ldg(problem.row_max + row), log_sum[i] = __ldg(problem.log_sum + row);
    delta[i] = __ldg(params.delta + row);
    huge |= RowTerms::needs_shift(row_max[i]);
  }
  huge = any_lane(huge);
  const float rescale = dropout_of(problem, work.flat_kv_head).rescale;
  JAX_GQA_UNROLL
  for (int i = 0; i < kOfLane; ++i) {
    terms.set_weights(kLanes * i + lane(), row_max[i], log_sum[i], huge);
    terms.delta[kLanes * i + lane()] = __fdividef(delta[i], rescale);
  }
  if (elected()) terms.shifted = huge;
}

// A whole warp fills a stage.
JAX_GQA_INLINE void load_step(const ScoreGradParams& params, ScoreGradShared& shared, u32 index,
                              u32 flat_head, int key_tile, int first_block) {
  const Problem& problem = params.problem;
  Step step;
  step.first_block = first_block, step.adding = step.alike = 0;
  Work& work = step.work;
  work.describe(problem, flat_head, key_tile);
  JAX_GQA_UNROLL
  for (int i = 0; i < kQueryBlocks; ++i) {
    const int block = first_block + i;
    if (!uniform(int(work.blocks.contains(block)))) continue;
    const SegmentWindow window =
        kSegments ? work.window_from(problem, block, block) : SegmentWindow{1, 1};
    step.adding |= (window.matching & 1) << i;
    step.alike |= (window.alike & 1) << i;
  }

  const u32 stage = shared.pipe.acquire(index), adding = uniform(step.adding);
  ScoreGradShared::Tiles& tiles = shared.tiles[stage];
  Barrier& full = shared.pipe.full[index];
  const auto load = [&](bool is_needed, auto& tile, const TmaAddress& from) {
    if (!is_needed) return full.arrive_as_warp();
    if (elected()) tile.load(from, full);
    sync_wave();
  };
  load(adding, tiles.keys, work.row_tile(problem, params.key_map));
  load(adding, tiles.values, work.row_tile(problem, params.value_map));
  JAX_GQA_UNROLL
  for (int i = 0; i < kQueryBlocks; ++i) {
    const auto of = [&](const TensorMap& map) {
      return work.column_block(problem, map, first_block + i);
    };
    load(adding >> i & 1, tiles.queries[i], of(params.query_map));
    load(adding >> i & 1, tiles.output_grads[i], of(params.output_grad_map));
  }
  if (elected()) shared.steps[stage] = step;
  JAX_GQA_UNROLL
  for (int i = 0; i < kQueryBlocks; ++i) {
    if (adding >> i & 1) load_terms(params, work, first_block + i, shared.terms[stage][i]);
  }
  if constexpr (kDropout) {
    const DropoutSource source(problem, flat_head);
    if (adding) shared.dropout[stage].draw(source, first_block * kQueryTile, work.first_row);
  }
  full.arrive_as_warp();
}

// Each warp fills one stage of the pipeline.
JAX_GQA_INLINE void produce(const ScoreGradParams& params, ScoreGradShared& shared, int stage) {
  u32 step = 0;
  for_each_tile(params, shared, /*claims=*/stage == 0, [&](const ResultTile& tile) {
    for (u32 turn = 0; turn < params.sharers; ++turn) {
      for (int down = tile.query_tiles.begin; down < tile.query_tiles.end; ++down, ++step) {
        if (step % kStages != stage) continue;
        load_step(params, shared, step, params.sums.sharer(tile.slice, turn), tile.key_tile,
                  down * kQueryBlocks);
      }
    }
  });
}

// A warp's part of the bias under one block of a step.
class HeldBias {
 public:
  JAX_GQA_INLINE void load(const Problem& problem, const Step& step, int i, int warp) {
    BiasInPlace(problem.score_mod.bias, uniform(step.work.bias_slice))
        .visit(values_, step.work.first_row + 16 * warp, uniform(step.first_block + i) * kQueryTile,
               [](float& held, float bias) { held = bias; });
    JAX_GQA_UNROLL
    for (int pair = 0; kPacked && pair < Scores::kValues / 2; ++pair)
      pairs_[pair] = pack<kIsBfloat16>(values_.values[2 * pair], values_.values[2 * pair + 1]);
  }

  // Calls add(score, its bias).
  template <class Add>
  JAX_GQA_INLINE void visit(Scores& scores, Add add) {
    scores.for_each([&](float& score, int group, int half, int odd) {
      if constexpr (!kPacked) return add(score, values_.at(group, half, odd));
      const float2 pair = unpack<kIsBfloat16>(afresh(pairs_[2 * group + half]));
      add(score, odd ? pair.y : pair.x);
    });
  }

 private:
  // Two blocks' floats would spill.
  static constexpr bool kPacked = kQueryBlocks > 1, kIsBfloat16 = kBias == kTypeBfloat16;
  static_assert(!kPacked || bytes_of(kBias) == 2);

  Scores values_;
  u32 pairs_[Scores::kValues / 2];
};

// Adds the `i`th block of a step. `warp` counts through both consumers.
JAX_GQA_INLINE void add_block(const ScoreGradParams& params, ScoreGradShared& shared, u32 stage,
                              int i, int warp, HeldBias& bias, Scores& sums) {
  const Step& step = shared.steps[stage];
  const Work& work = step.work;
  const RowTerms& terms = shared.terms[stage][i];
  const auto& tiles = shared.tiles[stage];
  Scores scores, weight_grads;
  start_product<kHeadDim>(scores, tiles.keys.over_channels(warp / 4 * 64),
                          tiles.queries[i].over_channels());
  start_product<kValueDim>(weight_grads, tiles.values.over_channels(warp / 4 * 64),
                           tiles.output_grads[i].over_channels());
  const int block = uniform(step.first_block) + i;
  const ScoreHooks hooks(params.problem, params.mods, {work, 0, 16 * warp, block}, ModMask{});
  BackwardDropout::Flags flags = {};
  if constexpr (kDropout) flags = shared.dropout[stage].read(16 * warp);

  finish_products<1>(scores);
  hooks.score_mod.cap(scores);
  hooks.add_bias_and_terms(scores, [&](auto add) { bias.visit(scores, add); });
  hooks.mask.apply(scores, BlockFlags{work.blocks_within_bounds(16 * warp).contains(block),
                                      !kSegments || (step.alike >> i & 1)});
  terms.recompute_softmax(scores, hooks.score_mod.unit());
  finish_products<0>(weight_grads);
  terms.centre(weight_grads, flags);
  scores.for_each([&](float& weight, int group, int half, int odd) {
    const float grad =
        ScoreMod::pull_back(weight_grads.at(group, half, odd), params.wanted, hooks.sequence,
                            hooks.head, hooks.tile.index(group, half, odd));
    // A hidden score's dP may be NaN, from padding.
    if (weight != 0)
      sums.at(group, half, odd) += weight * term_of_sum(params.problem, work.flat_kv_head, grad);
  });
}

JAX_GQA_INLINE void write_sums(const ScoreGradParams& params, const ResultTile& tile, int warp,
                               Scores (&sums)[kQueryBlocks]) {
  JAX_GQA_UNROLL
  for (int i = kQueryBlocks - 1; i >= 0; --i) {
    if (i > 0 && params.sums.rows == 1) {
      sums[0].for_each(
          [&](float& sum, int group, int half, int odd) { sum += sums[i].at(group, half, odd); });
      continue;
    }
    write_score_grads(params.problem, params.sums, tile.slice, tile.key_tile * kKeyTile + 16 * warp,
                      tile.query_tiles.begin * kStepQueries + i * kQueryTile, sums[i]);
  }
}

JAX_GQA_INLINE void consume(const ScoreGradParams& params, ScoreGradShared& shared, int warp) {
  u32 step = 0;
  for_each_tile(params, shared, /*claims=*/false, [&](const ResultTile& tile) {
    Scores sums[kQueryBlocks] = {};
    HeldBias biases[kQueryBlocks];
    bool holds_bias = false;
#pragma unroll 1
    for (const u32 end = step + params.sharers * tile.query_tiles.size(); step != end; ++step) {
      const u32 stage = shared.pipe.wait(step), adding = uniform(shared.steps[stage].adding);
      if (kBias && adding && !holds_bias) {  // the heads that share a tile of it read it once
        JAX_GQA_UNROLL
        for (int i = 0; i < kQueryBlocks; ++i)
          biases[i].load(params.problem, shared.steps[stage], i, warp);
        holds_bias = params.sums.rows > 1;
      }
      JAX_GQA_UNROLL
      for (int i = 0; i < kQueryBlocks; ++i) {
        if (adding >> i & 1) add_block(params, shared, stage, i, warp, biases[i], sums[i]);
      }
      shared.pipe.release(step);
    }
    write_sums(params, tile, warp, sums);
  });
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    jax_gqa_score_grad(const __grid_constant__ ScoreGradParams params) {
  ScoreGradShared& shared = shared_memory<ScoreGradShared>();
  if (threadIdx.x == 0) {
    shared.pipe.init(3 + 2 * kQueryBlocks, kConsumerWarps);  // each tile, and the rest
    shared.claimed.init();
  }
  publish_barriers();

  const int role = warpgroup(), warp = warp_in_group();
  if (role == 0) {
    set_registers<kProducerRegisters>();
    if (warp < kStages) produce(params, shared, warp);
  } else {
    set_registers<kConsumerRegisters>();
    consume(params, shared, 4 * (role - 1) + warp);
  }
}

}  // namespace jax_gqa::sm90
