// A block's steps. Each has a tile of rows, and all the keys that those may see.
#pragma once

#include "../portable/dropout.cuh"
#include "../portable/scores.cuh"
#include "tile.cuh"

namespace jax_gqa::short_keys {

using portable::KeptBits;

struct Line {
  const Element* channels;
  bool is_real;
};

// A query of one head. Rows past the arrays' end stand for the last that exists.
struct Row {
  int token, member;
  bool exists;
};

// A row of a result, which has no channels if it does not exist.
struct ResultRow {
  Element* line;
  int channels;

  // The whole wave writes convert(x) for its lanes' rows, from channel `first` on.
  template <int kChannels, class Convert>
  JAX_GQA_INLINE void write(int first, Fragment<kChannels>& rows, int half, Convert convert) const {
    portable::write_row(line + first, channels - first, rows, half, convert);
  }
};

struct Step {
  const Inputs* inputs;
  u32 flat_kv_head;
  int first_member, first_row;
  Bounds given;

  JAX_GQA_INLINE static Step of(const Inputs& inputs, u32 flat_kv_head, int member, int tile) {
    return {&inputs, flat_kv_head, member, tile * kQueryTile, inputs.problem.bounds[flat_kv_head]};
  }

  // In the forward and backward kernels.
  JAX_GQA_INLINE static Step at(const Inputs& inputs, u32 place, u32 step) {
    return kOneTile ? of(inputs, step * inputs.kv_heads.value + place, 0, 0)
                    : of(inputs, place, 0, step);
  }

  JAX_GQA_INLINE Step with_tile(int tile) const {
    return {inputs, flat_kv_head, first_member, tile * kQueryTile, given};
  }

  JAX_GQA_INLINE Bounds bounds() const {
    return given.confined(inputs->problem.queries, inputs->problem.keys);
  }

  // Of the tile.
  JAX_GQA_INLINE Row row(int index) const {
    const int rows = inputs->problem.queries * inputs->packed_heads.value;
    const int packed = smaller(first_row + index, rows - 1);
    return {int(inputs->packed_heads.quotient(packed)),
            first_member + int(inputs->packed_heads.remainder(packed)), first_row + index < rows};
  }

  JAX_GQA_INLINE u32 flat_head(const Row& row) const {
    return flat_kv_head * inputs->problem.group + row.member;
  }
  JAX_GQA_INLINE u64 flat_query(const Row& row) const {
    return u64(flat_head(row)) * u32(inputs->problem.queries) + u32(row.token);
  }

  // In an array that is shaped like the queries, or like the keys.
  JAX_GQA_INLINE Element* line(const Strided& array, const Row& row) const {
    return line(array, kv_head() * inputs->problem.group + row.member, row.token);
  }
  JAX_GQA_INLINE Element* line(const Strided& array, int key) const {
    return line(array, kv_head(), key);
  }

  JAX_GQA_INLINE ResultRow result(const Strided& array, const Row& row, int channels) const {
    return {held(line(array, row)), row.exists ? channels : 0};
  }

  template <int kChannels>
  JAX_GQA_INLINE void start_rows(Tile<kQueryTile, kChannels>& tile, const Strided& array,
                                 int channels) const {
    tile.start_copies(channels, [&](int index) {
      const Row own = row(index);
      return Line{line(array, own), own.exists && own.token < given.queries &&
                                        !is_padding(inputs->problem.row_segments, own.token)};
    });
  }

  template <int kChannels>
  JAX_GQA_INLINE void start_keys(Tile<kKeyTile, kChannels>& tile, const Strided& array,
                                 int channels) const {
    tile.start_copies(channels, [&](int key) {
      return Line{line(array, key),
                  key < bounds().keys && !is_padding(inputs->problem.column_segments, key)};
    });
  }

  JAX_GQA_INLINE float rescale() const {
    return kDropout ? dropout_of(inputs->problem, flat_kv_head).rescale : 1;
  }

 private:
  JAX_GQA_INLINE bool is_padding(const SegmentTable& table, int token) const {
    return kSegments &&
           __ldg(table.ids + i64(flat_kv_head) * table.tiles * portable::kSummaryTokens + token) <
               0;
  }

  JAX_GQA_INLINE u32 kv_head() const { return inputs->kv_heads.remainder(flat_kv_head); }

  // A token's heads hold fewer than 2^30 elements.
  JAX_GQA_INLINE Element* line(const Strided& array, u32 head, u32 token) const {
    Element* first = array.row<Element>(inputs->kv_heads.quotient(flat_kv_head), 0, 0);
    return first + (u64(token) * u32(array.row_stride) + head * u32(array.head_stride));
  }
};

struct Keys {
  Tile<kKeyTile, kHeadDim> keys;
  Tile<kKeyTile, kValueDim> values;

  JAX_GQA_INLINE void start_copies(const Step& step) {
    const Inputs& inputs = *step.inputs;
    step.start_keys(keys, inputs.key, inputs.problem.head_dim);
    step.start_keys(values, inputs.value, inputs.problem.value_dim);
  }
};

struct Queries {
  Tile<kQueryTile, kHeadDim> queries;

