// Attention over a latent cache on Hopper. docs/internals/latent-kernel.md explains the design.
//
// A CTA owns 64 rows. One warpgroup holds their queries in registers, and turns each block of keys
// into weights. Two others hold half of the output's channels each, and multiply the weights by the
// same block. The tensor cores alternate between Q K^T and the P V of the block before, so that
// every softmax runs beside a P V.
#include "../common/score_mod.cuh"
#include "combine.cuh"
#include "loader.cuh"

namespace jax_gqa::latent {

constexpr int kScoreRegisters = 184, kOutputRegisters = 160;

JAX_GQA_INLINE int own_row(int half) {
  const u32 thread = afresh(thread_index());  // or it is kept in registers that the queries need
  return thread / kLanes % 4 * 16 + thread % kLanes / 4 + 8 * half;
}
JAX_GQA_INLINE int own_quad() { return thread_index() % kWarpgroupThreads / 4; }

// Calls plan(round), and then run(splits), for each round of the CTA's splits.
template <class Plan, class Run>
JAX_GQA_INLINE void for_each_round(Shared& shared, Plan plan, Run run) {
#pragma unroll 1
  for (u32 round = 0;; ++round) {
    plan(round);
    shared.plan_pipe.wait(round);
    run(uniform(shared.split_count));
    if (uniform(shared.split_count) < kRoundSplits) return;
    shared.plan_pipe.release(round);
  }
}

class ScoreWarpgroup {
 public:
  JAX_GQA_INLINE ScoreWarpgroup(const Params& params, Shared& shared)
      : params_(params), shared_(shared) {}

  JAX_GQA_INLINE void run() {
    for_each_round(
        shared_, [&](u32 round) { plan_round(round); },
        [&](int splits) {
#pragma unroll 1
          for (int i = 0; i < splits; ++i) attend(shared_.splits[i]);
        });
  }

 private:
  using Softmax = OnlineSoftmax</*kSumsRounded=*/false>;
  using HalfRows = PackedFragment<kHalfChannels>;
  // 16 channels take 4 registers. The assembler keeps 26 from wgmma, and the scores take 32.
  static constexpr int kHalfSlices = kHalfChannels / 16,
                       kHeldSlices = (kScoreRegisters - 26 - 32) / 4;
  static_assert(kHeldSlices == 2 * kHalfSlices - 1);

  JAX_GQA_INLINE void plan_round(u32 round) {
    if (warp_in_group() != 0) return;
    shared_.plan_pipe.acquire(round);
    StreamKScheduler scheduler = shared_.scheduler;
    int count = 0;
#pragma unroll 1
    for (Split split; count < kRoundSplits && scheduler.next(params_, split); ++count) {
      if (lane() == 0) shared_.splits[count] = split;
    }
    sync_wave();
    if (lane() == 0) shared_.scheduler = scheduler, shared_.split_count = count;
    shared_.plan_pipe.full[round].arrive_as_warp();
  }

  JAX_GQA_INLINE void attend(const Split& split) {
    load_queries(split.rows);
    Softmax softmax;
    const int first = uniform(split.blocks.begin), end = uniform(split.blocks.end);
    const Range full = {uniform(split.full_blocks.begin), uniform(split.full_blocks.end)};
    const ScoreMod score_mod(params_.problem,
                             split.rows.sequence * params_.problem.kv_heads + split.rows.kv_head);
    const bool has_rows = uniform(16 * warp_in_group() < split.rows.count);
#pragma unroll 1
    for (int block = first; block < end; ++block, ++step_) {
      // The last block's P V follows this Q K^T. With few rows, which are bound by memory, it does
      // not wait for these keys.
      const bool keys_are_late = kTeamSize == 1 && !shared_.key_pipe.full.is_complete(step_);
      if (block > first && keys_are_late) pass_turn();
      Scores scores;
      start_scores(scores);
      if (block > first && !keys_are_late) pass_turn();
      finish_products<0>(scores);
      Correction correction = {false};
      if (has_rows) {
        score_mod.cap(scores);
        if (!full.contains(block)) apply_mask(split, block, scores);
        correction = softmax.online_softmax(scores, score_mod.unit());
      }
      write_weights(scores, correction);
    }
    pass_turn();
    send_factors(write_statistics(split, softmax));
  }

