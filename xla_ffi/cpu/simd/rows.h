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

// to[c][r] = from[r][c], in squares of 128 bits a side, for which both must have room.
template <class Real>
void transpose(const Matrix<Real>& from, int rows, int columns, Matrix<Real>& to) {
  constexpr int kSide = 16 / sizeof(Real);
  using Line = Vector<Real, kSide>;
  for (int row = 0; row < rows; row += kSide) {
    for (int column = 0; column < columns; column += kSide) {
      const auto read = [&](int i) { return load<Real, kSide>(from[row + i] + column); };
      const auto write = [&](int i, Line line) { store<Real, kSide>(to[column + i] + row, line); };
      const Line a = read(0), b = read(1);
      if constexpr (kSide == 2) {
        write(0, Line{a[0], b[0]});
        write(1, Line{a[1], b[1]});
      } else {
        const Line c = read(2), d = read(3);
        const Line ab01{a[0], b[0], a[1], b[1]}, ab23{a[2], b[2], a[3], b[3]};
        const Line cd01{c[0], d[0], c[1], d[1]}, cd23{c[2], d[2], c[3], d[3]};
        write(0, Line{ab01[0], ab01[1], cd01[0], cd01[1]});
        write(1, Line{ab01[2], ab01[3], cd01[2], cd01[3]});
        write(2, Line{ab23[0], ab23[1], cd23[0], cd23[1]});
        write(3, Line{ab23[2], ab23[3], cd23[2], cd23[3]});
      }
    }
  }
}

template <class Real>
void clear(Matrix<Real>& matrix, Range rows) {
  if (!rows.empty()) std::fill(matrix[rows.begin], matrix[rows.end], Real(0));
}

}  // namespace
}  // namespace jax_gqa::cpu
