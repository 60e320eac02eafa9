// The warps of the backward kernel that load tiles, draw masks and make the sums of dQ ready.
#pragma once

#include "../loader.cuh"
#include "shared.cuh"

namespace jax_gqa::sm90 {

// The warp that claims work and loads everything.
class BackwardLoader {
 public:
  JAX_GQA_INLINE BackwardLoader(const BackwardParams& params, BackwardShared& shared)
      : params_(params), problem_(params.problem), shared_(shared), loader_(shared.landed) {}

  JAX_GQA_INLINE void run() {
    const auto write_empty = [&](const Work& work) { write_unseen_keys(work); };
    u32 item = 0;
    for (; shared_.scheduler.claim(problem_, params_.mods, params_.schedule, item, write_empty);
         ++item) {
      const Work& work = shared_.scheduler[item];
      if (elected()) {
        shared_.keys.prefetch(key_rows(params_.key_map, work, first_head_channel()));
        shared_.values.prefetch(key_rows(params_.value_map, work, first_value_channel()));
      }
      const u32 first_step = step_;
      for_each_step(params_, work, [&](const BlockIterator& blocks, int member) {
        load_queries(work, blocks, member);
        // A stage of queries comes free before the keys do.
        if (step_ == first_step) load_keys(work, item);
        if constexpr (kBiasStages > 0) {
          shared_.bias.load(shared_.bias_stages, params_.bias_map, problem_, step_,
                            Work::member_slice(problem_.score_mod.bias, work.bias_slice, member),
                            work.first_row, blocks.block() * kQueryTile);
        }
        // Free keys mean that the last item is done. A free stage of queries means that its step
        // is, but for dQ, which lags.
        additions_.announce_before(params_, step_ == first_step ? step_ : step_ - kQueryStages);
        additions_.expect(work, step_,
                          flat_query_tile(problem_, work.flat_head + member, blocks.block()));
        ++step_;
      });
    }
    if constexpr (kReproducible) {
      shared_.key_pipe.acquire(item);
      additions_.announce_before(params_, step_);
    }
  }

 private:
  JAX_GQA_INLINE void write_unseen_keys(const Work& work) const {
    if (params_.schedule.parts > 1) return;  // the last kernel writes them, from their sums
    const Range rows = {work.first_row, smaller(work.first_row + kKeyTile, problem_.keys)};
    fill_rows(params_.key_grad, work.batch, work.kv_head, rows, problem_.head_dim, 0);
    fill_rows(params_.value_grad, work.batch, work.kv_head, rows, problem_.value_dim, 0);
  }

  JAX_GQA_INLINE TmaAddress key_rows(const TensorMap& map, const Work& work, int channel,
                                     int part = key_part()) const {
    return work.row_tile(problem_, map).moved(part * kOwnKeys, channel);
  }

  JAX_GQA_INLINE void load_keys(const Work& work, u32 item) {
    const int* ids = work.padded_row_ids(problem_);
    shared_.key_pipe.acquire(item);
    Barrier& full = shared_.key_pipe.full[item];
    const auto load = [&](auto& tile, const TensorMap& map, int channel, int part) {
      loader_.load(tile, key_rows(map, work, channel, part), full,
                   ids ? ids + part * kOwnKeys : ids);
    };
    load(shared_.keys, params_.key_map, first_head_channel(), key_part());
    load(shared_.values, params_.value_map, first_value_channel(), key_part());
    if constexpr (kKeyParts > 1) {
      load(shared_.peer[0].keys, params_.key_map, PeerTiles::first_chunk() * kChunkChannels,
           1 - key_part());
    }
  }

  template <class Tile>
  JAX_GQA_INLINE void load_block(Tile& tile, const TmaAddress& from, Barrier& full,
                                 const int* ids) {
    if constexpr (kMulticasts) {
      if (elected()) tile.load_in_pair(from, full, key_part());
      sync_wave();
    } else {
      loader_.load(tile, from, full, ids);
    }
  }

  JAX_GQA_INLINE void load_queries(const Work& work, const BlockIterator& blocks, int member) {
    const auto rows = [&](const TensorMap& map, int channel) {
      return work.column_block(problem_, map, blocks.block(), member).moved(0, channel);
    };
    const auto queries = [&] { return rows(params_.query_map, first_head_channel()); };
    const auto output_grads = [&] { return rows(params_.output_grad_map, first_value_channel()); };
    if (kQueryStages < 3 && key_part() == 0 && elected()) shared_.queries[0].prefetch(queries());
    if (kOutputGradStages < 3 && key_part() == 0 && elected())
      shared_.output_grads[0].prefetch(output_grads());
    const int* ids = blocks.padded_column_ids(problem_, work);
    const u32 flat_tile = flat_query_tile(problem_, work.flat_head + member, blocks.block());

    const u32 stage = shared_.query_pipe.acquire(step_);
    Barrier& full = shared_.query_pipe.full[step_];
    if (elected()) bulk_load(shared_.row_terms[stage], row_terms(params_, flat_tile), full);
    load_block(shared_.queries[stage], queries(), full, ids);
    load_block(shared_.output_grads[shared_.output_grad_pipe.acquire(step_)], output_grads(),
               shared_.output_grad_pipe.full[step_], ids);
  }

  const BackwardParams& params_;
  const Problem& problem_;
  BackwardShared& shared_;
  TileLoader loader_;
  PendingAdditions additions_;
  u32 step_ = 0;
};

JAX_GQA_INLINE void open_sum(const BackwardParams& params, BackwardShared& shared, const Work& work,
                             u32 step, QueryGradTarget target) {
  if constexpr (kClearsOnDemand) ensure_cleared(params, target.flat_tile);
  if (producers_keep_order(work)) target.wait_for_earlier_keys(params, work, 0);
  shared.sum_gate.acquire(step);
  shared.sum_gate.full[step].arrive_as_warp();
}

// For each of its steps, an assistant draws the mask and then makes the sum of dQ ready.
JAX_GQA_INLINE void assist(const BackwardParams& params, BackwardShared& shared, int assistant) {
  const Problem& problem = params.problem;
  for (u32 item = 0, step = 0; shared.scheduler.wait(item); ++item) {
    const Work& work = shared.scheduler[item];
    for_each_step(params, work, [&](const BlockIterator& blocks, int member) {
      if (uniform(step) % kAssistants == assistant) {
        if constexpr (kDropout) {
          const DropoutSource source(problem, work.flat_head + member);
          shared.dropout_pipe.acquire(step);
          shared.dropout[assistant].draw(source, blocks.block() * kQueryTile, work.first_row);
          shared.dropout_pipe.full[step].arrive_as_warp();
        }
        if constexpr (kGatesSums) {
          const u32 flat_tile = flat_query_tile(problem, work.flat_head + member, blocks.block());
          open_sum(params, shared, work, step, {flat_tile, blocks.block()});
        }
      }
      ++step;
    });
  }
}

}  // namespace jax_gqa::sm90