  // One half at a time, or the assembler spills.
  JAX_GQA_INLINE void load_queries(const RowTile& tile) {
    const auto line = [&](int half) {
      const Row row(params_, tile, own_row(half));
      return row.is_real() ? row.in(params_.query) : nullptr;
    };
    const Element* const lines[] = {line(0), line(1)};
    const int first_row = 16 * warp_in_group();
    queries_[1] = HalfRows::load(lines, kHalfChannels);
    const auto rope = PackedFragment<kRopeChannels>::load(lines, kValueChannels);
    shared_.query_slice.write_rows(first_row, &queries_[1].words[4 * (kHalfSlices - 1)]);
    shared_.query_rope.write_rows(first_row, 0, rope);
    publish_shared_stores();
    sync_warpgroup(1);
    queries_[0] = HalfRows::load(lines, 0);
    pin(queries_[0]);
  }

  JAX_GQA_INLINE void start_scores(Scores& scores) {
    const KeyBlock& keys = shared_.keys[shared_.key_pipe.wait(step_)];
    begin_group();
    multiply_slice</*kAdd=*/false>(scores, queries_[0], keys.over_channels(), 0);
    JAX_GQA_UNROLL
    for (int slice = 1; slice < kHeldSlices; ++slice) {
      const int half = slice / kHalfSlices;
      multiply_slice<true>(scores, queries_[half], keys.over_channels(half * kHalfChunks),
                           slice % kHalfSlices);
    }
    Wgmma<kKeyTile>::from_shared</*kAdd=*/1, 0, 0>(scores.values, shared_.query_slice.descriptor(),
                                                   keys.over_channels().descriptor(kHeldSlices));
    JAX_GQA_UNROLL
    for (int slice = 0; slice < kRopeChannels / 16; ++slice) {
      multiply_slice<true>(scores, shared_.query_rope.over_channels(),
                           keys.over_channels(kRopeChunk), slice);
    }
    commit_group();
  }

  JAX_GQA_INLINE void apply_mask(const Split& split, int block, Scores& scores) const {
    const int own_key = block * kKeyTile + fragment_column(0);
    JAX_GQA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Range seen = split.bounds.keys_of(Row(params_, split.rows, own_row(half)).token());
      const Range ahead = {seen.begin - own_key, seen.end - own_key};
      scores.for_each([&](float& x, int group, int its_half, int odd) {
        if (its_half == half && !ahead.contains(column_step(group) + odd)) x = minus_infinity();
      });
    }
  }

  JAX_GQA_INLINE void write_weights(const Scores& scores, const Correction& correction) {
    const PackedFragment<kKeyTile> weights = packed(scores);
    sync_warpgroup(1);  // every warp has read the keys that the weights replace
    shared_.keys[step_ % kStages].write_rows(16 * warp_in_group(), kRopeChunk, weights);
    publish_shared_stores();
    send_factors(correction.needed ? float2{correction.factors[0], correction.factors[1]}
                                   : float2{1, 1});
  }

  JAX_GQA_INLINE void send_factors(float2 factors) {
    shared_.factor_pipe.acquire(sent_);
    if (!kUnderSanitizer || leads_quad()) shared_.factors[own_quad()] = factors;  // all are equal
    shared_.factor_pipe.full[sent_++].arrive_as_warp();
  }

  // Returns the rows' normalisers.
  JAX_GQA_INLINE float2 write_statistics(const Split& split, const Softmax& softmax) const {
    const bool is_whole = uniform(split.partials == nullptr);
    float inverses[2];
    JAX_GQA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int index = own_row(half);
      const Row row(params_, split.rows, index);
      const float max = softmax.max(half), sum = softmax.sum(half);
      const RowTotal total = RowTotal::of(max, sum, sum, row.sink());
      inverses[half] = total.inverse;
      const bool writes = row.is_real() & leads_quad();
      if (writes & is_whole) row.write_statistics(total);
      if (writes & !is_whole) split.partials[index].max = max, split.partials[index].sum = sum;
      sync_wave();
    }
    return {inverses[0], inverses[1]};
  }

  // Lets the P V of the step before this one start.
  JAX_GQA_INLINE void pass_turn() { shared_.turns[step_ - 1].arrive_as_warp(); }

  const Params& params_;
  Shared& shared_;
  u32 step_ = 0, sent_ = 0;  // counted over the CTA's whole life
  HalfRows queries_[2];
};

class OutputWarpgroup {
 public:
  JAX_GQA_INLINE OutputWarpgroup(const Params& params, Shared& shared, int half)
      : params_(params),
        shared_(shared),
        loader_(params, shared, 4 * half + warp_in_group()),
        half_(half) {}

