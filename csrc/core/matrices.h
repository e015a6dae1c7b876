// Batches of equal matrices for Muon's iteration: moving them from and to the bfloat16 directions
// of a step, and their symmetric products.
#pragma once

#include <vector>

#include "formats/storage.h"

namespace fused_optim {

// _muon/iteration.py says why it has these numbers.
struct MatrixScaling {
  double eps;
  double least_norm;  // a matrix that eps would leave smaller than this is iterated at this norm
  double into_batch;
  double out_of_batch;

  // The root of the factor, since the factor for a tiny norm is beyond float32.
  FO_INLINE float root_going_in(double norm) const {
    return norm == 0 ? 0 : float(sqrt(into_batch * iterated_norm(norm) / norm));
  }
  FO_INLINE float root_coming_out(double norm) const {
    return norm == 0 ? 0 : float(sqrt(out_of_batch * wanted_norm(norm) / iterated_norm(norm)));
  }

 private:
  FO_INLINE double wanted_norm(double norm) const { return norm / larger(norm, eps); }
  FO_INLINE double iterated_norm(double norm) const {
    return larger(wanted_norm(norm), least_norm);
  }
};

// A matrix is cut into at most this many parts, each with a sum of squares of its own.
constexpr int kMostMatrixParts = 256;

// NorMuon's, for the matrices that come out: one for each row, or for each column of a wide matrix.
struct LineFactors {
  const float* values = nullptr;
  int64_t height = 0, width = 0;

  FO_INLINE float at(int64_t matrix, int64_t row, int64_t column) const {
    return height >= width ? values[matrix * height + row] : values[matrix * width + column];
  }
};

struct MatrixBatch {
  uint16_t* directions;
  void* batch;
  bool is_half;  // whether the batch is float16 or float32
  double* sums;  // kMostMatrixParts for each matrix, kept from going in until coming out
  int64_t size;  // of one matrix
  MatrixScaling scaling;
  LineFactors factors;

  FO_INLINE int64_t part_size() const {
    constexpr int64_t kUnit = 8192;
    return ceil_div(size, kUnit * kMostMatrixParts) * kUnit;
  }
  FO_INLINE int parts() const { return int(ceil_div(size, part_size())); }
};

// Where each matrix begins among the directions.
using MatrixOffsets = std::vector<int64_t>;

// out = of_product * left right^T + of_left * left + of_identity * I, for `count` float16 matrices.
// The part above the diagonal is a copy of that below.
struct SymmetricProduct {
  const uint16_t *left, *right;  // [count, side, depth], or [count, depth, side] if transposed
  uint16_t* out;
  int count, side, depth;
  bool is_transposed;
  float of_product, of_left, of_identity;
};

// Where an iteration has diverged, the direction is zero. A direction that was not finite to begin
// with has a root of NaN.
template <class From, class To>
FO_INLINE auto rescaled(typename From::Bits stored, float root, float factor = 1) {
  const float value = From::load(stored);
  return
      typename To::Bits(To::store(choose(value - value == 0, value, 0.0f) * factor * root * root));
}

// In double, where no square overflows or underflows.
FO_INLINE double square_of_bfloat16(uint32_t stored) {
  const double value = BFloat16::load(stored);
  return value * value;
}

}  // namespace fused_optim
