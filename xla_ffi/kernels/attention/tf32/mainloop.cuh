// The loop of every TF32 pass. docs/internals/tf32-kernels.md explains the design.
//
// A persistent, warp-specialised kernel. Each consumer warpgroup keeps 64 rows, and blocks of
// columns stream past. While one works on its scores, the others' products run.
#pragma once

#include "producer.cuh"

namespace jax_gqa::tf32 {

using Sums = Fragment<kHeadDim>;

// One step, as a warp sees it.
struct Block : Step {
  bool is_full;
  const QueryTerms* terms;  // of the columns, if those are queries
  const ConsumerKeptBits& kept;

  JAX_GQA_INLINE int first_column() const { return block * kColumnBlock; }
  JAX_GQA_INLINE bool keeps(int group, int half, int odd) const {
    return kept.keeps(16 * warp_in_group(), group, half, odd);
  }
};

class Consumer {
 public:
  JAX_GQA_INLINE Consumer(Shared& shared, int index) : shared_(shared), index_(index) {}

  template <class Params>
  JAX_GQA_INLINE void load_rows(const Params& params, const Work& work, int member) {
    const int own = 32 * (warp_in_group() / 2);
    Tf32Rows<32, kHeadDim> rows[kProducts];
    JAX_GQA_UNROLL
    for (int side = 0; side < kProducts; ++side)
      rows[side] = load<32>(lines_of<true>(params, work, member, side), first_row(work) + own);
    sync();  // the last tile's products are over
    JAX_GQA_UNROLL
    for (int side = 0; side < kProducts; ++side) rows[side].write(shared_.rows[index_][side], own);
    publish_shared_stores();
    sync();
    JAX_GQA_UNROLL
    for (int side = 0; side < kProducts; ++side) rows_[side].take(shared_.rows[index_][side], 0);
  }

  // At each step, weigh(block, products) turns the products over channels into the left operands
  // of those over columns, in place. These are added to `sums`.
  template <class Weigh>
  JAX_GQA_INLINE void mainloop(const Work& work, Range members, Sums (&sums)[kSums], Weigh weigh) {
    const Range rows = {first_row(work), first_row(work) + kConsumerRows};
    const Range visible = visible_blocks(by_row(work.bounds), rows);
    const Range full = full_blocks(by_row(work.bounds), rows);
    for_each_step(work, members, [&](Step step) {
      const u32 stage = shared_.column_pipe.wait(count_);
      if (visible.contains(step.block)) {
        Scores products[kProducts];
        multiply_over_channels(products, stage, work, step);
        const u32 of_terms = kKeysAreRows ? shared_.transposed_pipe.wait(count_) : 0;
        const bool is_full =
            kSegments ? work.blocks.is_full(step.block) : full.contains(step.block);
        weigh(Block{step, is_full, shared_.terms[of_terms], kept()}, products);
        add_products_over_columns(sums, products);
      } else {  // only other consumers see it
        shared_.column_pipe.release(count_);
        shared_.transposed_pipe.wait(count_);
      }
      shared_.transposed_pipe.release(count_++);
    });
  }

 private:
  JAX_GQA_INLINE void sync() const { sync_warpgroup(1 + index_); }
  JAX_GQA_INLINE int first_row(const Work& work) const {
    return work.first_row + kConsumerRows * index_;
  }
  JAX_GQA_INLINE ConsumerKeptBits& kept() const { return shared_.kept[index_][count_ % 2]; }

  JAX_GQA_INLINE void multiply_over_channels(Scores (&products)[kProducts], u32 stage,
                                             const Work& work, Step step) {
    JAX_GQA_UNROLL
    for (int side = 0; side < kProducts; ++side) {
      start_product<2 * kHeadDim>(products[side], rows_[side],
                                  shared_.columns[stage][side].over_channels());
    }
    if constexpr (kDropout) {  // while they run
      const int row = first_row(work), column = step.block * kColumnBlock;
      kept().draw({work.inputs.problem, work.flat_head(step.member)}, kKeysAreRows ? column : row,
                  kKeysAreRows ? row : column);
      sync();
    }
    finish_products<0>(products[0], products[kProducts - 1]);
    shared_.column_pipe.release(count_);
  }

  JAX_GQA_INLINE void add_products_over_columns(Sums (&sums)[kSums], Scores (&left)[kProducts]) {
    PackedFragment<2 * kColumnBlock> operands[kSums];
    JAX_GQA_UNROLL
    for (int i = 0; i < kSums; ++i) operands[i] = tf32_operand(left[other_side(kFirstSum + i)]);
    const u32 stage =  // if it has terms, it has arrived
        kKeysAreRows ? count_ % kTransposedStages : shared_.transposed_pipe.wait(count_);
    JAX_GQA_UNROLL
    for (int i = 0; i < kSums; ++i)
      start_adding_product(sums[i], operands[i], shared_.transposed[stage][i].over_channels());
    finish_products<0>(sums[0], operands[0], sums[kSums - 1], operands[kSums - 1]);
  }

  Shared& shared_;
  const int index_;
  u32 count_ = 0;  // of steps, over the block's whole life
  HeldRows<RowTile, 2 * kHeldChannels> rows_[kProducts];
};

// Writes convert(x) for each element of one of this lane's rows, which has `channels`.
template <class Convert>
JAX_GQA_INLINE void write_sums(Element* line, int channels, Sums& sums, int half, Convert convert) {
  for_each_vector(sums, half, [&](int channel, float4 x) {
    const auto word = [&](float sum) { return __float_as_uint(convert(sum)); };
    const u32 words[] = {word(x.x), word(x.y), word(x.z), word(x.w)};
    if (channel < channels) store_vector(line + channel, words);
  });
}

// The whole kernel. Each consumer calls consume(consumer, work, members) for each tile.
template <class Params, class Consume>
JAX_GQA_INLINE void run_pass(const Params& params, Consume consume) {
  Shared& shared = shared_memory<Shared>();
  if (thread_index() == 0) shared.init_barriers();
  publish_barriers();
  if (const int role = warpgroup(); role == kConsumers) {
    set_registers<kProducerRegisters>();
    if (warp_in_group() < ColumnRegisters::kWarps) {
      produce<kForScores>(params, shared);
    } else {
      produce<kForWeights>(params, shared);
    }
  } else {
    set_registers<kConsumerRegisters>();
    Consumer consumer(shared, role);
    for_each_tile(params, shared, /*claims=*/false,
                  [&](const Work& work, Range members) { consume(consumer, work, members); });
  }
}

}  // namespace jax_gqa::tf32
