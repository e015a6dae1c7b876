// The parts of a step that only the row traversal has: masks, row counters and sparse gradients.
#include "dtypes.h"
#include "step.h"

namespace fused_optim::host {

void Step::add_rows(Draft& draft) {
  const Tensor& param = draft.param;
  if (param.dim == 0) param.label.refuse("at least one dimension", "shape []");
  const int64_t rows = param.sizes[0];
  draft.job.candidates = rows;
  draft.job.width = rows == 0 ? 0 : draft.job.size / rows;

  const auto expect_one_per_row = [&](const Tensor& tensor, const char* advice) {
    if (tensor.numel == rows && tensor.dim > 0 && tensor.sizes[0] == rows) return;
    tensor.label.refuse(
        "shape [" + std::to_string(rows) + "], an element for each row of " + param.label.text(),
        tensor.shape() + advice);
  };

  const Object own_mask = request_.own_mask();
  if (own_mask || request_.shared_mask) {
    const Tensor& mask =
        request_.claims.claim(own_mask ? own_mask : request_.shared_mask, {"mask"}, false);
    expect_one_per_row(mask, "");
    if (mask.is_complex()) mask.label.refuse("a real dtype", dtype_name(mask.dtype));
    void* bytes = own_mask ? nullptr : draft.work.shared_mask;
    if (!bytes) {
      if (mask.device.is_cpu()) refuse_if_capturing(param.device, mask);
      const bool is_bytes = mask.dtype == kTorch.uint8 || mask.dtype == kTorch.int8;
      bytes = staging_.read(mask, is_bytes ? mask.dtype : kTorch.boolean, param.device);
    }
    if (!own_mask) draft.work.shared_mask = bytes;
    draft.job.arrays[kMask] = bytes;
  }
  if (draft.parameter.group.states > draft.kernel.moments) {
    const Tensor& steps = claim_state(draft, rule_.states.back().values);
    steps.expect_dtype(kTorch.float32);
    expect_one_per_row(steps, "; rebuild row_step with the other states when rows change");
    place(draft, kRowStep, steps, nullptr, steps.dtype);
  }
}

void Step::add_sparse_grad(Draft& draft) {
  static const Name kSparseDim("sparse_dim"), kToDense("to_dense"), kToSparse("to_sparse"),
      kCoalesce("coalesce"), kIndices("indices"), kValues("values");
  const Tensor& param = draft.param;
  const Label label = request_.label("grad", draft.parameter.position);
  Object by_rows = draft.parameter.sparse_grad;
  if (by_rows.call(kSparseDim).integer() != 1) {
    by_rows = by_rows.call(kToDense).call(kToSparse, Object::owned(Py_BuildValue("i", 1)));
  }
  // Coalescing makes the rows distinct, so no two threads step the same one.
  const TensorObject grad(by_rows.call(kCoalesce));
  const Tensor& indices = request_.claims.claim(grad.object().call(kIndices), label, false);
  const Tensor& values =
      request_.claims.claim(grad.object().call(kValues), label, request_.unscales);

  int64_t dim = 0, *sizes = nullptr;
  check(aoti_torch_get_dim(grad.handle(), &dim) | aoti_torch_get_sizes(grad.handle(), &sizes),
        "give a shape");
  if (!std::equal(sizes, sizes + dim, param.sizes, param.sizes + param.dim)) {
    label.refuse("shape " + param.shape(), shape_text(sizes, dim));
  }
  values.expect_device(param.device);
  draft.job.narrow_grad = is_narrow_grad(values, param, draft.kernel);
  place(draft, kGrad, values, nullptr, values.dtype, request_.unscales);

  auto* rows = static_cast<int64_t*>(staging_.read(indices, kTorch.int64, indices.device));
  for (int64_t i = 0; indices.device.is_cpu() && i < indices.numel; ++i) {
    if (rows[i] >= (i ? rows[i - 1] + 1 : 0) && rows[i] < param.sizes[0]) continue;
    label.refuse("distinct row indices below " + std::to_string(param.sizes[0]),
                 std::to_string(rows[i]));
  }
  draft.job.arrays[kRowIndex] = rows;
  draft.job.candidates = indices.numel;
}

}  // namespace fused_optim::host
