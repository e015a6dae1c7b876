#include "matrices.h"

#include "backends.h"
#include "claims.h"

namespace fused_optim::host {

void move_matrices(const Object& directions, const Object& offsets, const Object& batch,
                   const Object& sums, const MatrixScaling& scaling, bool goes_in) {
  Claims claims(true);
  const Tensor& matrices = claims.claim(batch, {"batch"}, true);
  const Tensor& flat = claims.claim(directions, {"directions"}, true);
  const Tensor& room = claims.claim(sums, {"sums"}, true);
  const int64_t count = offsets.size(), size = matrices.numel / larger<int64_t>(count, 1);
  const bool is_half = matrices.dtype == kTorch.float16;
  matrices.expect_room(is_half ? kTorch.float16 : kTorch.float32, matrices.device, 1);
  room.expect_room(kTorch.float64, matrices.device, count * kMostMatrixParts);

  MatrixOffsets places(count);
  for (int64_t i = 0; i < count; ++i) {
    places[i] = offsets[i].integer();
    flat.expect_room(kTorch.bfloat16, matrices.device, size, places[i]);
  }
  const WithoutLock unlocked;
  run_matrices(matrices.device,
               {reinterpret_cast<uint16_t*>(flat.data), matrices.data, is_half,
                reinterpret_cast<double*>(room.data), size, scaling},
               places, goes_in);
}

}  // namespace fused_optim::host
