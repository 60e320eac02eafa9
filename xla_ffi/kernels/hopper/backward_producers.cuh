// The warps of the backward kernel that load tiles and draw masks.
#pragma once

#include "backward_shared.cuh"

namespace jax_gqa {

JAX_GQA_INLINE Work describe_key_tile(const Problem& problem, u32 flat_kv_head, u32 rank) {
  Work work;
  work.batch = flat_kv_head / problem.kv_heads;
  work.kv_head = flat_kv_head % problem.kv_heads;
  work.head = work.kv_head * problem.group;
  work.first_row = rank * kKeyTile;
  work.bounds = bounds_of(problem, flat_kv_head).transposed();
  work.blocks = work.bounds.keys_of_any({work.first_row, work.first_row + kKeyTile})
                    .blocks_touched(kQueryTile);
  return work;
}

JAX_GQA_INLINE void write_unseen_keys(const BackwardParams& params, const Work& work) {
  const Problem& problem = params.problem;
  const Range rows = {work.first_row, smaller(work.first_row + kKeyTile, problem.keys)};
  write_zero_rows(params.key_grad, work.batch, work.kv_head, rows, problem.head_dim);
  write_zero_rows(params.value_grad, work.batch, work.kv_head, rows, problem.value_dim);
}

JAX_GQA_INLINE RowAddress key_rows(const TensorMap& map, const Problem& problem, const Work& work) {
  return {map, work.batch, work.kv_head, work.first_row, work.bounds.queries, problem.keys};
}

JAX_GQA_INLINE void load_keys_and_values(const BackwardParams& params, BackwardShared& shared,
                                         u32 item) {
  auto& stage = shared.key_stages[shared.key_pipe.acquire(item)];
  Barrier& full = shared.key_pipe.full[item];
  full.arrive_expecting(sizeof(stage));
  stage.keys.load(key_rows(params.key_map, params.problem, shared.work[item]), full);
  stage.values.load(key_rows(params.value_map, params.problem, shared.work[item]), full);
}

JAX_GQA_INLINE void load_queries(const BackwardParams& params, BackwardShared& shared, u32 step,
                                 const Work& work, int tile, int member) {
  const Problem& problem = params.problem;
  const auto rows = [&](const TensorMap& map) {
    return RowAddress(map, work.batch, work.head + member, tile * kQueryTile, work.bounds.keys,
                      problem.queries);
  };
  const u32 stage = shared.query_pipe.acquire(step);
  Barrier& queries_full = shared.query_pipe.full[step];
  queries_full.arrive_expecting(sizeof(shared.queries[0]) + sizeof(RowTerms));
  shared.queries[stage].load(rows(params.query_map), queries_full);
  const u32 flat_tile = flat_query_tile(problem, work.flat_head(problem) + member, tile);
  load_record(shared.row_terms[stage], row_terms(params, flat_tile), queries_full);

  // With fewer stages, dO has less time to arrive than Q.
  if constexpr (kOutputGradStages < 3)
    shared.output_grads[0].prefetch(rows(params.output_grad_map));
  auto& output_grads = shared.output_grads[shared.output_grad_pipe.acquire(step)];
  shared.output_grad_pipe.full[step].arrive_expecting(sizeof(output_grads));
  output_grads.load(rows(params.output_grad_map), shared.output_grad_pipe.full[step]);
}

JAX_GQA_INLINE void claim_work_and_load(const BackwardParams& params, BackwardShared& shared) {
  const Problem& problem = params.problem;
  const auto describe = [&](u32 head, u32 rank) { return describe_key_tile(problem, head, rank); };
  const auto write_empty = [&](const Work& work) { write_unseen_keys(params, work); };
  u32 step = 0;
  for (u32 item = 0; claim_work(params.schedule, shared.work, item, describe, write_empty);
       ++item) {
    const Work& work = shared.work[item];
    if (kKeyStages == 1 && elected()) {
      shared.key_stages[0].keys.prefetch(key_rows(params.key_map, problem, work));
      shared.key_stages[0].values.prefetch(key_rows(params.value_map, problem, work));
    }
    const u32 first_step = step;
    for_each_step(work, problem, [&](int tile, int member) {
      if (elected()) {
        // A query stage comes free before the only key stage does.
        if (kKeyStages > 1 && step == first_step) load_keys_and_values(params, shared, item);
        load_queries(params, shared, step, work, tile, member);
        if (kKeyStages == 1 && step == first_step) load_keys_and_values(params, shared, item);
      }
      __syncwarp();
      ++step;
    });
  }
}

// Each of three warps fills one stage of the ring, so it draws every third step's mask.
JAX_GQA_INLINE void draw_masks(const Problem& problem, BackwardShared& shared, int stage) {
  static_assert(kMaskStages == 3);
  for (u32 item = 0, step = 0; shared.work.wait(item); ++item) {
    const Work work = shared.work[item];
    for_each_step(work, problem, [&](int tile, int member) {
      if (step % kMaskStages == stage) {
        const MaskSource source(problem, work.flat_head(problem) + member);
        shared.mask_pipe.acquire(step);
        shared.masks[stage].draw(source, tile * kQueryTile, work.first_row);
        shared.mask_pipe.full[step].arrive_as_warp();
      }
      ++step;
    });
  }
}

}  // namespace jax_gqa
