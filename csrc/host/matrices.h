// What Muon's iteration asks of the library, on batches of equal matrices.
#pragma once

#include "core/matrices.h"
#include "python.h"

namespace fused_optim::host {

// Into `batch`, or back. `offsets` has the place of each matrix among `directions`.
void move_matrices(const Object& directions, const Object& offsets, const Object& batch,
                   const Object& sums, const MatrixScaling& scaling, const Object& factors,
                   bool goes_in);

// `terms` are the three factors of a SymmetricProduct.
void multiply_symmetric(const Object& left, const Object& right, const Object& out,
                        bool is_transposed, const Object& terms);

}  // namespace fused_optim::host
