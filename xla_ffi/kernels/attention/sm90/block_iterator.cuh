// An item of work, and the blocks that it visits. Blocks that the bounds hide, that share no
// segment with its rows, or whose state is empty, are skipped.
#pragma once

#include "../../arch/sm90/tma.cuh"
#include "../common/block_info.cuh"
#include "../common/sequence_info.cuh"
#include "params.h"

namespace jax_gqa::sm90 {

JAX_GQA_INLINE SegmentSummary load_summary(const SegmentSummary* summary) {
  const int4 words = __ldg(reinterpret_cast<const int4*>(summary));
  return {words.x, words.y, u32(words.z), words.w};
}

// Bit i describes the ith of up to 32 tiles, counting down, as one tile of the other side sees it.
struct SegmentWindow {
  u32 matching;
  u32 alike;   // both tiles hold one and the same id throughout
  u32 padded;  // the ith tile holds padding

  // A whole warp compares `own` with others[top], others[top - 1], ... down to others[bottom].
  JAX_GQA_INLINE static SegmentWindow look(const SegmentSummary* own, const SegmentSummary* others,
                                           int top, int bottom) {
    const int index = top - lane();
    const SegmentSummary a = load_summary(own), b = load_summary(others + larger(index, bottom));
    return {ballot(index >= bottom && may_match(a, b)), ballot(all_match(a, b)),
            ballot(b.has_padding)};
  }
};

// The highest of `tiles` that may match `own`, or -1.
JAX_GQA_INLINE int last_match(const SegmentSummary* own, const SegmentSummary* others,
                              Range tiles) {
  for (int top = tiles.end - 1; top >= tiles.begin; top -= 32) {
    const u32 matching = SegmentWindow::look(own, others, top, tiles.begin).matching;
    if (matching) return top + 1 - __ffs(matching);
  }
  return -1;
}

// The shortest range that holds all of `tiles` that may match `own`.
JAX_GQA_INLINE Range span_of_matches(const SegmentSummary* own, const SegmentSummary* others,
                                     Range tiles) {
  const SegmentSummary summary = load_summary(own);
  int first = tiles.end, end = 0;
#pragma unroll 2
  for (int tile = tiles.begin + lane(); tile < tiles.end; tile += 32) {
    if (may_match(summary, load_summary(others + tile))) {
      first = smaller(first, tile);
      end = tile + 1;
    }
  }
  return {smallest_in_warp(first), largest_in_warp(end)};
}

// A tile has this many rows of each of its heads, which is one head unless the kernel kSplitsKeys.
constexpr int kRowTokens = kRowTile / kPackedHeads;

// A tile of rows, and the blocks of columns that it sees.
struct alignas(16) Work {
  Bounds bounds;  // with rows in the place of queries
  Range blocks;
  int first_row;
  int batch;
  int kv_head;
  int head;
  union {
    int members;  // backward: its query heads, from `head` on
    u32 splits;   // forward: among which the tile's keys are divided
  };
  u32 flat_kv_head, flat_head;
  u32 bias_slice, mask_slice;
  SegmentWindow window;  // from the last block down; unused with kHasTiles
  bool rows_padded;      // by negative segment ids
  bool read_once;        // with kSplitsKeys: no other item has these keys
  bool rising;           // the order of the backward pass's steps; see StepIterator
  union {
    int interleaved_heads;  // backward: at each block, or 0 to finish a head first
    u32 first_partial;      // forward: of this split
  };

  JAX_GQA_INLINE void describe(const Problem& problem, u32 first_head, int tile) {
    const u32 flat_kv = first_head / problem.group, batch_index = flat_kv / problem.kv_heads;
    const SequenceInfo own = {problem, int(batch_index)};
    const Bounds row_bounds = by_row(own.confined(problem.bounds_of(flat_kv)));
    flat_head = first_head;
    flat_kv_head = flat_kv;
    batch = batch_index;
    kv_head = flat_kv - batch_index * problem.kv_heads;
    head = first_head - batch_index * problem.kv_heads * problem.group;
    first_row = tile * kRowTokens;
    if constexpr (kBias) bias_slice = problem.score_mod.bias.slice_of(first_head);
    if constexpr (kMask) mask_slice = problem.mask_bits.slice_of(first_head);
    bounds = row_bounds;
    blocks = visible_blocks(row_bounds, {tile * kRowTokens, (tile + 1) * kRowTokens});
  }

