// Which rows the row traversal visits, and where their elements lie.
#pragma once

#include "job.h"

namespace fused_optim {

// Candidates index the gradient's rows. Unless that is sparse, they are the parameter's rows too.
struct RowSelection {
  const uint8_t* mask;         // null if it hides nothing
  const int64_t* row_indices;  // of a sparse gradient; the first of equal ones has their sum
  int64_t rows;

  static FO_INLINE RowSelection of(const Job& job) {
    return {static_cast<const uint8_t*>(job.arrays[kMask]),
            static_cast<const int64_t*>(job.arrays[kRowIndex]), job.rows};
  }

  FO_INLINE int64_t row(int64_t candidate) const {
    return row_indices ? row_indices[candidate] : candidate;
  }

  // The host cannot check indices on a GPU without waiting for it.
  FO_INLINE bool shows(int64_t row) const {
    return uint64_t(row) < uint64_t(rows) && (!mask || mask[row]);
  }

  FO_INLINE bool is_visible(int64_t candidate) const {
    const bool repeats = row_indices && candidate > 0 && row(candidate - 1) == row(candidate);
    return !repeats && shows(row(candidate));
  }
};

// Calls `visitor` with an unsigned integer as wide as the job's gradient elements.
template <class Visitor>
FO_INLINE void visit_grad_bits(const Job& job, Visitor visitor) {
  if (bytes_of(job.grad_storage) == 2) return visitor(uint16_t{});
  if (bytes_of(job.grad_storage) == 4) return visitor(uint32_t{});
  return visitor(uint64_t{});
}

// True unless the float with these bits is 0 or -0.
template <class Bits>
FO_INLINE bool is_nonzero(Bits bits) {
  return Bits(bits << 1) != 0;
}

}  // namespace fused_optim
