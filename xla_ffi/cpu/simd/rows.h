// Moves rows between XLA's buffers and scratch matrices. Only this file knows the element type.
#pragma once

#include "elements.h"

namespace jax_gqa::cpu {
namespace {

// The rows of one head of one batch entry.
template <class Real>
class HeadRows {
 public:
  HeadRows(ffi::DataType type, const Strided& array, i64 batch, int head, int channels)
      : type_(type), array_(array), batch_(batch), head_(head), channels_(channels) {}

  // to[i] = row rows.begin + i
  void read(Range rows, Matrix<Real>& to) const {
    for (int row = rows.begin; row < rows.end; ++row) {
      Real* wide = to[row - rows.begin];
      if (holds<ffi::BF16>()) {
        widen<BFloat16>(at<u16>(row), wide);
      } else if (holds<ffi::F16>()) {
        widen<Float16>(at<u16>(row), wide);
      } else {
        const Real* from = at<Real>(row);
        for (int channel = 0; channel < channels_; ++channel) wide[channel] = from[channel];
      }
    }
  }

  void write(int row, const Real* wide) const {
    if (holds<ffi::BF16>()) {
      narrow<BFloat16>(wide, at<u16>(row));
    } else if (holds<ffi::F16>()) {
      narrow<Float16>(wide, at<u16>(row));
    } else {
      std::copy_n(wide, channels_, at<Real>(row));
    }
  }

  void write_zeros(int row) const {
    if (holds<ffi::BF16>() || holds<ffi::F16>()) {
      std::fill_n(at<u16>(row), channels_, u16(0));
    } else {
      std::fill_n(at<Real>(row), channels_, Real(0));
    }
  }

 private:
  template <ffi::DataType kNarrowType>
  bool holds() const {
    return std::is_same_v<Real, float> && type_ == kNarrowType;
  }

  template <class Element>
  Element* at(int row) const {
    return array_.row<Element>(batch_, head_, row);
  }

  template <class Format>
  void widen(const u16* from, Real* to) const {
    for (int channel = 0; channel < channels_; ++channel) {
      to[channel] = Format::widen(from[channel]);
    }
  }

  template <class Format>
  void narrow(const Real* from, u16* to) const {
    for (int channel = 0; channel < channels_; ++channel) {
      to[channel] = Format::narrow(float(from[channel]));
    }
  }

  ffi::DataType type_;
  Strided array_;
  i64 batch_;
  int head_;
  int channels_;
};

// to[c][r] = from[r][c]
template <class Real>
void transpose(const Matrix<Real>& from, int rows, int columns, Matrix<Real>& to) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) to[column][row] = from[row][column];
  }
}

template <class Real>
void clear(Matrix<Real>& matrix, Range rows) {
  if (!rows.empty()) std::fill(matrix[rows.begin], matrix[rows.end], Real(0));
}

}  // namespace
}  // namespace jax_gqa::cpu