  JAX_GQA_INLINE bool reads_once() const { return kSplitsKeys && uniform(int(read_once)); }

  JAX_GQA_INLINE int tile() const { return u32(first_row) / kRowTokens; }

  JAX_GQA_INLINE SequenceInfo sequence(const Problem& problem) const { return {problem, batch}; }

  // For TMA: these rows, and a block of their columns, in an array that is shaped like them.
  JAX_GQA_INLINE TmaAddress row_tile(const Problem& problem, const TensorMap& map) const {
    if constexpr (kVarlen) {
      return {map, sequence(problem).first_token(), head, first_row, bounds.queries, /*rows=*/1};
    }
    return {map,       batch,          kKeysAreRows ? kv_head : head,
            first_row, bounds.queries, kKeysAreRows ? problem.keys : problem.queries};
  }
  JAX_GQA_INLINE TmaAddress column_block(const Problem& problem, const TensorMap& map, int block,
                                         int member = 0) const {
    return {map,
            batch,
            kKeysAreRows ? head + member : kv_head,
            block * kColumnBlock,
            bounds.keys,
            kKeysAreRows ? problem.queries : problem.keys};
  }

  // The blocks in which a warp's 16 rows, from `warp_row` of the tile, are within all bounds.
  JAX_GQA_INLINE Range blocks_within_bounds(int warp_row) const {
    const int first = first_row + warp_row;
    return full_blocks(bounds, {first, first + 16});
  }

  // The same if rows of padding count as the last real one. Packed heads repeat the tile's tokens.
  JAX_GQA_INLINE Range blocks_within_bounds_of_real_rows(int warp_row) const {
    const int first =
        kPackedHeads > 1 ? first_row : smaller(first_row + warp_row, bounds.queries - 1);
    const int count = kPackedHeads > 1 ? kRowTokens : 16;
    return full_blocks(bounds, {first, smaller(first + count, bounds.queries)});
  }

  // The slice of a shared array for a member of the heads.
  JAX_GQA_INLINE static u32 member_slice(const Broadcast& array, u32 first_slice, int member) {
    return first_slice + (array.runs[0] > 1 ? member : 0);
  }

  JAX_GQA_INLINE const SegmentSummary* row_summaries(const Problem& problem) const {
    return problem.row_segments.summaries + i64(flat_kv_head) * problem.row_segments.tiles;
  }
  JAX_GQA_INLINE const SegmentSummary* column_summaries(const Problem& problem) const {
    return problem.column_segments.summaries + i64(flat_kv_head) * problem.column_segments.tiles;
  }
  JAX_GQA_INLINE const int* row_ids(const Problem& problem) const {
    const SegmentTable& table = problem.row_segments;
    return table.ids + i64(flat_kv_head) * table.tiles * kRowTile + first_row;
  }
  JAX_GQA_INLINE const int* column_ids(const Problem& problem, int block) const {
    const SegmentTable& table = problem.column_segments;
    return table.ids + (i64(flat_kv_head) * table.tiles + block) * kColumnBlock;
  }

  // The ids to hand to a TileLoader: null unless there is padding among them.
  JAX_GQA_INLINE const int* padded_row_ids(const Problem& problem) const {
    return kSegments && uniform(int(rows_padded)) ? row_ids(problem) : nullptr;
  }

  JAX_GQA_INLINE SegmentWindow window_from(const Problem& problem, int top, int bottom) const {
    return SegmentWindow::look(row_summaries(problem) + tile(), column_summaries(problem), top,
                               bottom);
  }

  // A whole warp trims `blocks` to those from the first to the last that share a segment.
  JAX_GQA_INLINE void trim_to_segments(const Problem& problem) {
    const SegmentSummary* own = row_summaries(problem) + tile();
    const Range span = span_of_matches(own, column_summaries(problem), blocks);
    const SegmentWindow first_window =
        span.empty() ? SegmentWindow{} : window_from(problem, span.end - 1, span.begin);
    sync_wave();
    if (elected()) {
      blocks = span;
      window = first_window;
      rows_padded = own->has_padding;
    }
    sync_wave();
  }

