// The parts of a step that depend on rows: which are stepped, their rates, and views in place.
#include <algorithm>
#include <span>

#include "dtypes.h"
#include "step.h"

namespace fused_optim::host {

void Step::add_rows(Draft& draft) {
  const Tensor& param = draft.param;
  const Rows& rows = *draft.parameter.rows;
  Job& job = draft.job;
  job.rows = 1;
  for (int64_t d = 0; d < smaller(rows.dims, param.dim); ++d) job.rows *= param.sizes[d];
  job.candidates = job.rows;
  job.width = job.rows == 0 ? 0 : job.size / job.rows;
  job.weight_strides = job.state_strides = job.grad_strides = {job.width, 1};
  job.arrays[kMask] = rows.mask;

  const Tensor& grad = *draft.parameter.grad;
  if (!rows.is_sparse) {
    grad.expect_shape_of(param);
  } else if (std::ranges::equal(rows.shape, std::span(param.sizes, param.dim))) {
    job.arrays[kRowIndex] = rows.indices;
    job.candidates = grad.sizes[0];
  } else {
    grad.label.refuse("shape " + param.shape(), shape_text(rows.shape.data(), rows.shape.size()));
  }
  if (!rows.is_sparse && !rows.mask && !rows.are_all_visible && job.size > 0) {
    job.derives_mask = true;
    job.arrays[kMask] = staging_.zeroed_bytes(job.candidates, param.device);
  }
}

void Step::add_lr_scale(Draft& draft, const Object& scale) {
  const Tensor& row = request_.spread_over_a_row(scale, draft.parameter);
  if (draft.parameter.rows) {
    expect_whole_rows(draft, row.label);
  } else {
    draft.job.width = row.numel;
    draft.job.aligned = false;  // see step_pack
  }
  if (row.device.is_cpu()) refuse_if_capturing(draft.param.device, row);
  draft.job.arrays[kLrScale] =
      staging_.read(row, arithmetic_dtype(draft.param), draft.param.device);
}

void Step::expect_whole_rows(const Draft& draft, const Label& needed_by) const {
  if (draft.parameter.rows->dims == 1) return;
  needed_by.refuse("a gradient that is sparse in its rows alone", "one of single elements");
}

// Arrays that would be copied are stepped where they lie, if two strides describe them.
void Step::leave_views_in_place(Draft& draft) {
  if (draft.strides) return;
  const int64_t dims = draft.param.dim, row_dims = smaller(draft.parameter.rows->dims, dims);
  const auto strides_of = [&](const ArrayCopy& copy) -> std::optional<RowStrides> {
    const Tensor& tensor = copy.tensor;
    if (tensor.dtype != copy.dtype || tensor.misaligned) return {};
    const auto strides = row_strides_of(tensor, row_dims, dims);
    if (copy.array != kResidual || !strides) return strides;
    // A residual is a pair of bytes.
    const bool has_columns = draft.job.width > 1;
    if (tensor.strides[dims] != 1 || uintptr_t(tensor.data) % 2 || strides->row % 2 ||
        (has_columns && strides->column % 2)) {
      return {};
    }
    return RowStrides{strides->row / 2, has_columns ? strides->column / 2 : 1};
  };
  // All `count` arrays that `belongs` accepts share their strides.
  const auto leave = [&](RowStrides& shared, int count, auto belongs) {
    std::optional<RowStrides> found;
    for (const ArrayCopy& copy : draft.copies) {
      if (!belongs(copy.array)) continue;
      const auto own = strides_of(copy);
      if (!own || (found && *found != *own)) return;
      found = own, --count;
    }
    if (count != 0) return;
    shared = *found;
    draft.job.is_strided = true;
    std::vector<ArrayCopy> others;
    for (const ArrayCopy& copy : draft.copies) {
      if (belongs(copy.array)) {
        draft.job.arrays[copy.array] = copy.tensor.data;
        // Rows with gaps are read an element at a time.
        if (shared.row == draft.job.width) draft.job.aligned = false;
      } else {
        others.push_back(copy);
      }
    }
    draft.copies.swap(others);
  };
  const bool has_residual = draft.kernel.format.weight == StorageId::kMasterBFloat16;
  leave(draft.job.weight_strides, 1, [](int array) { return array == kWeight; });
  leave(draft.job.state_strides, draft.kernel.moment_count() + has_residual,
        [](int array) { return (array >= kMoment && array < kScale) || array == kResidual; });
  if (!draft.parameter.rows->is_sparse) {
    leave(draft.job.grad_strides, 1, [](int array) { return array == kGrad; });
  }
}

}  // namespace fused_optim::host
