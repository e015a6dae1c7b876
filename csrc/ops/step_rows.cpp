// The parts of a step that only the row traversal has: masks, row counters and sparse gradients.
#include <algorithm>

#include "dtypes.h"
#include "step.h"

namespace fused_optim::ops {

bool Step::is_sparse(AtenTensorHandle tensor) {
  int32_t layout = 0;
  aoti_torch_get_layout(tensor, &layout);
  return layout == kTorch.sparse_coo;
}

void Step::add_rows(Parameter& p) {
  if (p.param.dim == 0) p.param.label.refuse("at least one dimension", "shape []");
  const int64_t rows = p.param.sizes[0];
  p.job.candidates = rows;
  p.job.width = rows == 0 ? 0 : p.job.size / rows;

  const auto expect_one_per_row = [&](const Tensor& tensor, const char* advice) {
    if (tensor.numel == rows && tensor.dim > 0 && tensor.sizes[0] == rows) return;
    tensor.label.refuse(
        "shape [" + std::to_string(rows) + "], an element for each row of " + p.param.label.text(),
        tensor.shape() + advice);
  };

  if (!request_.masks.empty()) {
    const bool shared = request_.masks.size() == 1;
    const Tensor& mask = claim(request_.masks[shared ? 0 : p.index], {"mask"}, false);
    expect_one_per_row(mask, "");
    if (mask.is_complex()) mask.label.refuse("a real dtype", dtype_name(mask.dtype));
    if (!shared || !p.work.mask) {
      if (mask.device.is_cpu()) p.work.reader.refuse_if_capturing(mask);
      const bool is_bytes = mask.dtype == kTorch.uint8 || mask.dtype == kTorch.int8;
      p.work.mask = staging_.data(mask, nullptr, is_bytes ? mask.dtype : kTorch.boolean,
                                  p.param.device, false);
    }
    p.job.arrays[kMask] = p.work.mask;
  }
  if (p.flags & kPerRowSteps) {
    const Tensor& steps = next_state(p, "row_step");
    steps.expect_dtype(kTorch.float32);
    expect_one_per_row(steps, "; rebuild row_step with the other states when rows change");
    p.job.arrays[kRowStep] = staging_.data(steps, nullptr, steps.dtype, steps.device, true);
  }
}

void Step::add_sparse_grad(Parameter& p, FormatId format) {
  const Label label{"grads", p.index};
  const auto part = [&](const char* name, AtenTensorHandle tensor) {
    return sparse_parts_
        .emplace_back(torch::stable::detail::to<AtenTensorHandle>(call_aten(name, tensor)))
        .get();
  };
  // Coalescing makes the rows distinct, so no two threads step the same one.
  const AtenTensorHandle grad = part("aten::coalesce", request_.grads[p.index]);
  const Tensor& indices = claim(part("aten::_indices", grad), label, false);
  const Tensor& values = claim(part("aten::_values", grad), label, p.work.controls.unscales);

  int64_t dim = 0, *sizes = nullptr;
  check(aoti_torch_get_dim(grad, &dim) | aoti_torch_get_sizes(grad, &sizes), "give a shape");
  if (!std::equal(sizes, sizes + dim, p.param.sizes, p.param.sizes + p.param.dim)) {
    label.refuse("shape " + p.param.shape(), shape_text(sizes, dim));
  }
  if (indices.sizes[0] != 1) label.refuse("one sparse dimension", std::to_string(indices.sizes[0]));
  values.expect_device(p.param.device);
  p.job.narrow_grad = is_narrow_grad(values, p.param, format);
  place(p, kGrad, values, values.dtype, p.work.controls.unscales);

  auto* rows =
      static_cast<int64_t*>(staging_.data(indices, nullptr, kTorch.int64, indices.device, false));
  for (int64_t i = 0; indices.device.is_cpu() && i < indices.numel; ++i) {
    if (rows[i] >= (i ? rows[i - 1] + 1 : 0) && rows[i] < p.param.sizes[0]) continue;
    label.refuse("distinct row indices below " + std::to_string(p.param.sizes[0]),
                 std::to_string(rows[i]));
  }
  p.job.arrays[kRowIndex] = rows;
  p.job.candidates = indices.numel;
}

}  // namespace fused_optim::ops