  JAX_GQA_INLINE u32 tile_slice(const Mods& mods) const {
    return mods.tile_strides.slice(batch, kv_head, head);
  }

  // A thread's two words of one of this tile's slots.
  JAX_GQA_INLINE uint2 edge_bits(const Mods& mods, int warp_row, int slot) const {
    const u32 row = tile_slice(mods) * mods.arrays.tiles.rows + tile();
    const uint2* bits = reinterpret_cast<const uint2*>(mods.edge_bits);
    return __ldg(bits + (u64(row) * mods.slots + slot) * (2 * kRowTile) + (2 * warp_row + lane()));
  }

  // With kHasTiles: what a mask_mod and the mask array do to a block of any of these heads' tiles.
  JAX_GQA_INLINE u32 state(const Mods& mods, int tile, int block) const {
    const Broadcast& states = mods.arrays.tiles;
    const u32 row = tile_slice(mods) * states.rows + smaller(tile, states.rows - 1);
    const u64 entry = u64(row) * u32(states.columns) + u32(smaller(block, states.columns - 1));
    return __ldg(static_cast<const u8*>(states.data) + entry);
  }

  // Whether that tile visits a block that its bounds allow. BlockIterator must agree.
  JAX_GQA_INLINE bool visits(const Problem& problem, const Mods& mods, int tile, int block) const {
    const bool shows = state(mods, tile, block) != kEmptyTile;
    return shows & (!kSegments || may_match(load_summary(row_summaries(problem) + tile),
                                            load_summary(column_summaries(problem) + block)));
  }

  // A whole warp finds the highest of `tiles` that visits `block`, or -1.
  JAX_GQA_INLINE int last_visitor(const Problem& problem, const Mods& mods, Range tiles,
                                  int block) const {
    for (int top = tiles.end - 1; top >= tiles.begin; top -= 32) {
      const u32 found = ballot(visits(problem, mods, larger(top - lane(), tiles.begin), block));
      if (found) return top + 1 - __ffs(found);
    }
    return -1;
  }

  // A whole warp trims `blocks` to those from the first to the last that it visits.
  JAX_GQA_INLINE void trim_to_states(const Problem& problem, const Mods& mods) {
    constexpr int kAtOnce = kSegments ? 1 : 4;  // loads in flight
    const int last = uniform(blocks.end) - 1;
    Range span = {last + 1, 0};
#pragma unroll 1
    for (int first = uniform(blocks.begin); first <= last; first += 32 * kAtOnce) {
      JAX_GQA_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int block = smaller(first + 32 * i + lane(), last);
        if (visits(problem, mods, tile(), block)) span = {smaller(span.begin, block), block + 1};
      }
    }
    span = {smallest_in_warp(span.begin), largest_in_warp(span.end)};
    sync_wave();
    if (elected()) {
      blocks = span;
      if constexpr (kSegments) rows_padded = row_summaries(problem)[tile()].has_padding;
      // Keys that the last queries do not see are taken to lie in a window. With kReproducible all
      // of a head's items must choose alike; see producers_keep_order.
      if (kKeysAreRows && !kReproducible && span.end <= last) interleaved_heads = 0;
    }
    sync_wave();
  }

  JAX_GQA_INLINE void trim(const Problem& problem, const Mods& mods) {
    if constexpr (kHasTiles) {
      trim_to_states(problem, mods);
    } else if constexpr (kSegments) {
      trim_to_segments(problem);
    }
  }
};

// What is known of a whole block, for a warp's rows. If both hold, only the masks can hide any.
struct BlockFlags {
  bool within_bounds, segments_alike;
};

// A warp's place among a Work's blocks. It goes from the last to the first, and passes over those
// that share no segment with the rows or whose state is empty. The first and the last are never
// such. In the backward pass it may rise instead; see StepIterator.
class BlockIterator {
 public:
  BlockIterator() = default;

