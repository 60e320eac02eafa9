// The backward pass's preprocess and postprocess kernels. A block takes one tile of queries.
// If groups are split into parts, further blocks each take one tile of keys.
#pragma once

#include "../../common/dropout.cuh"
#include "../../common/softmax.cuh"
#include "workspace.cuh"

namespace jax_gqa::sm90 {

struct QueryTile {
  u32 flat_tile, flat_head;
  int batch, head, first_row;
  bool visited;  // by the main kernel

  JAX_GQA_INLINE explicit QueryTile(const BackwardParams& params) {
    const Problem& problem = params.problem;
    // The last tiles go first, while L2 still holds what the kernel before did with them.
    flat_tile = params.all_query_tiles - 1 - blockIdx.x;
    flat_head = flat_tile / query_tiles(problem);
    const u32 heads = problem.kv_heads * problem.group;
    batch = flat_head / heads;
    head = flat_head % heads;
    first_row = flat_tile % query_tiles(problem) * kQueryTile;
    const Bounds bounds = problem.bounds_of(flat_head / problem.group);
    visited = !bounds.keys_of_any({first_row, first_row + kQueryTile}).empty();
  }

  JAX_GQA_INLINE SequenceInfo sequence(const Problem& problem) const { return {problem, batch}; }
};

// Works out delta for as many rows as a tile has. At each round the block takes rows that are
// adjacent in memory, which are the heads of a token.
JAX_GQA_INLINE void write_deltas(const BackwardParams& params, const QueryTile& tile) {
  constexpr int kRowLanes = kValueDim > 64   ? 16
                            : kValueDim > 32 ? 8
                                             : 4,
                kRowsAtOnce = kHelperThreads / kRowLanes;
  constexpr int kRounds = kQueryTile / kRowsAtOnce;
  static_assert(kRounds <= kRowLanes);
  const Problem& problem = params.problem;
  const u32 heads = problem.kv_heads * problem.group, member = threadIdx.x % kRowLanes;
  const u32 in_sequence = tile.flat_tile - tile.batch * heads * query_tiles(problem);
  const u32 place = in_sequence * kRowsAtOnce + threadIdx.x / kRowLanes;
  const u32 head = place % heads, flat_head = tile.batch * heads + head;
  const int first_token = place / heads * kRounds;

  // The first lanes of a row each finish one round's.
  const int token = first_token + member;
  const i64 flat_row = tile.sequence(problem).flat_query(flat_head, token);
  const bool exists = member < kRounds && token < problem.queries;
  const bool sees_keys = exists && __ldg(problem.row_max + flat_row) != minus_infinity();
  const u32 seeing = ballot(sees_keys);

  float delta = 0;
  if (seeing) {
    float sums[kRounds] = {};
#pragma unroll 1
    for (int first = 0; first < kChannelParts * kValueDim; first += 8 * kRowLanes) {
      const int channel = first + 8 * member;
      const u32 wanted = channel < problem.value_dim ? seeing >> (lane() - member) : 0;
      JAX_GQA_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        const auto read = [&](const Strided& array) {
          const Element* own = tile.sequence(problem).query_row(array, head, first_token) + channel;
          return load_once_if(wanted >> round & 1, own + round * array.row_stride);
        };
        sums[round] +=
            delta_of_vector(read(params.output_grad), read(params.output), read(params.low_bits));
      }
    }
    JAX_GQA_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      JAX_GQA_UNROLL
      for (int i = 1; i < kRowLanes; i *= 2) sums[round] += shuffle_xor(sums[round], i);
      if (member == round) delta = sums[round];
    }
  }
  if (params.lse_grad && sees_keys) delta -= __ldg(params.lse_grad + flat_row);
  if (params.delta && exists) params.delta[flat_row] = delta;
  if (member < kRounds) {
    RowTerms& terms = *row_terms(params, flat_query_tile(problem, flat_head, token / kQueryTile));
    terms.delta[token % kQueryTile] =
        __fdividef(delta, dropout_of(problem, flat_head / problem.group).rescale);
  }
}

template <class Sum>
JAX_GQA_INLINE void zero_as_block(Sum* sum) {
  JAX_GQA_UNROLL
  for (int first = 0; first < sizeof(Sum) / 16; first += kHelperThreads) {
    reinterpret_cast<float4*>(sum)[first + threadIdx.x] = {};
  }
}

// Works out the RowTerms and delta, and resets what the main kernel's blocks part.
extern "C" __global__ void __launch_bounds__(kHelperThreads, 4)
    jax_gqa_backward_prepare(const __grid_constant__ BackwardParams params) {
  const Problem& problem = params.problem;
  if (blockIdx.x == 0 && threadIdx.x == 0) *params.schedule.claimed = 0;
  if (blockIdx.x >= params.all_query_tiles) {
    return zero_as_block(key_grad_sum(params, blockIdx.x - params.all_query_tiles));
  }
  const QueryTile tile(params);
  static_assert(kQueryTile <= kHelperThreads);
  const int row = tile.first_row + threadIdx.x;
  const bool has_row = threadIdx.x < kQueryTile && row < problem.queries;
  const i64 flat_row = tile.sequence(problem).flat_query(tile.flat_head, row);
  const float row_max = has_row ? __ldg(problem.row_max + flat_row) : minus_infinity();
  const float log_sum = has_row ? __ldg(problem.log_sum + flat_row) : 0;

  write_deltas(params, tile);

  if (kClearsOnDemand && threadIdx.x == 0) *sum_state(params, tile.flat_tile) = kUnused;
  if (!tile.visited) return;
  if constexpr (!kClearsOnDemand) zero_as_block(query_grad_sum(params, tile.flat_tile));
  if (kReproducible && threadIdx.x < kAddersPerTile)
    *last_adder(params, tile.flat_tile, threadIdx.x) = 0;
  const bool huge = any_in_block(RowTerms::needs_shift(row_max));
  RowTerms& terms = *row_terms(params, tile.flat_tile);
  if (threadIdx.x == 0) terms.shifted = huge;
  if (threadIdx.x < kQueryTile) terms.set_weights(threadIdx.x, row_max, log_sum, huge);
}

