// Which rows the row traversal visits.
#pragma once

#include "job.h"

namespace fused_optim {

// Candidates index the gradient's rows. Unless that is sparse, they are the parameter's rows too.
struct RowSelection {
  const uint8_t* mask;
  const int64_t* row_indices;
  int64_t size, width;

  explicit FO_INLINE RowSelection(const Job& job)
      : mask(static_cast<const uint8_t*>(job.arrays[kMask])),
        row_indices(static_cast<const int64_t*>(job.arrays[kRowIndex])),
        size(job.size),
        width(job.width) {}

  FO_INLINE int64_t row(int64_t candidate) const {
    return row_indices ? row_indices[candidate] : candidate;
  }

  FO_INLINE bool is_visible(int64_t candidate) const {
    if (!row_indices) return mask[candidate];
    // The host cannot check indices on a GPU without waiting for it.
    const uint64_t index = uint64_t(row_indices[candidate]);
    const bool inside = index < uint64_t(size) && index * uint64_t(width) < uint64_t(size);
    return inside && (!mask || mask[index]);
  }
};

// Calls `visitor` with an unsigned integer as wide as the job's gradient elements.
template <class Visitor>
FO_INLINE void visit_grad_bits(const Job& job, Visitor visitor) {
  if (job.grad_bytes == 2) return visitor(uint16_t{});
  if (job.grad_bytes == 4) return visitor(uint32_t{});
  return visitor(uint64_t{});
}

// True unless the float with these bits is 0 or -0.
template <class Bits>
FO_INLINE bool is_nonzero(Bits bits) {
  return Bits(bits << 1) != 0;
}

}  // namespace fused_optim
