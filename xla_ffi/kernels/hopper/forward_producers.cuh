// The warps of the forward kernel that move data and draw masks. All walk a tile's blocks of keys
// from the last to the first.
#pragma once

#include "forward_shared.cuh"
#include "scores.cuh"

namespace jax_gqa {

JAX_GQA_INLINE Work describe_query_tile(const ForwardParams& params, u32 flat_head, u32 rank) {
  const Problem& problem = params.problem;
  const u32 flat_kv_head = flat_head / problem.group;
  Work work;
  work.batch = flat_kv_head / problem.kv_heads;
  work.kv_head = flat_kv_head % problem.kv_heads;
  work.head = flat_head - work.batch * problem.kv_heads * problem.group;
  work.first_row = (params.schedule.tiles - 1 - rank) * kQueryTile;
  work.bounds = bounds_of(problem, flat_kv_head);
  work.blocks = work.bounds.keys_of_any({work.first_row, work.first_row + kQueryTile})
                    .blocks_touched(kKeyTile);
  return work;
}

JAX_GQA_INLINE void write_tile_without_keys(const ForwardParams& params, const Work& work) {
  const Problem& problem = params.problem;
  const Range rows = {work.first_row, smaller(work.first_row + kQueryTile, problem.queries)};
  write_zero_rows(params.output, work.batch, work.head, rows, problem.value_dim);
  const i64 first = work.flat_head(problem) * problem.queries;
#pragma unroll 1
  for (int row = rows.begin + lane(); row < rows.end; row += 32) {
    problem.row_max[first + row] = minus_infinity();
    problem.log_sum[first + row] = 0;
  }
}

JAX_GQA_INLINE void claim_tiles_and_load_queries(const ForwardParams& params,
                                                 ForwardShared& shared) {
  const auto describe = [&](u32 head, u32 rank) { return describe_query_tile(params, head, rank); };
  const auto write_empty = [&](const Work& work) { write_tile_without_keys(params, work); };
  for (u32 tile = 0; claim_work(params.schedule, shared.work, tile, describe, write_empty);
       ++tile) {
    if (elected()) {
      const Work& work = shared.work[tile];
      const RowAddress from(params.query_map, work.batch, work.head, work.first_row,
                            work.bounds.queries, params.problem.queries);
      if constexpr (kQueryStages < 3) shared.rows[0].queries.prefetch(from);
      auto& queries = shared.rows[shared.row_pipe.acquire(tile)].queries;
      shared.row_pipe.full[tile].arrive_expecting(sizeof(queries));
      queries.load(from, shared.row_pipe.full[tile]);
    }
    __syncwarp();
    shared.time_to_claim.wait(tile);
  }
}

// Loads the keys, or the values, of every tile. Calls on_block(the tile's blocks, block) first.
template <class Tile, class OnBlock>
JAX_GQA_INLINE void load_blocks(const ForwardParams& params, ForwardShared& shared,
                                const TensorMap& map, Tile (&stages)[kKeyStages],
                                Pipeline<kKeyStages>& pipe, OnBlock on_block) {
  for (u32 tile = 0, step = 0; shared.work.wait(tile); ++tile) {
    const Work work = shared.work[tile];
    const Range blocks = {uniform(work.blocks.begin), uniform(work.blocks.end)};
#pragma unroll 1
    for (int block = blocks.end - 1; block >= blocks.begin; --block, ++step) {
      on_block(blocks, block);
      Tile& stage = stages[pipe.acquire(step)];
      if (elected()) {
        pipe.full[step].arrive_expecting(sizeof(Tile));
        stage.load({map, work.batch, work.kv_head, block * kKeyTile, work.bounds.keys,
                    params.problem.keys},
                   pipe.full[step]);
      }
      __syncwarp();
    }
  }
}

JAX_GQA_INLINE void load_keys(const ForwardParams& params, ForwardShared& shared) {
  // Claiming late balances the blocks' loads; this is early enough to hide the claim's latency.
  constexpr int kBlocksAhead = 1;
  load_blocks(params, shared, params.key_map, shared.keys, shared.key_pipe,
              [&](Range blocks, int block) {
                if (block == smaller(blocks.begin + kBlocksAhead, blocks.end - 1)) {
                  shared.time_to_claim.arrive_as_warp();
                }
              });
}

JAX_GQA_INLINE void load_values(const ForwardParams& params, ForwardShared& shared) {
  load_blocks(params, shared, params.value_map, shared.values, shared.value_pipe,
              [](Range, int) {});
}

JAX_GQA_INLINE void store_outputs(const ForwardParams& params, ForwardShared& shared) {
  const int rows = params.problem.queries;
  for (u32 tile = 0; shared.work.wait(tile); ++tile) {
    const Work& work = shared.work[tile];
    const auto& outputs = shared.rows[shared.output_written.wait(tile)].outputs;
    if (elected()) {
      outputs.store({params.output_map, work.batch, work.head, work.first_row, rows, rows});
      wait_for_stores_to_leave<0>();
    }
    shared.row_pipe.release(tile);
  }
}

JAX_GQA_INLINE void draw_masks(const Problem& problem, ForwardShared& shared) {
  const int warp = warp_in_group();
  for (u32 tile = 0, step = 0; shared.work.wait(tile); ++tile) {
    const Work& work = shared.work[tile];
    const MaskSource source(problem, work.flat_head(problem));
    const int first_row = uniform(work.first_row), first_block = uniform(work.blocks.begin);
#pragma unroll 1
    for (int block = uniform(work.blocks.end) - 1; block >= first_block; --block, ++step) {
      ForwardMask& mask = shared.masks[shared.mask_pipe.acquire(step)];
      mask.draw(source, warp, first_row, block * kKeyTile);
      shared.mask_pipe.full[step].arrive_as_warp();
    }
  }
}

}  // namespace jax_gqa
