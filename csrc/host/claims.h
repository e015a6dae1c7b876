// The tensors of one call: alive until it ends, and all under one check for overlaps.
#pragma once

#include "overlap.h"

namespace fused_optim::host {

class Claims {
 public:
  // With `plain_only`, subclasses of Tensor are refused.
  explicit Claims(bool plain_only) : plain_only_(plain_only), overlaps_(kChunk) {}

  TensorObject expect(Object object, const Label& label) const {
    if (is_plain_tensor(object)) return TensorObject(std::move(object));
    if (plain_only_ && is_tensor(object)) {
      throw NotPlain{{label.text() + ": expected a plain tensor, got " + object.type_name()}};
    }
    return expect_tensor(std::move(object), label);
  }

  // Only reads the tensor's metadata. The result stays where it is.
  const Tensor& hold(TensorObject tensor, const Label& label) {
    if (chunks_.empty() || chunks_.back().size() == kChunk) chunks_.emplace_back().reserve(kChunk);
    return chunks_.back().emplace_back(std::move(tensor), label);
  }

  const Tensor& claim(const Tensor& held, bool written) {
    held.expect_not_lazy();
    overlaps_.add(held, written);
    return held;
  }

  const Tensor& claim(Object object, const Label& label, bool written) {
    return claim(hold(expect(std::move(object), label), label), written);
  }

  const OverlapCheck& overlaps() const { return overlaps_; }

 private:
  static constexpr size_t kChunk = 256;
  bool plain_only_;
  std::vector<std::vector<Tensor>> chunks_;
  OverlapCheck overlaps_;
};

}  // namespace fused_optim::host
