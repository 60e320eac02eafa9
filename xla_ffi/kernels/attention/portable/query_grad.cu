// The queries' gradient. A block takes one tile of one head's queries, and keeps their sums in
// registers. It also leaves each query's terms for key_grad.cu.
#include "query_terms.cuh"

namespace jax_gqa::portable {

using HeadParts = Parts<kHeadDim>;

// `sums` is the gradient from channel `first` on, short of the scale and of dropout's rescale.
JAX_GQA_INLINE void write_results(const BackwardParams& params, const Work& work, int member,
                                  int query, int first, Fragment<HeadParts::kWidth>& sums,
                                  int half) {
  const Problem& problem = params.problem;
  if constexpr (kTracedScale) {
    const Lines queries = work.query_lines(params.query, member, problem.head_dim).from(first);
    const float part = quad_sum(partial_dot<HeadParts::kWidth>(
        [&](int group) { return queries.pair(query, fragment_column(group)).floats(); },
        [&](int group) { return float2{sums.at(group, half, 0), sums.at(group, half, 1)}; }));
    if (query < problem.queries && leads_quad()) {
      float& share = params.scale_grad[work.flat_query(member, query)];
      share = first == 0 ? part * work.dropout().rescale : share + part * work.dropout().rescale;
    }
  }
  const float factor = scale_of(problem, work.flat_kv_head) * work.dropout().rescale;
  write_row(work.sequence().query_row(params.query_grad, work.head(member), query) + first,
            query < problem.queries ? problem.head_dim - first : 0, sums, half,
            [&](float x) { return x * factor; });
}

JAX_GQA_KERNEL(kThreads, kResidentBlocks)
jax_gqa_portable_query_grad(JAX_GQA_PARAMS BackwardParams params) {
  GradientShared& shared = shared_memory<GradientShared>();
  const Problem& problem = params.problem;
  const Schedule::Item item = params.schedule.locate(block_index());
  const Work work(params, item.part / problem.group, params.schedule.tiles - 1 - item.rank);
  const int member = item.part % problem.group;

  GradientRows rows(shared, work, work.query_lines(params.query, member, problem.head_dim),
                    work.query_lines(params.output_grad, member, problem.value_dim));
  rows.start_loading();

  const auto row = [&](int i) { return work.row(i / kLaneRows, i % kLaneRows); };
  QueryTerms terms[kRowsOfLane];
  find_terms(params, work, member, terms);

  HeadParts::for_each([&](int first) {
    Fragment<HeadParts::kWidth> sums[kSquares] = {};
    const auto add = [&](const Stage& stage, Step step) {
      Scores weights[kSquares], grads[kSquares];
      const auto terms_at = [&](int square, int half, int) {
        return terms[square * kLaneRows + half];
      };
      rows.differentiate<GradOf::kScaledProducts>(stage, step, terms_at, weights, grads);
      add_product_over_rows(sums, grads, stage.for_scores.from(first));
    };
    mainloop(
        shared.stages, work, {member, member + 1}, [] {},
        [&](Stage& stage, Step step) { stage.start_keys(params, work, step); }, add);
    commit_copies();
    finish_copies<0>();  // of the rows, if there was no step

    JAX_GQA_UNROLL
    for (int i = 0; i < kRowsOfLane; ++i) {
      write_results(params, work, member, row(i), first, sums[i / kLaneRows], i % kLaneRows);
    }
  });
}

}  // namespace jax_gqa::portable