  JAX_GQA_INLINE BlockIterator(const Problem& problem, const Mods& mods, const Work& work) {
    const bool rising = kMayRise && work.rising;
    block_ = uniform(rising ? work.blocks.begin : work.blocks.end - 1);
    final_ = uniform(rising ? work.blocks.end - 1 : work.blocks.begin);
    if constexpr (kHasTiles) {
      look(problem, mods, work, block_);
      bit_ = 1;
    } else if constexpr (kSegments) {
      window_ = {uniform(work.window.matching), uniform(work.window.alike),
                 uniform(work.window.padded)};
      bit_ = 1;
    }
  }

  JAX_GQA_INLINE int block() const { return block_; }

  // Unless it rises.
  JAX_GQA_INLINE int most_blocks_left() const {
    const bool window_has_all = kHasTiles && block_ - final_ <= __clz(bit_);
    return window_has_all ? __popc(bits_ahead()) : block_ - final_;
  }

  // Whether neither a mask_mod nor the mask array hides any of the block.
  JAX_GQA_INLINE bool is_unmasked() const { return kHasTiles && (unmasked_ & bit_); }

  // `within_bounds` is the Work's blocks_within_bounds.
  JAX_GQA_INLINE BlockFlags flags(const Range& within_bounds) const {
    return {within_bounds.contains(block_), !kSegments || (window_.alike & bit_)};
  }

  JAX_GQA_INLINE const int* padded_column_ids(const Problem& problem, const Work& work) const {
    return kSegments && (window_.padded & bit_) ? work.column_ids(problem, block_) : nullptr;
  }

  // False if this was the last block.
  JAX_GQA_INLINE bool advance(const Problem& problem, const Mods& mods, const Work& work) {
    if (block_ == final_) return false;
    if constexpr (kHasTiles) {
      jump(problem, mods, work);
    } else {
      do {
        block_ += kMayRise && block_ < final_ ? 1 : -1;
        if (kSegments && (bit_ <<= 1) == 0) {
          window_ = work.window_from(problem, block_, final_);
          bit_ = 1;
        }
      } while (kSegments && !(window_.matching & bit_));
    }
    return true;
  }

  // Unless it rises. False, with no move, unless this block and the one below are both unmasked.
  JAX_GQA_INLINE bool advance_among_unmasked() {
    if (!kHasTiles || !(unmasked_ & unmasked_ >> 1 & bit_)) return false;
    bit_ <<= 1;
    --block_;
    return true;
  }

 private:
  static constexpr bool kMayRise = kKeysAreRows && !kSegments && !kReproducible;

  JAX_GQA_INLINE u32 bits_ahead() const { return window_.matching & -(bit_ << 1); }

  // Moves the window to up to 32 blocks, from `first` towards the final one.
  JAX_GQA_INLINE void look(const Problem& problem, const Mods& mods, const Work& work, int first) {
    const int block = clamped(final_, first - lane(), first + lane());
    const u32 state = work.state(mods, work.tile(), block);
    const u32 showing = ballot(state != kEmptyTile) & lowest_bits(abs(final_ - first) + 1);
    if constexpr (kSegments) window_ = work.window_from(problem, first, final_);
    window_.matching = kSegments ? window_.matching & showing : showing;
    unmasked_ = ballot(state == kFullTile) & window_.matching;
  }

  // To the next block in one go, since most may be empty.
  JAX_GQA_INLINE void jump(const Problem& problem, const Mods& mods, const Work& work) {
    const int direction = kMayRise && block_ < final_ ? 1 : -1;
    int first = block_ - direction * (31 - __clz(bit_));  // of the window
    u32 ahead = bits_ahead();
#pragma unroll 1
    while (ahead == 0) {
      first = afresh(first + 32 * direction);  // or each use of it gets a counter of its own
      look(problem, mods, work, first);
      ahead = window_.matching;
    }
    bit_ = ahead & -ahead;
    block_ = first + direction * (31 - __clz(bit_));
  }

  int block_, final_;
  SegmentWindow window_;  // its `matching` heeds the states too
  u32 bit_;
  u32 unmasked_;  // the window's full states
};

}  // namespace jax_gqa::sm90
