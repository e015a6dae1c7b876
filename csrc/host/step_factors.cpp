// The parts of a step that only factored moments have: the matrices, and their rows' and columns'
// states.
#include "dtypes.h"
#include "step.h"

namespace fused_optim::host {
namespace {

using Sizes = std::vector<int64_t>;

// Complex numbers count as two columns.
Sizes in_parts(Sizes sizes, const Tensor& param, int64_t of_a_scalar) {
  if (!param.is_complex()) return sizes;
  if (sizes.empty()) return {2 * of_a_scalar};
  sizes.back() *= 2;
  return sizes;
}

Box box_of(const Sizes& sizes) {
  const size_t dim = sizes.size();
  Box box{1, dim < 2 ? 1 : sizes[dim - 2], dim < 2 ? 1 : sizes[dim - 1]};
  for (size_t d = 0; d < (dim < 2 ? dim : dim - 2); ++d) box.matrices *= sizes[d];
  return box;
}

Sizes numbers_in(const Object& list) {
  Sizes numbers(list.size());
  for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = list[i].integer();
  return numbers;
}

}  // namespace

void Step::add_factored_moments(Draft& draft) {
  const Tensor& param = draft.param;
  const Object sharding = request_.sharding_of(draft.parameter);
  const Sizes own = in_parts({param.sizes, param.sizes + param.dim}, param, 1);
  const Sizes whole = sharding ? in_parts(numbers_in(sharding[0]), param, 1) : own;
  const size_t dim = whole.size();
  Factored& factored = draft.job.factored = {box_of(own), box_of(whole), {}};
  if (sharding && dim > 0 && param.numel > 0) {
    const Sizes start = in_parts(numbers_in(sharding[5]), param, 0);
    if (dim > 3 && !std::equal(own.begin() + 1, own.end() - 2, whole.begin() + 1)) {
      param.label.refuse("sharding along the first or the last two dimensions", param.shape());
    }
    factored.start.matrices = dim == 2 ? 0 : start[0] * (factored.whole.matrices / whole[0]);
    factored.start.rows = dim < 2 ? 0 : start[dim - 2];
    factored.start.columns = dim < 2 ? 0 : start[dim - 1];
  }

  for (const DeclaredState& state : draft.parameter.group.rule->states) {
    if (state.kind != State::kFactored || (state.extent == kPerVectorElement) != (dim < 2))
      continue;
    Sizes shape = whole;
    if (dim >= 2) shape.erase(shape.end() - (state.extent == kPerMatrixRow ? 1 : 2));
    const Tensor& tensor = claim_state(draft, state.values, false);
    tensor.expect_dtype(arithmetic_dtype(param));
    if (!std::equal(shape.begin(), shape.end(), tensor.sizes, tensor.sizes + tensor.dim)) {
      tensor.label.refuse("shape " + shape_text(shape.data(), shape.size()), tensor.shape());
    }
    place(draft, state.array, tensor, nullptr, tensor.dtype);
  }
  draft.job.is_vector = dim < 2;
  draft.job.channels = draft.strides && param.numel > 0 ? int32_t(param.sizes[1]) : 1;
}

}  // namespace fused_optim::host
