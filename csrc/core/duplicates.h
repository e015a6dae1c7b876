// Sums the entries of a sparse gradient that belong to one row, in float32 at least.
//
// The order of the additions follows from the indices alone. One pass sums inside chunks of the
// sorted entries, and a second joins the chunks, so a frequent row does not hold up one thread
// long.
#pragma once

#include "row_selection.h"

namespace fused_optim {

struct Duplicates {
  static constexpr int64_t kChunk = 32;

  RowSelection selection;  // its indices are sorted
  const int64_t* order;    // the entry of `values` that each of them came from
  const void* values;
  void* sums;  // the first entry of a visible row gets its sum, and all others zero
  int64_t count, width;
  StorageId storage;

  FO_INLINE int64_t chunks() const { return ceil_div(count, kChunk); }

  // Each pass visits every column of every chunk, in any order.
  template <class Storage, class Real>
  FO_INLINE void sum_inside(int64_t chunk, int64_t first_column, int64_t end_column) const {
    const int64_t first = chunk * kChunk, end = smaller(first + kChunk, count);
    for (int64_t entry = first, head = first; entry < end; ++entry) {
      head = selection.row(entry) == selection.row(head) ? head : entry;
      const auto* from = static_cast<const typename Storage::Bits*>(values) + order[entry] * width;
      Real *own = at<Real>(entry), *sum = at<Real>(head);
      const bool shown = selection.shows(selection.row(entry));
      for (int64_t column = first_column; column < end_column; ++column) {
        const Real value = shown ? Storage::load(from[column]) : 0;
        const Real total = head == entry ? value : sum[column] + value;
        own[column] = 0;
        sum[column] = total;
      }
    }
  }

  // The chunk in which a row begins collects what the later ones have of it.
  template <class Real>
  FO_INLINE void join(int64_t chunk, int64_t first_column, int64_t end_column) const {
    const int64_t first = chunk * kChunk, end = first + kChunk;
    if (end >= count || selection.row(end) != selection.row(end - 1)) return;
    const int64_t row = selection.row(end);
    if (first > 0 && selection.row(first - 1) == row) return;
    int64_t head = first;
    while (selection.row(head) != row) ++head;
    // With its end known and its sum in a register, a GPU can overlap the loads of a long run.
    const int64_t beyond = end_of_run(end);
    for (int64_t column = first_column; column < end_column; ++column) {
      Real sum = at<Real>(head)[column];
      for (int64_t later = end; later < beyond; later += kChunk) sum += at<Real>(later)[column];
      for (int64_t later = end; later < beyond; later += kChunk) at<Real>(later)[column] = 0;
      at<Real>(head)[column] = sum;
    }
  }

  FO_INLINE void run_pass(int pass, int64_t chunk, int64_t first, int64_t end) const {
    if (storage == StorageId::kFloat64) {
      return pass ? join<double>(chunk, first, end)
                  : sum_inside<Float64, double>(chunk, first, end);
    }
    if (pass) return join<float>(chunk, first, end);
    if (storage == StorageId::kFloat32) return sum_inside<Float32, float>(chunk, first, end);
    if (storage == StorageId::kFloat16) return sum_inside<Float16, float>(chunk, first, end);
    sum_inside<BFloat16, float>(chunk, first, end);
  }

 private:
  // The start of the first later chunk that begins with another row. It may lie beyond `count`.
  FO_INLINE int64_t end_of_run(int64_t chunk_start) const {
    const int64_t row = selection.row(chunk_start);
    const auto continues = [&](int64_t entry) {
      return entry < count && selection.row(entry) == row;
    };
    int64_t last = chunk_start, leap = kChunk;
    for (; continues(last + leap); leap *= 2) last += leap;
    while ((leap /= 2) >= kChunk) last += continues(last + leap) ? leap : 0;
    return last + kChunk;
  }

  template <class Real>
  FO_INLINE Real* at(int64_t entry) const {
    return static_cast<Real*>(sums) + entry * width;
  }
};

}  // namespace fused_optim
