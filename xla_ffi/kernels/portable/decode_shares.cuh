// How the decoding kernel divides the keys among its blocks.
//
// A band is as many tiles of rows of one sequence as a team has blocks. All bands' tiles of visible
// keys are laid end to end, and each team takes an equal share of that line. So the work follows
// the valid lengths, which only the device knows, and a team leaves at most two bands unfinished.
#pragma once

#include "../wave/wave.cuh"
#include "params.h"

namespace jax_gqa::portable {

// What a team's share holds of one band.
struct Piece {
  int sequence, band;
  Bounds bounds;
  bool refused;
  Range keys;
  int first_team, last_team;  // that have a piece of the band
};

// Belongs to a whole wave.
class Share {
 public:
  JAX_GQA_INLINE Share(const DecodeParams& params, int team) : params_(params), team_(team) {
    i64 line = 0;
#pragma unroll 4
    for (int first = 0; first < params.batch; first += kLanes) {
      line += shuffle(running_sum(cost_of(first + lane())), kLanes - 1);
    }
    size_ = (line * params.bands + params.teams - 1) / params.teams;
    if (size_ < kSmallestShare) size_ = kSmallestShare;
    find_first_band();
  }

  // False when there are no more.
  JAX_GQA_INLINE bool next(Piece& piece) {
    const i64 begin = team_ * size_, end = begin + size_;
    if (sequence_ >= params_.batch) return false;
    const Bounds given = given_bounds(sequence_);
    const Range seen = visible_keys(given);
    const i64 band_end = band_start_ + cost_of(seen);
    const i64 keys_start = band_start_ + kStartCost - seen.empty();
    if (keys_start >= end) return false;

    const auto key_at = [&](i64 place) {
      if (place >= band_end || seen.empty()) return seen.end;
      return seen.begin + (place > keys_start ? int(place - keys_start) * kKeyTile : 0);
    };
    piece = {sequence_,
             band_,
             given,
             given.queries == kRefused,
             {key_at(begin), key_at(end)},
             int(keys_start / size_),
             int((band_end - 1) / size_)};
    band_start_ = band_end;
    if (++band_ == params_.bands) band_ = 0, ++sequence_;
    return true;
  }

 private:
  // In tiles of keys. A band takes room on the line even with no keys, so a team writes its zeros.
  static constexpr int kStartCost = 2 * kWaves, kSmallestShare = 2 * kStartCost;

  // Confined to the arrays, but for kRefused queries, which see as little as none do.
  JAX_GQA_INLINE Bounds given_bounds(int sequence) const {
    const BoundTerm* terms = params_.bounds;
    return {terms[0].of(sequence), terms[1].of(sequence), terms[2].of(sequence),
            terms[3].of(sequence)};
  }
  JAX_GQA_INLINE Range visible_keys(const Bounds& given) const {
    return given.keys_of_any({0, params_.problem.queries});
  }
  JAX_GQA_INLINE static u32 cost_of(Range keys) {
    return kStartCost + u32(keys.size() + kKeyTile - 1) / kKeyTile;
  }
  JAX_GQA_INLINE u32 cost_of(int sequence) const {
    const u32 cost = cost_of(visible_keys(given_bounds(smaller(sequence, params_.batch - 1))));
    return sequence < params_.batch ? cost : 0;
  }

  // Moves to the band in which the share begins, a wave's width of sequences at a time.
  JAX_GQA_INLINE void find_first_band() {
    const i64 begin = team_ * size_;
    for (; sequence_ < params_.batch; sequence_ += kLanes) {
      const u32 cost = cost_of(sequence_ + lane()), through = running_sum(cost);
      const int passed = first_lane(band_start_ + i64(through) * params_.bands > begin);
      if (passed > 0) band_start_ += i64(shuffle(through, passed - 1)) * params_.bands;
      if (passed < kLanes) {
        const u32 band_cost = shuffle(cost, passed);
        sequence_ += passed;
        band_ = (begin - band_start_) / band_cost;
        band_start_ += i64(band_) * band_cost;
        return;
      }
    }
  }

  const DecodeParams& params_;
  const int team_;
  i64 size_;
  int sequence_ = 0, band_ = 0;
  i64 band_start_ = 0;
};

}  // namespace jax_gqa::portable