  JAX_GQA_INLINE void run() {
    for_each_round(
        shared_, [](u32) {},
        [&](int splits) {
          loader_.start_round(step_);
#pragma unroll 1
          for (int i = 0; i < splits; ++i) {
            if (i + 1 < splits) prefetch_queries(shared_.splits[i + 1].rows);
            attend(shared_.splits[i]);
          }
        });
  }

 private:
  JAX_GQA_INLINE void prefetch_queries(const RowTile& tile) const {
    const Element* line = Row(params_, tile, own_row(half_)).in(params_.query);
    JAX_GQA_UNROLL
    for (int first = 0; first <= kRopeChunk; first += 4) {
      prefetch_to_l2(line + smaller(first + place_in_quad(), kRopeChunk) * kChunkChannels);
    }
  }

  JAX_GQA_INLINE void attend(const Split& split) {
    output_.clear();
#pragma unroll 1
    for (int left = uniform(split.blocks.size()); left > 0; --left, ++step_) {
      const float2 factors = receive_factors();
      if (any_lane(factors.x != 1 || factors.y != 1)) output_.scale_rows({factors.x, factors.y});
      add_values(shared_.keys[step_ % kStages]);
      shared_.key_pipe.empty[step_].arrive_as_warp_in_cluster<kTeamSize>();
      loader_.load_next(step_ + kStages);
    }
    const float2 normalisers = receive_factors();
    write_row(split, 0, normalisers.x);
    write_row(split, 1, normalisers.y);
  }

  JAX_GQA_INLINE float2 receive_factors() {
    shared_.factor_pipe.wait(received_);
    const float2 factors = shared_.factors[own_quad()];
    shared_.factor_pipe.release(received_++);
    return factors;
  }

  JAX_GQA_INLINE void add_values(const KeyBlock& keys) {
    pin(output_);
    shared_.turns.wait(step_);
    start_wgmma_group<kKeyTile, /*kAdd=*/true>(output_, keys.over_channels(kRopeChunk),
                                               keys.over_rows(half_ * kHalfChunks));
    finish_products<0>(output_);
  }

  JAX_GQA_INLINE void write_row(const Split& split, int half, float normaliser) {
    const Row row(params_, split.rows, own_row(half));
    const bool is_real = row.is_real();
    if (uniform(split.partials != nullptr)) {
      float* line = &split.partials[own_row(half)].weighted[half_ * kHalfChannels / 4].x;
      JAX_GQA_UNROLL
      for (int group = 0; group < output_.kGroups; ++group) {
        const float2 pair = {output_.at(group, half, 0), output_.at(group, half, 1)};
        if (is_real) *reinterpret_cast<float2*>(line + fragment_column(group)) = pair;
      }
      return;
    }
    Element* line = row.in(params_.output) + half_ * kHalfChannels + 8 * place_in_quad();
    JAX_GQA_UNROLL
    for (int group = 0; group < output_.kGroups; group += 4) {
      u32 words[4];
      JAX_GQA_UNROLL
      for (int i = 0; i < 4; ++i) {
        words[i] = pack<kBfloat16>(output_.at(group + i, half, 0) * normaliser,
                                   output_.at(group + i, half, 1) * normaliser);
        if (normaliser == 0) words[i] = 0;  // even if another row's value is inf
      }
      quad_transpose(words);
      if (is_real) store_vector(line + 8 * group, words);
    }
  }

  const Params& params_;
  Shared& shared_;
  KeyLoader loader_;
  const int half_;
  u32 step_ = 0, received_ = 0;
  Fragment<kHalfChannels> output_;
};

JAX_GQA_CLUSTER_KERNEL(kThreads, kTeamSize) jax_gqa_latent(JAX_GQA_PARAMS Params params) {
  Shared& shared = shared_memory<Shared>();
  if (wave_index() == 0) {
    const StreamKScheduler scheduler = StreamKScheduler::at_start(params);
    if (lane() == 0) shared.scheduler = scheduler, params.records[block_index()] = {};
  }
  if (thread_index() == kLanes) shared.init_barriers();
  publish_barriers();
  if constexpr (kTeamSize > 1) sync_cluster();

  const int role = warpgroup();
  if (role == 0) {
    set_registers<kScoreRegisters>();
    ScoreWarpgroup(params, shared).run();
  } else {
    set_registers<kOutputRegisters>();
    OutputWarpgroup(params, shared, role - 1).run();
  }
  if constexpr (kTeamSize > 1) sync_cluster();  // the other CTA may still arrive at a barrier
}

}  // namespace jax_gqa::latent
