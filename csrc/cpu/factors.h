// Factored moments on the CPU.
#pragma once

#include <functional>

#include "core/factors.h"
#include "kernels.h"

namespace fused_optim::cpu {

// How many matrices take turns in memory. Those of one element all do, as in a vector.
FO_INLINE int64_t count_interleaved(const Job& job) {
  const Box own = job.factored.own;
  return own.rows * own.columns == 1 ? own.matrices : job.channels;
}

// Of such matrices. Calls `visitor` with the number of each element from `first` on, and
// with its row's and its column's sum or factor.
template <class Real, class Visitor>
FO_INLINE void visit_interleaved(const Job& job, int moment, int64_t first, LoopIndex count,
                                 Visitor visitor) {
  const Lines<Real> lines(job, moment);
  const Box whole = job.factored.whole;
  const int64_t together = count_interleaved(job);
  for (LoopIndex done = 0, length; done < count; done += length) {
    const Box at = place_of(job, first + done);
    length = smaller(count - done, together - at.matrices % together);
    Real *row = lines.row(at.matrices, at.rows), *column = lines.column(at.matrices, at.columns);
    for (LoopIndex i = 0; i < length; ++i) {
      visitor(done + i, row[i * whole.rows], column[i * whole.columns]);
    }
  }
}

// Of `count` elements from `first` on.
template <class Real>
FO_INLINE void gather_factors(const Job& job, int moment, int64_t first, LoopIndex count,
                              Real* to) {
  if (!job.arrays[kFactors + moment]) {
    for (LoopIndex i = 0; i < count; ++i) to[i] = 1;
    return;
  }
  if (count_interleaved(job) > 1) {
    return visit_interleaved<Real>(
        job, moment, job.first_element + first, count,
        [&](LoopIndex i, Real row, Real column) { to[i] = row * column; });
  }
  const Lines<Real> lines(job, moment);
  const Box own = job.factored.own;
  Box at = place_of(own, job.first_element + first);
  for (LoopIndex done = 0, length; done < count; done += length) {
    length = smaller(count - done, own.columns - at.columns);
    const Real of_row = *lines.row(at.matrices, at.rows);
    const Real* of_columns = lines.column(at.matrices, at.columns);
    FO_INDEPENDENT
    for (LoopIndex i = 0; i < length; ++i) to[done + i] = of_row * of_columns[i];
    at.columns = 0;
    if (++at.rows == own.rows) at.rows = 0, ++at.matrices;
  }
}

// `terms` gives those of at most kWidenedElements elements, the first of which begins a block.
using TermSource = std::function<void(int64_t first, int64_t end, void* terms)>;

void sum_lines(const Job& job, int64_t tile, const TermSource& terms);
void join_lines(const Job& job, int64_t tile);
void advance_lines(const Job& job, Factoring by, int64_t tile);

}  // namespace fused_optim::cpu
