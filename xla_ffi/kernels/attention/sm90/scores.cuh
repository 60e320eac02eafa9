// ScoreMod and Mask, as every sm_90 pass applies them to a warp's 16 rows of one block.
#pragma once

#include "bias.cuh"
#include "user_hook.cuh"

namespace jax_gqa::sm90 {

// Where one score lies, for ScoreMod. A thread's columns lie at constant steps from its first,
// which makes distances cheap.
struct ScoreIndex {
  int row, first_column, step;

  JAX_GQA_INLINE int query() const { return kKeysAreRows ? first_column + step : row; }
  JAX_GQA_INLINE int key() const { return kKeysAreRows ? row : first_column + step; }

  JAX_GQA_INLINE float distance(int query_offset) const {
    const int ahead = row - first_column;
    return fabsf(float(ahead + (kKeysAreRows ? -query_offset : query_offset) - step));
  }
};

// Where a warp's scores lie.
struct WarpTile {
  const Work& work;
  int member;    // the query head, within the Work's
  int warp_row;  // the first, within the Work's tile
  int block;

  JAX_GQA_INLINE int row(int half) const {
    if (kPackedHeads > 1) return work.first_row + u32(warp_row + fragment_row(half)) % kRowTokens;
    return work.first_row + warp_row + fragment_row(half);
  }

  JAX_GQA_INLINE ScoreIndex index(int group, int half, int odd) const {
    return {row(half), block * kColumnBlock + fragment_column(0), 8 * group + odd};
  }

  template <class Function>
  JAX_GQA_INLINE UserHook<Function> hook(const Problem& problem, const Mods& mods) const {
    return {problem, mods, slices_of<ModSlices>(mods, work, member), work.first_row + warp_row,
            block * kColumnBlock};
  }
};

// What a block's state and a mask_mod say of a thread's scores.
struct ModMask {
  bool unmasked;                // neither the mask_mod nor the mask array hides any
  u32 visible[2] = {~0u, ~0u};  // bit 2 * group + odd

  JAX_GQA_INLINE static ModMask of(const Problem& problem, const Mods& mods, const WarpTile& tile,
                                   bool unmasked) {
    ModMask mask = {unmasked};
    if constexpr (kHasMaskMod) {
      if (unmasked) return mask;
      const Work& work = tile.work;
      const int state = kHasTiles ? uniform(work.state(mods, work.tile(), tile.block)) : kEdgeTile;
      if (u32(state - kFirstSlot) < mods.slots) {
        const uint2 bits = work.edge_bits(mods, tile.warp_row, state - kFirstSlot);
        mask.visible[0] = bits.x, mask.visible[1] = bits.y;
      } else {
        tile.hook<UserMaskMod>(problem, mods).clear_hidden(mask.visible);
      }
    }
    return mask;
  }
};

// A query sees a key if their Bounds, their segment ids, the mask array and a mask_mod all allow
// it. This form tests a word of bits for each of a thread's rows.
class Mask {
 public:
  JAX_GQA_INLINE Mask(const Problem& problem, const WarpTile& tile, const ModMask& of_mod)
      : problem_(problem),
        tile_(tile),
        unmasked_(of_mod.unmasked),
        mask_{of_mod.visible[0], of_mod.visible[1]} {
    if (kMask && !unmasked_) {
      // [row, block, lane % 4]. A mask that all rows or all columns share has one row or block.
      const Broadcast& bits = problem.mask_bits;
      const u32* words =
          bits.slice<u32>(Work::member_slice(bits, tile.work.mask_slice, tile.member)) +
          smaller(4 * tile.block, bits.columns - 4) + lane() % 4;
      JAX_GQA_UNROLL
      for (int half = 0; half < 2; ++half) {
        mask_[half] &= __ldg(words + i64(smaller(tile.row(half), bits.rows - 1)) * bits.columns);
      }
    }
  }

  JAX_GQA_INLINE bool is_full(BlockFlags block) const {
    const bool unmasked =
        kMask ? all_lanes((mask_[0] & mask_[1]) == ~0u) : !kHasMaskMod || unmasked_;
    return block.within_bounds && block.segments_alike && unmasked;
  }

  // Sets hidden scores to -inf.
  JAX_GQA_INLINE void apply(Scores& scores, BlockFlags block) const {
    if (is_full(block)) return;
    u32 visible[2];  // bit 2 * group + odd
    JAX_GQA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Range seen = tile_.work.bounds.keys_of(tile_.row(half));
      visible[half] = columns_before(seen.end) & ~columns_before(seen.begin);
      if constexpr (kMask || kHasMaskMod) visible[half] &= mask_[half];
    }
    if (!block.segments_alike) clear_other_segments(visible);
    scores.for_each([&](float& score, int group, int half, int odd) {
      if (!(visible[half] >> (2 * group + odd) & 1)) score = minus_infinity();
    });
  }

