// What the arguments of the Hopper kernels have in common.
#pragma once

#include <algorithm>

#include "gpu/program.h"
#include "kernels/attention/sm90/params.h"
#include "problem_builder.h"

namespace jax_gqa::sm90 {

// Turns this device's buffers into arguments, for the traits in backends/sm90_traits.py.
class ParamsBuilder : public ProblemBuilder {
 public:
  ParamsBuilder(const CallFrame& frame, const AttentionInputs& call, bool keys_are_rows);

  template <class Params>
  Params common() const {
    Params params{};
    params.query_map = per_query_map(call_.query, shape_.head_dim);
    params.key_map = per_key_map(call_.key, shape_.head_dim);
    params.value_map = per_key_map(call_.value, shape_.value_dim);
    params.problem = whole_problem();
    params.mods = mods();
    return params;
  }

  TensorMap per_query_map(const Strided& array, int channels) const;
  TensorMap per_key_map(const Strided& array, int channels) const;
  TensorMap bias_map() const;  // empty if the kernel reads the bias in place

  // The rows of keys that one copy brings. In a pool they must lie in one page.
  int strip_rows() const;

  // How many clusters of the main kernel run at once, and how many CTAs to launch for `items`.
  int resident_clusters(const Program& program) const {
    return std::max(program.multiprocessors() / cluster_ctas, 1);
  }
  u32 persistent_ctas(const Program& program, u32 items) const {
    return cluster_ctas * std::min(items, u32(resident_clusters(program)));
  }

  const int packed_heads;
  const int key_parts, query_parts, cluster_ctas;  // see kernels/attention/sm90/parts.cuh

 private:
  i64 row_tiles() const { return keys_are_rows_ ? key_tiles() : query_tiles(); }

  Broadcast mask_bits() const;
  Problem whole_problem() const;
  Broadcast block_states() const;
  SliceStrides strides_of(const Broadcast& array) const;
  void cover_whole_tiles(Broadcast& array, AuxKind kind, const std::string& name) const;
  Mods mods() const;
};

inline u32 persistent_blocks(const Program& program, u32 items) {
  return std::min(items, u32(program.multiprocessors()));
}

// Fills in the schedule, and zeroes its counts. Returns the number of blocks to launch.
inline u32 schedule_forward(const Program& program, const ParamsBuilder& builder,
                            ForwardParams& params) {
  params.schedule = builder.schedule(1, builder.resident_clusters(program));
  const u32 items = params.schedule.all_parts * params.schedule.tiles;
  const u32 blocks = builder.persistent_ctas(program, items);
  u32* counts = builder.workspace<u32>("claimed", 2);
  if (blocks < items || builder.cluster_ctas > 1) {  // pairs always claim
    program.zero_words(counts, 2);
    params.schedule.claimed = counts;
    params.claimed_blanks = counts + 1;
  }
  return blocks;
}

}  // namespace jax_gqa::sm90
