// ScoreMod and Mask, as the portable and decoding kernels apply them to a wave's 16 rows.
#pragma once

#include "../common/score_mod.cuh"
#include "params.h"

namespace jax_gqa::portable {

// A query or a key, and the query head that its scores belong to.
struct RowIdentity {
  int token;
  u32 flat_head;
  ModSlices slices;
};

// Where one score lies, for ScoreMod.
struct ScoreIndex {
  const int& row;
  int column;

  JAX_GQA_INLINE int query() const { return kKeysAreRows ? column : row; }
  JAX_GQA_INLINE int key() const { return kKeysAreRows ? row : column; }

  JAX_GQA_INLINE float distance(const int& query_offset) const {
    return fabsf(float(query() + query_offset - key()));
  }
};

// A query sees a key if their Bounds, their segment ids, the mask array and a mask_mod all allow
// it. This form tests element by element.
class Mask {
 public:
  // `bounds` are by row.
  JAX_GQA_INLINE Mask(const Inputs& inputs, const ModArrays& mods, u32 flat_kv_head,
                      const Bounds& bounds)
      : problem_(inputs.problem),
        mods_(mods),
        array_(inputs.mask),
        bounds_(bounds),
        flat_kv_head_(flat_kv_head) {}

  JAX_GQA_INLINE void set_row(int half, RowIdentity row) {
    tokens_[half] = row.token;
    mod_slices_[half] = row.slices;
    if constexpr (kMask) slices_[half] = array_.slice_of(row.flat_head);
  }

  // Sets hidden scores to -inf. A block is `full` if the bounds and the segments hide nothing.
  // Its `state` tells of the mask array and the mask_mod.
  JAX_GQA_INLINE void apply(Scores& scores, int first_column, bool full, u32 state) const {
    const bool is_edge = !kHasTiles || state != kFullTile;
    if (kHasMaskMod && is_edge) apply_mask_mod(aux_reader<UserMaskMod>(), scores, first_column);
    if (kMask && is_edge) {
      apply_options<kMask>(scores, first_column);
    } else if (!full) {
      apply_options<false>(scores, first_column);
    }
  }

  // The same for a block that starts at column 0 and is the only one. With bounds alone it takes
  // about one instruction for a score, and most calls need that for only the last square.
  JAX_GQA_INLINE void apply_to_only_block(Scores& scores) const {
    if constexpr (kMask || kHasMaskMod || kSegments) return apply(scores, 0, false, kEdgeTile);
    if (kColumnBlock > 16 && hides_only_the_end()) {
      scores.for_each([&](float& score, int group, int, int odd) {
        if (8 * group >= kColumnBlock - 16 && fragment_column(group) + odd >= bounds_.keys)
          score = minus_infinity();
      });
      return;
    }
    u32 visible[kLaneRows];
    JAX_GQA_UNROLL
    for (int half = 0; half < kLaneRows; ++half) {
      const Range seen = bounds_.keys_of(tokens_[half]);
      visible[half] = own_columns_before(seen.end) & ~own_columns_before(seen.begin);
    }
    scores.for_each([&](float& score, int group, int half, int odd) {
      score = visible[half] >> (2 * group + odd) & 1 ? score : minus_infinity();
    });
  }

  template <class Function>
  JAX_GQA_INLINE AuxReader<Function> aux_reader() const {
    return {problem_, mods_, mod_slices_, tokens_};
  }

 private:
  // Whether all queries see all real keys, and those end within the block's last 16 columns.
  JAX_GQA_INLINE bool hides_only_the_end() const {
    const Range seen = bounds_.keys_of_all({0, problem_.queries});
    return seen.begin == 0 && seen.end == bounds_.keys && seen.end >= kColumnBlock - 16;
  }

  // A bit for each of this lane's columns, of which it has runs of kRun. There are at most 32.
  JAX_GQA_INLINE static u32 own_columns_before(int end) {
    constexpr int kRun = column_step(1) == 2 ? 4 : 2;
    const u32 ahead = clamped(end - fragment_column(0), 0, kColumnBlock);
    return (u64(1) << (ahead / (4 * kRun) * kRun + smaller(ahead % (4 * kRun), kRun))) - 1;
  }