  JAX_GQA_INLINE void start_copies(const Inputs& inputs, const Step& step) {
    step.start_rows(queries, inputs.query, inputs.problem.head_dim);
  }
};

JAX_GQA_INLINE u32 own_place(const Split& split) { return split.places.remainder(block_index()); }
JAX_GQA_INLINE u32 own_part(const Split& split) { return split.places.quotient(block_index()); }

template <class Rows>
struct Pipeline {
  Rows rows[kStages];
  Keys keys[kOneTile ? kStages : 1];
  KeptBits kept[kStages];  // with dropout, a tile's rows are those of one head

  // The whole block calls compute(step, rows, keys, kept) for each step_at(index) of its own.
  template <class Params, class StepAt, class Compute>
  JAX_GQA_INLINE void run(const Params& params, StepAt step_at, Compute compute) {
    static_assert(kStages == 1 || kStages == 2);
    const Split& split = params.split;
    const auto load = [&](int stage, const Step& step) {
      rows[stage].start_copies(params, step);
      if constexpr (kOneTile) keys[stage].start_copies(step);
      commit_copies();
      if constexpr (kDropout)
        kept[stage].draw({params.problem, step.flat_head(step.row(0))}, step.first_row, 0);
    };
    u32 index = own_part(split);
    const Step first = step_at(index);
    const auto after = [&](u32 steps) {
      const u32 later = smaller(index + steps * split.parts, split.steps - 1);
      return kOneTile ? step_at(later) : first.with_tile(later);
    };
    Step step = first, next = after(1);
    if constexpr (!kOneTile) keys[0].start_copies(step);
    load(0, step);
#pragma unroll 1
    for (int stage = 0; index < split.steps; stage ^= kStages - 1) {
      const Step later = after(2);  // whose bounds then arrive before its copies need them
      index += split.parts;
      const bool more = index < split.steps;
      finish_copies<0>();
      sync_block();
      if (kStages == 2 && more) load(kStages - 1 - stage, next);
      compute(step, rows[stage], keys[kOneTile ? stage : 0], kept[stage]);
      if constexpr (!kLoops) return;
      if (kStages == 1 && more) {
        sync_block();
        load(0, next);
      }
      step = next;
      next = later;
    }
  }
};

// Turns the products of a wave's 16 rows into scores. With kHoldsBias all of a block's steps have
// the same bias, which then stays in registers.
class Scorer {
 public:
  JAX_GQA_INLINE Scorer(const ModArrays& mods, const Step& any_step, int square)
      : square(square), mods_(mods) {
    if constexpr (kHoldsBias) {
      const portable::ScoreHooks own = hooks(any_step);
      bias_.for_each([&](float& x, int group, int half, int odd) {
        x = own.bias_of(half, fragment_column(group) + odd);
      });
    }
  }

  JAX_GQA_INLINE Row row(const Step& step, int half) const {
    return step.row(16 * square + fragment_row(half));
  }

  JAX_GQA_INLINE void drop(const KeptBits& kept, Scores& numbers) const {
    numbers.for_each([&](float& x, int group, int half, int odd) {
      if (!kept.keeps(16 * square, group, half, odd)) x = 0;
    });
  }

  // Returns the unit in which the scores count. `derivatives` are theirs by the scaled products, or
  // unless kThroughCap by the bias; only `weighted` may take them.
  template <bool kThroughCap = true>
  JAX_GQA_INLINE float apply(const Step& step, Scores& scores, Scores& derivatives) {
    const portable::ScoreHooks own = hooks(step);
    own.score_mod.cap(scores);
    derivatives.for_each([&](float& x, int group, int half, int odd) {
      x = kSoftcap && kThroughCap ? ScoreMod::cap_derivative(scores.at(group, half, odd)) : 1;
    });
    own.add_bias_and_terms(scores, 0, kHoldsBias ? &bias_ : nullptr);
    apply_score_mod(own.aux_reader(), scores, 0, derivatives);
    own.mask.apply_to_only_block(scores);
    return own.score_mod.unit();
  }

  const int square;  // of the tile's rows

 private:
  JAX_GQA_INLINE portable::ScoreHooks hooks(const Step& step) const {
    return {*step.inputs, mods_, step.flat_kv_head, step.bounds(), [&](int index) {
              const Row own = step.row(16 * square + index);
              const u32 head = step.flat_head(own);
              return portable::RowIdentity{own.token, head, ModSlices::of(mods_, head)};
            }};
  }

  const ModArrays& mods_;
  Scores bias_;
};

// The sum of `parts` partial results that lie `stride` apart, in a fixed order.
JAX_GQA_INLINE float sum_of_parts(const float* first, u32 parts, u64 stride) {
  float sum = 0;
#pragma unroll 8
  for (u32 part = 0; part < parts; ++part) sum += __ldg(first + part * stride);
  return sum;
}

}  // namespace jax_gqa::short_keys
