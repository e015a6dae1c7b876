// Factored moments (Shazeer and Stern, 2018): a mean of squares for each row and each column of a
// matrix stands in for one for each element.
//
// A stage sums its terms along rows and columns. Once the ranks have added theirs up, the moments
// advance, and each sum is replaced by a factor. A row's times a column's is 1 / sqrt(the moment).
//
// The last two dimensions are the matrix. Each element of a vector is a matrix of its own. Every
// rank keeps all rows and columns.
#pragma once

#include "plan.h"

namespace fused_optim {

// In elements, so that every array of factors starts on a whole pack.
constexpr int64_t kFactorAlignment = 8;

FO_INLINE int64_t aligned_for_factors(int64_t count) {
  return ceil_div(count, kFactorAlignment) * kFactorAlignment;
}

// Whether every row begins on a whole pack, and so do the factors of its columns.
FO_INLINE bool has_aligned_rows(const Job& job) {
  const Factored& of = job.factored;
  return job.channels == 1 &&
         (of.own.columns | of.whole.columns | of.start.columns) % kFactorAlignment == 0;
}

// The sums of all rows, and then those of all columns.
FO_INLINE int64_t first_column_sum(Box whole) {
  return aligned_for_factors(whole.matrices * whole.rows);
}
FO_INLINE int64_t count_of_sums(Box whole) {
  return first_column_sum(whole) + aligned_for_factors(whole.matrices * whole.columns);
}

// A job's sums or factors, by the places of its own elements.
template <class Real>
struct Lines {
  const Factored& of;
  Real* all;

  FO_INLINE Lines(const Job& job, int moment)
      : of(job.factored), all(job.array<Real>(kFactors + moment)) {}

  FO_INLINE Real* row(int64_t matrix, int64_t row) const {
    return all + (of.start.matrices + matrix) * of.whole.rows + of.start.rows + row;
  }
  FO_INLINE Real* column(int64_t matrix, int64_t column) const {
    return all + first_column_sum(of.whole) + (of.start.matrices + matrix) * of.whole.columns +
           of.start.columns + column;
  }
};

// Of an element that is counted row by row.
FO_INLINE Box place_of(Box own, int64_t element) {
  const int64_t line = uint64_t(element) / uint64_t(own.columns);
  const int64_t matrix = own.matrices > 1 ? uint64_t(line) / uint64_t(own.rows) : 0;
  return {matrix, line - matrix * own.rows, element - line * own.columns};
}

// Where an element of a stack of matrices is, once each of them has been transposed.
FO_INLINE int64_t transposed(uint64_t element, uint64_t rows, uint64_t columns) {
  const uint64_t line = element / columns, matrix = line / rows;
  return (matrix * columns + element - line * columns) * rows + line - matrix * rows;
}

// Of an element that is counted as it lies in memory.
FO_INLINE Box place_of(const Job& job, int64_t element) {
  const Box own = job.factored.own;
  if (job.channels > 1) element = transposed(element, own.rows * own.columns, job.channels);
  return place_of(own, element);
}

// A tile is a few whole matrices, or a band of one's rows. On a GPU, it is a strip of that.
struct Tiling {
  static constexpr int kGpuColumns = 256, kGpuElements = 4096;

  Box size;
  int64_t bands, strips, tiles;

  FO_INLINE Tiling(const Job& job, bool is_on_gpu)
      : size(job.factored.own), bands(1), strips(1), tiles(0) {
    const Box own = job.factored.own;
    if (own.elements() == 0) return;
    if (is_on_gpu) size.columns = smaller<int64_t>(own.columns, kGpuColumns);
    const int64_t at_once = (is_on_gpu ? kGpuElements : 32768) / size.columns;
    size.matrices = larger<int64_t>(at_once / own.rows, 1);
    // Fewer bands leave fewer sums to join.
    const int64_t band = larger<int64_t>(is_on_gpu ? 256 : 64, at_once);
    size.rows = smaller(own.rows, band);
    if (!is_on_gpu && job.channels > 1) {  // a tile of the CPU is one run of memory
      size = {ceil_div<int64_t>(size.matrices, job.channels) * job.channels, own.rows, own.columns};
    }
    bands = ceil_div(own.rows, size.rows);
    strips = ceil_div(own.columns, size.columns);
    tiles = ceil_div(own.matrices, size.matrices) * bands * strips;
  }

  // Each strip has a part of every row's sum, and each band of every column's.
  FO_INLINE int64_t row_parts(Box own) const {
    return strips > 1 ? strips * own.matrices * own.rows : 0;
  }
  FO_INLINE int64_t parts(Box own) const {
    return row_parts(own) + (bands > 1 ? bands * own.matrices * own.columns : 0);
  }
};

// One tile of a job, and where its sums go. Rows and columns count from the tile's first.
template <class Real>
class LineTile {
 public:
  FO_INLINE LineTile(const Job& job, uint32_t index, bool is_on_gpu)
      : own_(job.factored.own),
        tiling_(job, is_on_gpu),
        strip_(index % uint32_t(tiling_.strips)),
        band_(index / uint32_t(tiling_.strips) % uint32_t(tiling_.bands)),
        lines_(job, factored_moment_of(job.stage)),
        parts_(static_cast<Real*>(job.arrays[kParts])) {
    const Box full = tiling_.size;
    const int64_t group = index / uint32_t(tiling_.strips * tiling_.bands);
    start = {group * full.matrices, band_ * full.rows, strip_ * full.columns};
    size = {smaller(full.matrices, own_.matrices - start.matrices),
            smaller(full.rows, own_.rows - start.rows),
            smaller(full.columns, own_.columns - start.columns)};
  }

