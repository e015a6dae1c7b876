#include "matrices.h"

#include "backends.h"
#include "claims.h"

namespace fused_optim::host {

void move_matrices(const Object& directions, const Object& offsets, const Object& batch,
                   const Object& sums, const MatrixScaling& scaling, const Object& factors,
                   bool goes_in) {
  Claims claims(true);
  const Tensor& matrices = claims.claim(batch, {"batch"}, true);
  const Tensor& flat = claims.claim(directions, {"directions"}, true);
  const Tensor& room = claims.claim(sums, {"sums"}, true);
  const int64_t count = offsets.size(), size = matrices.numel / larger<int64_t>(count, 1);
  const bool is_half = matrices.dtype == kTorch.float16;
  matrices.expect_room(is_half ? kTorch.float16 : kTorch.float32, matrices.device, 1);
  room.expect_room(kTorch.float64, matrices.device, count * kMostMatrixParts);

  LineFactors of_lines;
  if (factors) {
    if (matrices.dim != 3 || matrices.sizes[0] != count) {
      matrices.label.refuse("a matrix for each offset", matrices.shape());
    }
    const Tensor& own = claims.claim(factors, {"factors"}, false);
    of_lines = {reinterpret_cast<const float*>(own.data), matrices.sizes[1], matrices.sizes[2]};
    own.expect_room(kTorch.float32, matrices.device,
                    count * larger(of_lines.height, of_lines.width));
  }

  MatrixOffsets places(count);
  for (int64_t i = 0; i < count; ++i) {
    places[i] = offsets[i].integer();
    flat.expect_room(kTorch.bfloat16, matrices.device, size, places[i]);
  }
  const WithoutLock unlocked;
  run_matrices(matrices.device,
               {reinterpret_cast<uint16_t*>(flat.data), matrices.data, is_half,
                reinterpret_cast<double*>(room.data), size, scaling, of_lines},
               places, goes_in);
}

void multiply_symmetric(const Object& left, const Object& right, const Object& out,
                        bool is_transposed, const Object& terms) {
  Claims claims(true);
  const Tensor& first = claims.claim(left, {"left"}, false);
  const Tensor& second = claims.claim(right, {"right"}, false);
  const Tensor& result = claims.claim(out, {"out"}, true);
  if (first.dim != 3 || first.device.is_cpu()) first.label.refuse("a GPU's batch", first.shape());
  const int64_t side = first.sizes[1 + is_transposed], depth = first.sizes[2 - is_transposed];
  first.expect_room(kTorch.float16, first.device, 1);
  second.expect_room(kTorch.float16, first.device, first.numel);
  result.expect_room(kTorch.float16, first.device, first.sizes[0] * side * side);
  if (terms[1].real() != 0 && (is_transposed || side != depth)) {
    first.label.refuse("squares, to add them to the product", first.shape());
  }
  const auto bits = [](const Tensor& tensor) { return reinterpret_cast<uint16_t*>(tensor.data); };
  const SymmetricProduct product{bits(first),
                                 bits(second),
                                 bits(result),
                                 int(first.sizes[0]),
                                 int(side),
                                 int(depth),
                                 is_transposed,
                                 float(terms[0].real()),
                                 float(terms[1].real()),
                                 float(terms[2].real())};
  const WithoutLock unlocked;
  run_symmetric(first.device, product);
}

}  // namespace fused_optim::host
