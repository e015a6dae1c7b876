#include "row_gradients.h"

#include "backends.h"
#include "dtypes.h"
#include "numbers.h"

namespace fused_optim::host {
namespace {

// Finds the one stride that walks through these dimensions in row-major order. If they have one
// element, it leaves `stride` as it is.
bool merge(const Tensor& tensor, int64_t first, int64_t end, int64_t& stride) {
  for (int64_t d = end - 1, span = 0; d >= first; --d) {
    if (tensor.sizes[d] == 1) continue;
    if (span == 0) stride = tensor.strides[d];
    span = larger<int64_t>(span, 1);
    if (tensor.strides[d] != stride * span) return false;
    span *= tensor.sizes[d];
  }
  return true;
}

}  // namespace

std::optional<RowStrides> row_strides_of(const Tensor& tensor, int64_t row_dims, int64_t dims) {
  RowStrides strides{0, 1};
  if (!merge(tensor, 0, row_dims, strides.row) || !merge(tensor, row_dims, dims, strides.column)) {
    return {};
  }
  if (!tensor.is_complex()) return strides;
  if (strides.column != 1) return {};
  return RowStrides{2 * strides.row, 1};
}

void expect_one_per_row(const Tensor& tensor, int64_t rows, const Label& owner,
                        const char* advice) {
  if (tensor.numel == rows && tensor.dim > 0 && tensor.sizes[0] == rows) return;
  tensor.label.refuse(
      "shape [" + std::to_string(rows) + "], an element for each row of " + owner.text(),
      tensor.shape() + advice);
}

uint8_t* RowGradients::read_mask(const Object& mask, int64_t rows, Device device,
                                 const Label& owner) {
  if (!mask) return nullptr;
  const bool is_known = last_mask_ && last_mask_->source.object().raw() == mask.raw();
  if (!is_known) last_mask_ = &claims_.claim(mask, {"mask"}, false);
  const Tensor& tensor = *last_mask_;
  expect_one_per_row(tensor, rows, owner, "");
  if (is_known && last_device_ == device) return last_bytes_;
  if (tensor.is_complex()) tensor.label.refuse("a real dtype", dtype_name(tensor.dtype));
  if (tensor.device.is_cpu()) refuse_if_capturing(device, tensor);
  const bool is_bytes = tensor.dtype == kTorch.uint8 || tensor.dtype == kTorch.int8;
  last_device_ = device;
  void* bytes = staging_.read(tensor, is_bytes ? tensor.dtype : kTorch.boolean, device);
  return last_bytes_ = static_cast<uint8_t*>(bytes);
}

Rows RowGradients::of_dense(const Tensor& grad, const Object& mask, const Label& owner) {
  Rows rows;
  rows.are_all_visible = mask.raw() == &_Py_TrueStruct;
  if (rows.are_all_visible) return rows;
  if (grad.dim == 0) owner.refuse("at least one dimension, or True for a mask", "shape []");
  rows.mask = read_mask(mask, grad.sizes[0], grad.device, owner);
  return rows;
}

const int64_t* RowGradients::sort(const Tensor& indices, int64_t*& rows, const Label& label) {
  // Up to here one launch is quicker than torch's five, though its work grows with the square.
  constexpr int64_t kMostRanked = 8192;
  const int64_t count = indices.numel;
  if (!indices.device.is_cpu() && count <= kMostRanked) {
    auto* sorted =
        static_cast<int64_t*>(staging_.bytes(2 * count * sizeof(int64_t), indices.device));
    run_sort(indices.device, std::exchange(rows, sorted), int(count), sorted, sorted + count);
    return sorted + count;
  }
  static const Name kSortedRows("sorted_rows");
  const Object parts = request_.call(kSortedRows, indices.source.object());
  const auto data_of_part = [&](int part) {
    const Tensor& held = claims_.hold(TensorObject(parts[part]), label);
    return static_cast<int64_t*>(staging_.read(held, kTorch.int64, indices.device));
  };
  rows = data_of_part(0);
  return data_of_part(1);
}

std::pair<Rows, const Tensor*> RowGradients::of_sparse(const Object& grad, const Object& mask,
                                                       bool is_measured, const Label& label,
                                                       const Label& owner) {
  static const Name kSparseRows("sparse_rows"), kShape("shape");
  const Object must_sum = Object::borrowed(mask && is_measured ? &_Py_TrueStruct : nullptr);
  const Object parts = request_.call(kSparseRows, grad, must_sum), shape = grad.attribute(kShape);
  const Tensor &indices = claims_.claim(parts[0], label, false),
               &values = claims_.hold(claims_.expect(parts[1], label), label);
  values.expect_not_lazy();

  Rows rows;
  rows.is_sparse = true;
  for (int64_t d = 0, dims = shape.size(); d < dims; ++d) rows.shape.push_back(shape[d].integer());
  rows.dims = int64_t(rows.shape.size()) - (values.dim - 1);
  if (rows.dims == 0 || (rows.dims > 1 && mask)) {
    label.refuse("a gradient that is sparse in its rows alone", "one of single elements");
  }
  int64_t count = 1;
  for (int64_t d = 0; d < rows.dims; ++d) count *= rows.shape[d];
  rows.mask = read_mask(mask, count, values.device, owner);
  rows.indices = static_cast<int64_t*>(staging_.read(indices, kTorch.int64, values.device));
  for (int64_t i = 0; values.device.is_cpu() && i < indices.numel; ++i) {
    if (uint64_t(rows.indices[i]) < uint64_t(count)) continue;
    label.refuse("row indices below " + std::to_string(count), std::to_string(rows.indices[i]));
  }
  if (!parts[2]) return {rows, &values};

  const Tensor& sums = claims_.hold(TensorObject(parts[2]), label);
  const StorageId storage = storage_of(values);
  if (sums.numel > 0) {
    require_backend(values.device);
    const int64_t* order = sort(indices, rows.indices, label);
    const int64_t width = sums.numel / indices.numel * (sums.is_complex() ? 2 : 1);
    run_duplicates(values.device, {{rows.mask, rows.indices, count},
                                   order,
                                   staging_.read(values, values.dtype, values.device),
                                   sums.data,
                                   indices.numel,
                                   width,
                                   storage});
  }
  return {rows, &sums};
}

}  // namespace fused_optim::host