// A row's part of the scale's gradient is its query times its sum of dS K. A warp does 16 rows.
JAX_GQA_INLINE void write_scale_grads(const BackwardParams& params, const QueryTile& tile,
                                      int slab_row) {
  const Problem& problem = params.problem;
  const QueryGradSum& sum = *query_grad_sum(params, tile.flat_tile);
  for (int half = 0; half < 2; ++half) {
    const int row = tile.first_row + 16 * slab_row + fragment_row(half);
    const i64 flat_row = tile.sequence(problem).flat_query(tile.flat_head, row);
    float part = 0;
    if (tile.visited && row < problem.queries && problem.row_max[flat_row] != minus_infinity()) {
      const Element* query = tile.sequence(problem).query_row(params.query, tile.head, row);
      for (int group = 0; group < problem.head_dim / 8; ++group) {
        const float4 sums = sum.slabs[group / 8][slab_row].groups[group % 8][lane()];
        const float2 pair =
            unpack<kBfloat16>(*reinterpret_cast<const u32*>(query + fragment_column(group)));
        part += half ? pair.x * sums.z + pair.y * sums.w : pair.x * sums.x + pair.y * sums.y;
      }
    }
    part = quad_sum(part) * dropout_of(problem, tile.flat_head / problem.group).rescale;
    if (row < problem.queries && lane() % 4 == 0) params.scale_grad[flat_row] = part;
  }
}

JAX_GQA_INLINE PackedFragment<kChunkChannels> rounded(const Slab& slab, float factor,
                                                      int groups = 8) {
  PackedFragment<kChunkChannels> rows;
  JAX_GQA_UNROLL
  for (int group = 0; group < rows.kGroups; ++group) {
    const float4 sum = group < groups ? __ldg(&slab.groups[group][lane()]) : float4{};
    rows.pair(group, 0) = pack<kBfloat16>(sum.x * factor, sum.y * factor);
    rows.pair(group, 1) = pack<kBfloat16>(sum.z * factor, sum.w * factor);
  }
  return rows;
}

JAX_GQA_INLINE void write_key_grads(const BackwardParams& params, u32 flat_key_tile) {
  const Problem& problem = params.problem;
  const u32 flat_kv_head = flat_key_tile / params.schedule.tiles;
  const int batch = flat_kv_head / problem.kv_heads, kv_head = flat_kv_head % problem.kv_heads;
  constexpr int kAcross = kAllHeadChunks + kAllValueChunks;
  for (int index = threadIdx.x / 32; index < kKeyTile / 16 * kAcross;
       index += kHelperThreads / 32) {
    const int chunk = index % kAcross;
    const bool of_values = chunk >= kAllHeadChunks;
    const Strided& array = of_values ? params.value_grad : params.key_grad;
    const int channel = (of_values ? chunk - kAllHeadChunks : chunk) * kChunkChannels;
    const int row = flat_key_tile % params.schedule.tiles * kKeyTile + index / kAcross * 16;
    rounded(key_grad_sum(params, flat_key_tile)->slabs[index / kAcross][chunk], 1)
        .store(SequenceInfo{problem, batch}.key_row(array, kv_head, row) + channel,
               array.row_stride, problem.keys - row,
               (of_values ? problem.value_dim : problem.head_dim) - channel);
  }
}

// Scales the sums and rounds them into the results.
extern "C" __global__ void __launch_bounds__(kHelperThreads)
    jax_gqa_backward_finish(const __grid_constant__ BackwardParams params) {
  if (blockIdx.x >= params.all_query_tiles) {
    return write_key_grads(params, blockIdx.x - params.all_query_tiles);
  }
  const Problem& problem = params.problem;
  QueryTile tile(params);
  // Segment ids and empty states can keep the main kernel from a tile that the bounds allow.
  if constexpr (kClearsOnDemand)
    tile.visited = __ldg(sum_state(params, tile.flat_tile)) == kCleared;
  const u32 flat_kv_head = tile.flat_head / problem.group;
  const float factor = scale_of(problem, flat_kv_head) * dropout_of(problem, flat_kv_head).rescale;
  constexpr int kSlabsDown = kQueryTile / 16;
  for (int index = threadIdx.x / 32; index < kAllHeadChunks * kSlabsDown;
       index += kHelperThreads / 32) {
    const int chunk = index / kSlabsDown, channel = chunk * kChunkChannels;
    const int row = tile.first_row + index % kSlabsDown * 16;
    const Slab& slab = query_grad_sum(params, tile.flat_tile)->slabs[chunk][index % kSlabsDown];
    const auto rows =
        tile.visited ? rounded(slab, factor, real_groups(chunk)) : PackedFragment<kChunkChannels>{};
    rows.store(tile.sequence(problem).query_row(params.query_grad, tile.head, row) + channel,
               params.query_grad.row_stride, problem.queries - row, problem.head_dim - channel);
  }
  if (kTracedScale && threadIdx.x / 32 < kSlabsDown)
    write_scale_grads(params, tile, threadIdx.x / 32);
}

}  // namespace jax_gqa::sm90
