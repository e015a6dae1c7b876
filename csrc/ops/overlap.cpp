#include "overlap.h"

#include <algorithm>
#include <numeric>

namespace fused_optim::ops {
namespace {

// A multiple of `stride`, from 0 to `most` times.
struct Term {
  int64_t stride;
  int64_t most;
};

// Whether some terms can add up to a target. Real views settle in a few tries; a search that does
// not counts as an overlap.
class SumSearch {
 public:
  explicit SumSearch(std::vector<Term> terms) {
    std::sort(terms.begin(), terms.end(), [](Term a, Term b) { return a.stride < b.stride; });
    for (const Term& term : terms) {
      if (term.stride == 0 || term.most == 0) continue;
      if (!terms_.empty() && terms_.back().stride == term.stride) {
        terms_.back().most += term.most;
      } else {
        terms_.push_back(term);
      }
    }
    for (const Term& term : terms_) reach_.push_back(reach_.back() + term.stride * term.most);
  }

  bool reaches(int64_t target) { return reaches(target, terms_.size()); }

 private:
  bool reaches(int64_t target, size_t count) {
    if (target < 0 || target > reach_[count]) return false;
    if (count == 0 || --tries_left_ < 0) return true;
    const Term& term = terms_[count - 1];
    for (int64_t times = std::min(target / term.stride, term.most);
         times >= 0 && target - times * term.stride <= reach_[count - 1]; --times) {
      if (reaches(target - times * term.stride, count - 1)) return true;
    }
    return false;
  }

  std::vector<Term> terms_;
  std::vector<int64_t> reach_{0};  // the largest sum of the first n terms
  int64_t tries_left_ = 1 << 22;
};

// Counting a's bytes up from its start and b's down from its end, they meet if the two add up.
bool share_a_byte(const Tensor& a, const Tensor& b) {
  std::vector<Term> terms;
  for (const Tensor* tensor : {&a, &b}) {
    terms.push_back({1, tensor->item_bytes - 1});
    for (int64_t d = 0; d < tensor->dim; ++d) {
      terms.push_back({tensor->strides[d] * tensor->item_bytes, tensor->sizes[d] - 1});
    }
  }
  return SumSearch(terms).reaches(int64_t(uintptr_t(b.data) + b.extent - 1 - uintptr_t(a.data)));
}

// Whether two indices that first differ in dimension `first` can give one address.
bool overlaps_from(const Tensor& tensor, int64_t first) {
  if (tensor.sizes[first] == 1) return false;
  std::vector<Term> terms{{tensor.strides[first], tensor.sizes[first] - 2}};
  int64_t target = -tensor.strides[first];
  for (int64_t d = first + 1; d < tensor.dim; ++d) {
    terms.push_back({tensor.strides[d], 2 * (tensor.sizes[d] - 1)});
    target += tensor.strides[d] * (tensor.sizes[d] - 1);
  }
  return SumSearch(terms).reaches(target);
}

}  // namespace

void OverlapCheck::refuse_self_overlap(const Tensor& tensor) {
  if (tensor.is_dense()) return;
  for (int64_t d = 0; d < tensor.dim; ++d) {
    if (!overlaps_from(tensor, d)) continue;
    tensor.label.refuse(
        "elements that do not overlap",
        "shape " + tensor.shape() + " with strides " + shape_text(tensor.strides, tensor.dim));
  }
}

// A radix sort: this runs on every step, and std::sort would take a fifth of the host's time.
std::vector<uint32_t> OverlapCheck::order_by_address() const {
  constexpr int kDigitBits = 9;
  constexpr uint32_t kDigits = 1 << kDigitBits;
  std::vector<uint32_t> order(claims_.size()), sorted(claims_.size());
  std::iota(order.begin(), order.end(), 0);
  uint64_t unsorted_bits = 0;
  for (const Claim& claim : claims_) unsorted_bits |= claim.begin ^ claims_[0].begin;
  while (unsorted_bits != 0) {
    const int shift = __builtin_ctzll(unsorted_bits);
    unsorted_bits &= ~(uint64_t(kDigits - 1) << shift);
    uint32_t starts[kDigits + 1] = {};
    for (const Claim& claim : claims_) ++starts[(claim.begin >> shift) % kDigits + 1];
    std::partial_sum(starts, starts + kDigits, starts);
    for (uint32_t i : order) sorted[starts[(claims_[i].begin >> shift) % kDigits]++] = i;
    order.swap(sorted);
  }
  return order;
}

void OverlapCheck::finish() const {
  const std::vector<uint32_t> order = order_by_address();
  uintptr_t reach = 0, written_reach = 0;
  for (size_t i = 0; i < order.size(); ++i) {
    const Claim& claim = claims_[order[i]];
    // Ranges that meet may still be interleaved views, such as two columns of a matrix.
    const bool meets = claim.begin < (claim.written ? reach : written_reach);
    for (size_t j = 0; meets && j < i; ++j) {
      const Claim& earlier = claims_[order[j]];
      if (earlier.end > claim.begin && (earlier.written || claim.written) &&
          share_a_byte(*earlier.tensor, *claim.tensor)) {
        claim.tensor->label.refuse("memory of its own",
                                   "an overlap with " + earlier.tensor->label.text());
      }
    }
    reach = std::max(reach, claim.end);
    if (claim.written) written_reach = std::max(written_reach, claim.end);
  }
}

}  // namespace fused_optim::ops
