// The running sums of dk or dv over all query blocks.
#pragma once

#include "rows.h"

namespace jax_gqa::cpu {
namespace {

// They live in the result itself if that has type Real, else in a wide copy of it.
// `kv_index` counts over [batch, kv_heads].
template <class Real>
class KeySums {
 public:
  KeySums(const AttentionCall& call, const Strided& result, int channels)
      : call_(call), result_(result), sums_(result), channels_(channels) {
    if (call.type == ffi::F32 || call.type == ffi::F64) return;
    const i64 per_head = i64(call.shape.keys) * channels;
    const i64 per_batch = call.shape.kv_heads * per_head;
    wide_copy_.reset(new Real[call.shape.batch * per_batch]);
    sums_ = {wide_copy_.get(), per_batch, per_head, channels};
  }

  void clear(i64 kv_index) const {
    Real* sums = first_row(kv_index);
    for (int key = 0; key < call_.shape.keys; ++key) {
      std::fill_n(sums + key * sums_.row_stride, channels_, Real(0));
    }
  }

  void add(i64 kv_index, Range keys, const Matrix<Real>& terms) const {
    Real* sums = first_row(kv_index) + keys.begin * sums_.row_stride;
    for (int key = 0; key < keys.size(); ++key, sums += sums_.row_stride) {
      for (int channel = 0; channel < channels_; ++channel) sums[channel] += terms[key][channel];
    }
  }

  void write_result(i64 kv_index) const {
    if (!wide_copy_) return;
    const int kv_heads = call_.shape.kv_heads;
    const HeadRows<Real> result(call_.type, result_, kv_index / kv_heads, int(kv_index % kv_heads),
                                channels_);
    const Real* sums = first_row(kv_index);
    for (int key = 0; key < call_.shape.keys; ++key) {
      result.write(key, sums + key * sums_.row_stride);
    }
  }

 private:
  Real* first_row(i64 kv_index) const {
    return sums_.row<Real>(kv_index / call_.shape.kv_heads, kv_index % call_.shape.kv_heads, 0);
  }

  const AttentionCall& call_;
  Strided result_;
  Strided sums_;
  int channels_;
  std::unique_ptr<Real[]> wide_copy_;
};

}  // namespace
}  // namespace jax_gqa::cpu
