// The results of tiles of queries that see no key.
#pragma once

#include "../common/math.cuh"
#include "scheduler.cuh"

namespace jax_gqa {

JAX_GQA_INLINE Range rows_of_tile(const Problem& problem, int first_row) {
  return {first_row, smaller(first_row + kQueryTile, problem.queries)};
}

// Belongs to the warp that claims tiles. It writes these once it has found the consumers some work.
class EmptyTiles {
 public:
  JAX_GQA_INLINE explicit EmptyTiles(const ForwardParams& params) : params_(params) {}

  JAX_GQA_INLINE void put_off(const Work& work) {
    if (!kHasRegisters) return write(work.flat_head, work.batch, work.head, work.first_row);
    const int holder = first_lane(held_ == kNone);
    if (lane() == holder) held_ = work.flat_head * params_.schedule.tiles + work.tile();
    if (holder == kLanes - 1) write_all();
  }

  JAX_GQA_INLINE void write_all() {
#pragma unroll 1
    for (int holder; kHasRegisters && (holder = first_lane(held_ != kNone)) < kLanes;) {
      // Read afresh, or the divisions' constants would stay in registers.
      const u32 tiles = afresh(params_.schedule.tiles);
      const u32 heads = afresh(params_.problem.kv_heads * params_.problem.group);
      const u32 flat_tile = shuffle(held_, holder), flat_head = flat_tile / tiles;
      write(flat_head, flat_head / heads, flat_head % heads, flat_tile % tiles * kQueryTile);
      if (lane() == holder) held_ = kNone;
    }
  }

 private:
  static constexpr bool kHasRegisters = kProducerRegisters >= 32;
  static constexpr u32 kNone = ~0u;

  JAX_GQA_INLINE void write(u32 flat_head, int batch, int head, int first_row) const {
    const Problem& problem = params_.problem;
    const Range rows = rows_of_tile(problem, first_row);
    const bool refused = kCached && problem.bounds[flat_head / problem.group].queries == kRefused;
    fill_rows(params_.output, batch, head, rows, problem.value_dim, refused ? kTwoNans : 0);
    const i64 first = i64(flat_head) * problem.queries;
#pragma unroll 1
    for (int row = rows.begin + lane(); row < rows.end; row += 32) {
      problem.row_max[first + row] = minus_infinity();
      problem.log_sum[first + row] = 0;
    }
  }

  const ForwardParams& params_;
  u32 held_ = kNone;  // each lane holds one tile, counted through all heads
};

}  // namespace jax_gqa
