// Tiles of queries that see no key, such as those of a padded batch.
#pragma once

#include "../../arch/math.cuh"
#include "loader.cuh"

namespace jax_gqa::sm90 {

JAX_GQA_INLINE Range rows_of_tile(const Problem& problem, int first_row) {
  return {first_row, smaller(first_row + kQueryTile, problem.queries)};
}

// Empty on its face. Any other empty tile has segment ids that no key shares, or empty states.
JAX_GQA_INLINE bool is_blank(const Problem& problem, u32 flat_kv_head, int tile) {
  const SegmentTable& table = problem.row_segments;
  if (kSegments && table.summaries[i64(flat_kv_head) * table.tiles + tile].highest < 0) return true;
  const Range rows = {tile * kQueryTile, (tile + 1) * kQueryTile};
  return problem.bounds_of(flat_kv_head).keys_of_any(rows).empty();
}

// A whole warp writes the results.
JAX_GQA_INLINE void write_empty_tile(const ForwardParams& params, u32 flat_head, int tile) {
  const Problem& problem = params.problem;
  const Range rows = rows_of_tile(problem, tile * kQueryTile);
  const u32 heads = afresh(problem.kv_heads * problem.group);
  const bool refused = is_refused(problem, flat_head / problem.group);
  fill_rows(params.output, flat_head / heads, flat_head % heads, rows, problem.value_dim,
            refused ? kTwoNans : 0);
  if constexpr (kLowBits) {
    fill_rows(params.low_bits, flat_head / heads, flat_head % heads, rows, problem.value_dim, 0);
  }
  const i64 first = SequenceInfo{problem, int(flat_head / heads)}.flat_query(flat_head, 0);
#pragma unroll 1
  for (int row = rows.begin + lane(); row < rows.end; row += 32) {
    problem.row_max[first + row] = minus_infinity();
    problem.log_sum[first + row] = 0;
    if constexpr (kMaxLogit) params.max_logit[first + row] = minus_infinity();
  }
}

// Blank tiles are claimed apart from the real work, a few at a time. The warp that stores outputs
// writes them while it would wait.
class BlankTiles {
 public:
  // Writes one tile, or looks at some more. False if none is left.
  JAX_GQA_INLINE bool advance(const ForwardParams& params) {
    // Read afresh, or the divisions' constants would stay in registers.
    const u32 heads = afresh(params.schedule.all_parts), all = heads * params.schedule.tiles;
    if (next_ >= all) return false;
    if (next_ == end_) claim(params);
    const u32 own = next_ + lane();
    next_ += first_lane(
        own >= end_ ||
        (own < all &&
         is_blank(params.problem, own % heads / afresh(params.problem.group), own / heads)));
    if (next_ < end_) {
      write_empty_tile(params, next_ % heads, next_ / heads);
      ++next_;
    }
    return true;
  }

 private:
  static constexpr u32 kAtOnce = 4;

  JAX_GQA_INLINE void claim(const ForwardParams& params) {
    if (params.claimed_blanks) {
      next_ = uniform(lane() == 0 ? atomicAdd(params.claimed_blanks, kAtOnce) : 0);
      end_ = next_ + kAtOnce;
    } else {
      next_ = end_ == 0 ? blockIdx.x : gridDim.x;
      end_ = next_ + 1;
    }
  }

  u32 next_ = 0, end_ = 0;  // [tile, head]
};

// Without a tile_order, a section's items start with its last tiles. The warp that has claimed the
// very first moves the count of claims past all that lie beyond the section's longest sequence.
JAX_GQA_INLINE void skip_padding(const ForwardParams& params, u32 flat_head) {
  const Schedule& schedule = params.schedule;
  const auto [first_head, heads] = schedule.section_of(flat_head);
  if (uniform(flat_head - first_head) != 0 || (kHasTiles && params.mods.tile_order)) return;
  u32 longest = 0;
#pragma unroll 1
  for (u32 head = first_head + lane(); head < first_head + heads; head += kLanes) {
    longest = larger(longest, params.problem.bounds_of(head / params.problem.group).queries);
  }
  const u32 real_tiles = (largest_in_warp(longest) + kQueryTile - 1) / kQueryTile;
  const u32 first_real = first_head * schedule.tiles + (schedule.tiles - real_tiles) * heads;
  if (schedule.claimed && elected()) atomicMax(schedule.claimed, first_real);
}

// For a tile that a warp has claimed and found empty.
JAX_GQA_INLINE void pass_over(const ForwardParams& params, const Work& work) {
  if ((kSegments || kHasTiles) &&
      !uniform(int(is_blank(params.problem, work.flat_kv_head, work.tile())))) {
    write_empty_tile(params, work.flat_head, work.tile());
  } else if (!kBatchIsMinor && uniform(work.tile()) == params.schedule.tiles - 1) {
    skip_padding(params, work.flat_head);
  }
}

}  // namespace jax_gqa::sm90