  Box start, size;

  FO_INLINE int64_t first_element() const {
    return (start.matrices * own_.rows + start.rows) * own_.columns + start.columns;
  }

  FO_INLINE Real* row_sums(int64_t matrix) const {
    if (tiling_.strips > 1) return row_parts(strip_, matrix);
    return lines_.row(start.matrices + matrix, start.rows);
  }
  FO_INLINE Real* column_sums(int64_t matrix) const {
    if (tiling_.bands > 1) return column_parts(band_, matrix);
    return lines_.column(start.matrices + matrix, start.columns);
  }

  // Once all tiles have their sums. `Team` are the threads that share a tile.
  template <class Team>
  FO_INLINE void join(Team team) const {
    const int64_t rows = tiling_.strips > 1 && strip_ == 0 ? size.matrices * size.rows : 0;
    for (int64_t i = team.member(); i < rows; i += team.size()) {
      const int64_t matrix = i / size.rows, row = i % size.rows;
      *lines_.row(start.matrices + matrix, start.rows + row) =
          sum_of(row_parts(0, matrix) + row, tiling_.strips, own_.matrices * own_.rows);
    }
    const int64_t columns = tiling_.bands > 1 && band_ == 0 ? size.columns : 0;
    for (int64_t i = team.member(); i < columns; i += team.size()) {
      *lines_.column(start.matrices, start.columns + i) =
          sum_of(column_parts(0, 0) + i, tiling_.bands, own_.matrices * own_.columns);
    }
  }

 private:
  FO_INLINE Real* row_parts(int64_t strip, int64_t matrix) const {
    return parts_ + (strip * own_.matrices + start.matrices + matrix) * own_.rows + start.rows;
  }
  FO_INLINE Real* column_parts(int64_t band, int64_t matrix) const {
    return parts_ + tiling_.row_parts(own_) +
           (band * own_.matrices + start.matrices + matrix) * own_.columns + start.columns;
  }
  static FO_INLINE Real sum_of(const Real* first, int64_t count, int64_t distance) {
    double sum = 0;
    FO_PIPELINE
    for (int64_t i = 0; i < count; ++i) sum += first[i * distance];
    return Real(sum);
  }

  Box own_;
  Tiling tiling_;
  int64_t strip_, band_;
  Lines<Real> lines_;
  Real* parts_;
};

// Small matrices advance many at a time.
FO_INLINE int64_t matrices_that_advance_together(Box whole) {
  return whole.rows + whole.columns <= 64 ? 4096 / (whole.rows + whole.columns) : 1;
}

inline int64_t count_advancing_tiles(const Job& job) {
  const Box whole = job.factored.whole;
  if (whole.elements() == 0) return 0;
  return ceil_div(whole.matrices, matrices_that_advance_together(whole));
}

// Advances the moments of one such tile, and turns its sums into factors.
template <class Real, class Team>
FO_INLINE void advance_factors(const Job& job, Factoring by, int64_t tile, Team team) {
  const Box whole = job.factored.whole;
  const int moment = factored_moment_of(job.stage);
  const int64_t together = matrices_that_advance_together(whole), first = tile * together;
  const int64_t count = smaller(together, whole.matrices - first);
  Real* __restrict__ rows = job.array<Real>(kFactors + moment) + first * whole.rows;
  Real* __restrict__ columns =
      job.array<Real>(kFactors + moment) + first_column_sum(whole) + first * whole.columns;
  Real* __restrict__ of_rows = job.array<Real>(kLineMoment + 2 * moment) + first * whole.rows;
  const Real decay = Real(by.decay), rest = Real(1 - by.decay), eps = Real(by.eps);

  double total = 0;
  FO_PIPELINE
  for (int64_t i = team.member(); i < count * whole.rows; i += team.size()) {
    total += of_rows[i] = decay * of_rows[i] + rest * (rows[i] / Real(whole.columns) + eps);
  }
  if (job.is_vector) {
    for (int64_t i = team.member(); i < count; i += team.size()) {
      rows[i] = 1 / square_root(of_rows[i]);
      columns[i] = 1;
    }
    return;
  }

  Real* __restrict__ of_columns =
      job.array<Real>(kLineMoment + 2 * moment + 1) + first * whole.columns;
  FO_PIPELINE
  for (int64_t i = team.member(); i < count * whole.columns; i += team.size()) {
    of_columns[i] = decay * of_columns[i] + rest * (columns[i] / Real(whole.rows) + eps);
    columns[i] = 1 / square_root(of_columns[i]);
  }
  total = team.sum(total);  // which also waits for the other members' moments
  const auto set_rows = [&](int64_t begin, int64_t end, int64_t stride, double sum) {
    const Real mean = Real(sum / double(whole.rows));
    FO_PIPELINE
    for (int64_t i = begin; i < end; i += stride) rows[i] = 1 / square_root(of_rows[i] / mean);
  };
  if (whole.rows == 1) {  // it is its own mean, unless it has overflowed
    for (int64_t i = team.member(); i < count; i += team.size()) rows[i] = of_rows[i] / of_rows[i];
    return;
  }
  if (together == 1) return set_rows(team.member(), whole.rows, team.size(), total);
  for (int64_t matrix = team.member(); matrix < count; matrix += team.size()) {
    const int64_t begin = matrix * whole.rows, end = begin + whole.rows;
    double sum = 0;
    for (int64_t i = begin; i < end; ++i) sum += of_rows[i];
    set_rows(begin, end, 1, sum);
  }
}

}  // namespace fused_optim
