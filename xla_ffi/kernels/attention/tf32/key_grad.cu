// The keys' and values' gradients in TF32 on Hopper. Rows are keys, and columns are the queries of
// every head of the group.
#include "gradients.cuh"

namespace jax_gqa::tf32 {

JAX_GQA_KERNEL(kThreads, 1) jax_gqa_tf32_key_grad(JAX_GQA_PARAMS BackwardParams params) {
  run_pass(params, [&](Consumer& consumer, const Work& work, Range members) {
    const Problem& problem = params.problem;
    consumer.load_rows(params, work, 0);

    Sums sums[2] = {};
    consumer.mainloop(work, members, sums, [&](const Block& block, Scores(&products)[2]) {
      differentiate(work, block, [&](int, int column) { return block.terms[column]; }, products);
    });

    const auto write = [&](const Strided& array, int channels, Sums& of_side, float factor) {
      JAX_GQA_UNROLL
      for (int half = 0; half < kLaneRows; ++half) {
        const int key = work.row(0, half);
        write_sums(work.sequence().key_row(array, work.kv_head, key),
                   key < problem.keys ? channels : 0, of_side, half,
                   [&](float x) { return x * factor; });
      }
    };
    const float rescale = work.dropout().rescale, scale = scale_of(problem, work.flat_kv_head);
    write(params.key_grad, problem.head_dim, sums[kForScores], scale * rescale);
    write(params.value_grad, problem.value_dim, sums[kForWeights], rescale);
  });
}

}  // namespace jax_gqa::tf32
