// Sums along rows and columns, and what becomes of those sums. No rule adds to it.
#include "factors.h"

#include <algorithm>

#include "memory.h"

namespace fused_optim::cpu {
namespace {

struct OneThread {
  static int64_t member() { return 0; }
  static int64_t size() { return 1; }
  static double sum(double own) { return own; }
};

template <class Real>
FO_INLINE void sum_lines_of(const Job& job, int64_t index, const TermSource& source) {
  const LineTile<Real> tile(job, uint32_t(index), false);
  const Box size = tile.size;
  // Unless other ranks have parts of them, the sums of a tile's matrices follow one another.
  const Factored& of = job.factored;
  const bool are_whole = of.own.rows == of.whole.rows && of.own.columns == of.whole.columns;
  const int64_t together = are_whole ? size.matrices : 1;
  for (int64_t matrix = 0; matrix < size.matrices; matrix += together) {
    std::fill_n(tile.row_sums(matrix), together * size.rows, Real(0));
    std::fill_n(tile.column_sums(matrix), together * size.columns, Real(0));
  }
  const int64_t first = tile.first_element(), end = first + size.elements();
  Box at{};
  for (int64_t run = first / kBlockSize * kBlockSize; run < end; run += kWidenedElements) {
    alignas(kCacheLine) Real terms[kWidenedElements];
    const LoopIndex count = smaller(kWidenedElements, end - run);
    source(run, run + count, terms);
    const LoopIndex before = larger<int64_t>(first - run, 0);
    if (count_interleaved(job) > 1) {
      const auto add = [&](LoopIndex i, Real& row, Real& column) {
        row += terms[before + i], column += terms[before + i];
      };
      visit_interleaved<Real>(job, factored_moment_of(job.stage), run + before, count - before,
                              add);
      continue;
    }
    for (LoopIndex done = before, length; done < count; done += length) {
      length = smaller(count - done, size.columns - at.columns);
      Real* of_columns = tile.column_sums(at.matrices) + at.columns;
      FO_INDEPENDENT
      for (LoopIndex i = 0; i < length; ++i) of_columns[i] += terms[done + i];
      tile.row_sums(at.matrices)[at.rows] += sum_in_lanes(terms + done, length);
      if ((at.columns += length) < size.columns) continue;
      at.columns = 0;
      if (++at.rows == size.rows) at.rows = 0, ++at.matrices;
    }
  }
}

bool is_double(const Job& job) { return job.format.weight == StorageId::kFloat64; }

}  // namespace

void sum_lines(const Job& job, int64_t tile, const TermSource& terms) {
  with_chosen_set([&]<class Set>(Set) {
    return is_double(job) ? compiled<Set, sum_lines_of<double>>
                          : compiled<Set, sum_lines_of<float>>;
  })(job, tile, terms);
}

void join_lines(const Job& job, int64_t tile) {
  if (is_double(job)) return LineTile<double>(job, uint32_t(tile), false).join(OneThread{});
  LineTile<float>(job, uint32_t(tile), false).join(OneThread{});
}

void advance_lines(const Job& job, Factoring by, int64_t tile) {
  if (is_double(job)) return advance_factors<double>(job, by, tile, OneThread{});
  advance_factors<float>(job, by, tile, OneThread{});
}

}  // namespace fused_optim::cpu