  template <bool kWithArray>
  JAX_GQA_INLINE void apply_options(Scores& scores, int first_column) const {
    Range seen[kLaneRows];
    JAX_GQA_UNROLL
    for (int half = 0; half < kLaneRows; ++half) seen[half] = bounds_.keys_of(tokens_[half]);
    const int own = first_column + fragment_column(0);
    scores.for_each([&](float& score, int group, int half, int odd) {
      const int column = first_column + fragment_column(group) + odd;
      const ScoreIndex index = {tokens_[half], column};
      bool visible = Range{seen[half].begin - own, seen[half].end - own}.contains(column - own);
      if constexpr (kWithArray) {
        const u64 entry = array_.nearest(index.query(), index.key());
        visible &= __ldg(array_.slice<u8>(slices_[half]) + entry) != 0;
      }
      if constexpr (kSegments) {
        visible &=
            id_in(problem_.row_segments, index.row) == id_in(problem_.column_segments, column);
      }
      score = visible ? score : minus_infinity();
    });
  }

  JAX_GQA_INLINE int id_in(const SegmentTable& table, int token) const {
    const int tokens = table.tiles * kSummaryTokens;
    return __ldg(table.ids + i64(flat_kv_head_) * tokens + smaller(token, tokens - 1));
  }

  const Problem& problem_;
  const ModArrays& mods_;
  const Broadcast& array_;
  const Bounds bounds_;
  const u32 flat_kv_head_;
  int tokens_[kLaneRows];
  u32 slices_[kLaneRows];  // of the mask array
  ModSlices mod_slices_[kLaneRows];
};

// Call score_mod.cap, add_bias_and_terms, apply_score_mod and mask.apply, in that order.
class ScoreHooks {
 public:
  // `bounds` are by row. identify(row) describes one of the 16, which may differ in their heads.
  template <class Identify>
  JAX_GQA_INLINE ScoreHooks(const Inputs& inputs, const ModArrays& mods, u32 flat_kv_head,
                            const Bounds& bounds, Identify identify)
      : score_mod(inputs.problem, flat_kv_head),
        mask(inputs, mods, flat_kv_head, bounds),
        problem_(inputs.problem) {
    JAX_GQA_UNROLL
    for (int half = 0; half < kLaneRows; ++half) {
      const RowIdentity identity = identify(fragment_row(half));
      Row& row = rows_[half];
      row.token = identity.token;
      if constexpr (kBias) row.bias_slice = problem_.score_mod.bias.slice_of(identity.flat_head);
      mask.set_row(half, identity);
      row.head = score_mod.load_head(identity.flat_head);
    }
    sequence_ = score_mod.load_sequence(flat_kv_head);
  }

  JAX_GQA_INLINE float bias_of(int half, int column) const {
    const ScoreIndex index = {rows_[half].token, column};
    return bias_at(problem_.score_mod.bias, rows_[half].bias_slice, index.query(), index.key());
  }

  // With `held`, that is the bias.
  JAX_GQA_INLINE void add_bias_and_terms(Scores& scores, int first_column,
                                         Scores* held = nullptr) const {
    scores.for_each([&](float& x, int group, int half, int odd) {
      const Row& row = rows_[half];
      const int column = first_column + fragment_column(group) + odd;
      if constexpr (kBias)
        x = score_mod.add_bias(x, held ? held->at(group, half, odd) : bias_of(half, column));
      x = score_mod.add_terms(x, sequence_, row.head, ScoreIndex{row.token, column});
    });
  }

  // For rows of one head.
  JAX_GQA_INLINE void add_tangents(Scores& tangents, const ScoreModArrays& of_arrays, u32 flat_head,
                                   int first_column) const {
    const u32 slice = kBias && of_arrays.bias.data ? of_arrays.bias.slice_of(flat_head) : 0;
    tangents.for_each([&](float& x, int group, int half, int odd) {
      const ScoreIndex index = {rows_[half].token, first_column + fragment_column(group) + odd};
      x = ScoreMod::add_tangents(x, of_arrays, flat_head, slice, sequence_, index);
    });
  }

  JAX_GQA_INLINE AuxReader<UserScoreMod> aux_reader() const {
    return mask.aux_reader<UserScoreMod>();
  }

  JAX_GQA_INLINE float pull_back(float grad, const ScoreModGrad& wanted, int half,
                                 int column) const {
    return ScoreMod::pull_back(grad, wanted, sequence_, rows_[half].head,
                               ScoreIndex{rows_[half].token, column});
  }

  const ScoreMod score_mod;
  Mask mask;

 private:
  struct Row {
    int token;
    u32 bias_slice;
    ScoreMod::Head head;
  };

  const Problem& problem_;
  Row rows_[kLaneRows];
  ScoreMod::Sequence sequence_;
};

}  // namespace jax_gqa::portable
