// Forward mode; attention_call.h has the formulas. A block takes one tile of one head's queries,
// and recomputes their weights from the forward pass's statistics.
#include "../common/softmax_tangent.cuh"
#include "gradients.cuh"

namespace jax_gqa::portable {

struct TangentStage : Stage {
  ColumnTiles<> tangents;
};

struct TangentShared {
  RowRoom<kHeadDim> queries, query_tangents;
  TangentStage stages[kStages];
};

// `sums` are those of the value channels from `first` on.
JAX_GQA_INLINE void write_results(const TangentParams& params, const Work& work, int member,
                                  int first, int query, const QueryTerms& terms,
                                  const SoftmaxTangent<>& softmax, Fragment<kValueDim>& sums,
                                  int half) {
  const Problem& problem = params.problem;
  const bool sees_keys = terms.offset != minus_infinity(), exists = query < problem.queries;
  const u32 head = work.flat_head(member);
  const float sink_weight = kSinks ? weight_of(__ldg(params.sinks + head), terms) : 0;
  const float sink_tangent = kSinks ? __ldg(params.sink_tangents + head) : 0;
  const float lse_tangent =
      softmax.lse_tangent(half, /*normalises=*/true, sink_weight, sink_tangent);
  const float factor =
      softmax.factor_of_output(half, softmax.rounded_sum(half), sink_weight, sink_tangent);
  if (exists && first == 0 && leads_quad()) {
    params.lse_tangent[work.flat_query(member, query)] = sees_keys ? lse_tangent : 0;
  }
  const float rescale = work.dropout().rescale * softmax.unit(half);
  JAX_GQA_UNROLL
  for (int group = 0; group < kValueDim / 8; ++group) {
    const auto pair_of = [&](const Strided& array) {
      return work.query_lines(array, member, problem.value_dim)
          .pair(query, first + fragment_column(group));
    };
    float2 output = pair_of(params.output).floats();
    if constexpr (!kFloat32) output = precise_pair(output, pair_of(params.low_bits).words[0]);
    sums.at(group, half, 0) = sums.at(group, half, 0) * rescale - factor * output.x;
    sums.at(group, half, 1) = sums.at(group, half, 1) * rescale - factor * output.y;
  }
  write_row(work.sequence().query_row(params.output_tangent, work.head(member), query) + first,
            exists ? problem.value_dim - first : 0, sums, half,
            [&](float x) { return sees_keys ? x : 0; });
}

JAX_GQA_KERNEL(kThreads, kResidentBlocks)
jax_gqa_portable_tangent(JAX_GQA_PARAMS TangentParams params) {
  TangentShared& shared = shared_memory<TangentShared>();
  const Problem& problem = params.problem;
  const Schedule::Item item = params.schedule.locate(block_index() / kValueParts);
  const Work work(params, item.part / problem.group, params.schedule.tiles - 1 - item.rank);
  const int member = item.part % problem.group, part = block_index() % kValueParts;

  const auto rows_of = [&](RowRoom<kHeadDim>& room, const Strided& array) {
    return RowOperand<kHeadDim>(room, work.query_lines(array, member, problem.head_dim),
                                work.first_row, work.wave_row);
  };
  RowOperand<kHeadDim> queries = rows_of(shared.queries, params.query);
  RowOperand<kHeadDim> query_tangents = rows_of(shared.query_tangents, params.query_tangent);
  QueryTerms terms[kSquares][kLaneRows];
  JAX_GQA_UNROLL
  for (int i = 0; i < kSquares * kLaneRows; ++i) {
    const int square = i / kLaneRows, half = i % kLaneRows;
    const int query = smaller(work.row(square, half), problem.queries - 1);
    terms[square][half] = terms_of(work, work.flat_query(member, query), 0);
  }
  SoftmaxTangent<> softmaxes[kSquares];
  JAX_GQA_UNROLL
  for (auto& softmax : softmaxes)
    softmax = SoftmaxTangent<>(ScoreMod(problem, work.flat_kv_head).tangent_unit());
  Fragment<kValueDim> sums[kSquares] = {};

  const auto load = [&](TangentStage& stage, Step step) {
    const int first = step.block * kColumnBlock;
    stage.start_keys(params, work, step, part);
    stage.tangents.for_scores.start_copies(work.key_lines(params.key_tangent, problem.head_dim),
                                           first);
    stage.tangents.for_weights.start_copies(
        work.key_lines(params.value_tangent, problem.value_dim).from(part * kValueDim), first);
  };
  const auto add = [&](const TangentStage& stage, Step step) {
    const int first = step.block * kColumnBlock;
    Scores weights[kSquares], tangents[kSquares];
    multiply_over_channels(weights, queries, stage.for_scores);
    multiply_over_channels(tangents, query_tangents, stage.for_scores);
    multiply_over_channels</*kAdds=*/true>(tangents, queries, stage.tangents.for_scores);
    JAX_GQA_UNROLL
    for (int square = 0; square < kSquares; ++square) {
      const ScoreHooks hooks = work.hooks(member, square);
      Scores &scores = weights[square], &own = tangents[square];
      hooks.score_mod.cap(scores, own, params.score_mod_tangents, work.flat_kv_head);
      hooks.add_bias_and_terms(scores, first);
      hooks.add_tangents(own, params.score_mod_tangents, work.flat_head(member), first);
      apply_score_mod(hooks.aux_reader(), scores, first, own);
      hooks.mask.apply(scores, first, work.blocks.is_full(step.block), step.state);
      scores.for_each([&](float& x, int, int half, int) {
        x = weight_of(x, hooks.score_mod, terms[square][half]);
      });
      softmaxes[square].apply(scores, own, /*may_be_hidden=*/true, /*normalises=*/true,
                              sums[square]);
      scores.for_each([&](float& weight, int group, int half, int odd) {
        if (!stage.kept.keeps(work.wave_row + 16 * square, group, half, odd))
          weight = own.at(group, half, odd) = 0;
      });
    }
    add_product_over_rows(sums, tangents, stage.for_weights);
    add_product_over_rows(sums, weights, stage.tangents.for_weights);
  };
  const auto start_rows = [&] {
    queries.start_loading();
    query_tangents.start_loading();
  };
  mainloop(shared.stages, work, {member, member + 1}, start_rows, load, add);

  JAX_GQA_UNROLL
  for (int i = 0; i < kSquares * kLaneRows; ++i) {
    const int square = i / kLaneRows, half = i % kLaneRows;
    write_results(params, work, member, part * kValueDim, work.row(square, half),
                  terms[square][half], softmaxes[square], sums[square], half);
  }
}

}  // namespace jax_gqa::portable