 private:
  static_assert(kColumnBlock <= 128, "a thread's columns must fit in one word");

  // The bits of this thread's columns that lie before `column`.
  JAX_GQA_INLINE u32 columns_before(int column) const {
    const int ahead = column - tile_.block * kColumnBlock - fragment_column(0);
    return lowest_bits(larger(2 * (ahead >> 3) + smaller(ahead & 7, 2), 0));
  }

  JAX_GQA_INLINE void clear_other_segments(u32 (&visible)[2]) const {
    const int* row_ids = tile_.work.row_ids(problem_) + tile_.warp_row;
    const int own[2] = {__ldg(row_ids + fragment_row(0)), __ldg(row_ids + fragment_row(1))};
    const int2* pairs = reinterpret_cast<const int2*>(tile_.work.column_ids(problem_, tile_.block));
#pragma unroll 2
    for (int group = 0; group < Scores::kGroups; ++group) {
      const int2 ids = __ldg(pairs + fragment_column(group) / 2);
      JAX_GQA_UNROLL
      for (int half = 0; half < 2; ++half) {
        visible[half] &= ~(((ids.x != own[half]) + 2u * (ids.y != own[half])) << 2 * group);
      }
    }
  }

  const Problem& problem_;
  const WarpTile tile_;
  const bool unmasked_;
  u32 mask_[2];
};

// Call score_mod.cap, add_bias_and_terms, user.apply and mask.apply, in that order. Make it before
// waiting for the products, which hides its loads.
struct ScoreHooks {
  const Problem& problem;
  const WarpTile tile;
  const ScoreMod score_mod;
  const ScoreMod::Head head;
  const ScoreMod::Sequence sequence;
  const Mask mask;
  const UserHook<UserScoreMod> user;

  JAX_GQA_INLINE ScoreHooks(const Problem& problem, const Mods& mods, const WarpTile& tile,
                            const ModMask& of_mod)
      : problem(problem),
        tile(tile),
        score_mod(problem, tile.work.flat_kv_head),
        head(score_mod.load_head(tile.work.flat_head, tile.member)),
        sequence(score_mod.load_sequence(tile.work.flat_kv_head)),
        mask(problem, tile, of_mod),
        user(tile.hook<UserScoreMod>(problem, mods)) {}

  // visit_bias(add) must call add(score, its bias) on every score.
  template <class VisitBias>
  JAX_GQA_INLINE void add_bias_and_terms(Scores& scores, VisitBias visit_bias) const {
    if constexpr (kBias) visit_bias([&](float& x, float bias) { x = score_mod.add_bias(x, bias); });
    if constexpr (ScoreMod::kHasTerms) {
      scores.for_each([&](float& x, int group, int half, int odd) {
        x = score_mod.add_terms(x, sequence, head, tile.index(group, half, odd));
      });
    }
  }

  // The same, reading the bias where it lies.
  JAX_GQA_INLINE void add_bias_and_terms(Scores& scores) const {
    add_bias_and_terms(scores, [&](auto add) {
      const Broadcast& bias = problem.score_mod.bias;
      BiasInPlace(bias, Work::member_slice(bias, tile.work.bias_slice, tile.member))
          .visit(scores, tile.work.first_row + tile.warp_row, tile.block * kColumnBlock, add);
    });
  }

  // The same, through `shared`'s stages if it has any. `warp` counts through all consumers.
  template <class Shared>
  JAX_GQA_INLINE void add_bias_and_terms(Scores& scores, Shared& shared, u32 step, int warp) const {
    if constexpr (kBiasStages > 0) {
      add_bias_and_terms(scores, [&](auto add) {
        shared.bias.visit(shared.bias_stages, scores, step, warp, add);
      });
    } else {
      add_bias_and_terms(scores);
    }
  }

  JAX_GQA_INLINE void add_tangents(Scores& tangents, const ScoreModArrays& of_arrays) const {
    const u32 flat_head = tile.work.flat_head;
    const u32 slice = kBias && of_arrays.bias.data ? of_arrays.bias.slice_of(flat_head) : 0;
    tangents.for_each([&](float& x, int group, int half, int odd) {
      x = ScoreMod::add_tangents(x, of_arrays, flat_head, slice, sequence,
                                 tile.index(group, half, odd));
    });
  }
};

}  // namespace jax_gqa::sm90
