// What a rule that goes by rows needs of each gradient before the norm and the step: its mask, and
// for a sparse one its rows and their sums.
#pragma once

#include "claims.h"
#include "core/job.h"
#include "staging.h"

namespace fused_optim::host {

struct Rows {
  uint8_t* mask = nullptr;  // on the gradient's device
  bool are_all_visible = false;
  // For a sparse gradient. Its rows run through the parameter's first `dims` dimensions.
  bool is_sparse = false;
  int64_t* indices = nullptr;
  int64_t dims = 1;
  std::vector<int64_t> shape;
};

// The strides of a tensor's rows and of the elements in them, unless it needs more than these two.
std::optional<RowStrides> row_strides_of(const Tensor& tensor, int64_t row_dims, int64_t dims);

// Refuses a tensor that lacks an element for each of that many rows.
void expect_one_per_row(const Tensor& tensor, int64_t rows, const Label& owner, const char* advice);

class RowGradients {
 public:
  RowGradients(const Object& request, Claims& claims) : request_(request), claims_(claims) {}

  // `mask` is a tensor, True or None. `owner` names the parameter.
  Rows of_dense(const Tensor& grad, const Object& mask, const Label& owner);
  // Also gives the dense rows that the step is to use. With `is_measured`, hidden ones are zero.
  std::pair<Rows, const Tensor*> of_sparse(const Object& grad, const Object& mask, bool is_measured,
                                           const Label& label, const Label& owner);

 private:
  uint8_t* read_mask(const Object& mask, int64_t rows, Device device, const Label& owner);
  // Points `rows` at the sorted indices, and gives the place that each came from.
  const int64_t* sort(const Tensor& indices, int64_t*& rows, const Label& label);

  const Object& request_;
  Claims& claims_;
  Staging staging_;
  // Most parameters share their mask.
  const Tensor* last_mask_ = nullptr;
  Device last_device_{};
  uint8_t* last_bytes_ = nullptr;
};

}  // namespace fused_optim::host
