// Moves matrices from a step's directions into a batch for Muon's iteration, or back.
#pragma once

#include "core/matrices.h"
#include "python.h"

namespace fused_optim::host {

// `batch` is [matrices, rows, columns], and `offsets` has the place of each among `directions`.
void move_matrices(const Object& directions, const Object& offsets, const Object& batch,
                   const Object& sums, const MatrixScaling& scaling, bool goes_in);

}  // namespace fused_optim::host
