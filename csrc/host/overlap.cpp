#include "overlap.h"

#include <algorithm>

namespace fused_optim::host {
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

// Bytes from `begin` up to `end` that belong to a claim.
struct Interval {
  uintptr_t begin, end;
  const Claim* claim;
};

void refuse_if_shared(const Claim& earlier, const Claim& later) {
  const bool meet = earlier.begin < later.end && later.begin < earlier.end;
  if (&earlier != &later && meet && share_a_byte(*earlier.tensor, *later.tensor)) {
    later.tensor->label.refuse("memory of its own",
                               "an overlap with " + earlier.tensor->label.text());
  }
}

// Tests every pair of intervals that meet, unless both are only read.
void sweep(std::vector<Interval>& intervals) {
  std::stable_sort(intervals.begin(), intervals.end(),
                   [](const Interval& a, const Interval& b) { return a.begin < b.begin; });
  std::vector<Interval> open[2];  // read and written
  for (const Interval& interval : intervals) {
    for (int written = !interval.claim->written; written < 2; ++written) {
      auto& others = open[written];
      const auto has_ended = [&](const Interval& other) { return other.end <= interval.begin; };
      others.erase(std::remove_if(others.begin(), others.end(), has_ended), others.end());
      for (const Interval& other : others) refuse_if_shared(*other.claim, *interval.claim);
    }
    open[interval.claim->written].push_back(interval);
  }
}

// The bytes of the largest stride of the first tensor that has gaps; 0 if there is none.
uintptr_t find_period(const Claim* claims, size_t count) {
  for (const Claim* claim = claims; claim < claims + count; ++claim) {
    const Tensor& tensor = *claim->tensor;
    int64_t largest = 0;
    for (int64_t d = 0; d < tensor.dim; ++d) {
      if (tensor.sizes[d] > 1) largest = std::max(largest, tensor.strides[d]);
    }
    if (largest > 0 && !tensor.is_dense()) return largest * tensor.item_bytes;
  }
  return 0;
}

// Claims whose ranges meet may still be interleaved views, such as the columns of a matrix. Modulo
// the length of its rows those lie side by side, so few pairs are left to test.
void check_interleaved(const Claim* claims, size_t count) {
  const uintptr_t period = find_period(claims, count);
  std::vector<Interval> intervals;
  for (const Claim* claim = claims; claim < claims + count; ++claim) {
    if (period == 0) {
      intervals.push_back({claim->begin, claim->end, claim});
      continue;
    }
    const Tensor& tensor = *claim->tensor;
    uintptr_t length = tensor.item_bytes;
    for (int64_t d = 0; d < tensor.dim; ++d) {
      length += (tensor.sizes[d] - 1) * (tensor.strides[d] * tensor.item_bytes % period);
    }
    const uintptr_t begin = (claim->begin - claims->begin) % period, end = begin + length;
    intervals.push_back({begin, end, claim});
    if (end > period) intervals.push_back({0, end - period, claim});
  }
  sweep(intervals);
}

// Returns whether no written range meets any other range at all.
bool check_sorted(const std::vector<Claim>& claims) {
  bool all_apart = true;
  for (size_t first = 0, end = 0; first < claims.size(); first = end) {
    uintptr_t reach = claims[first].end;
    bool written = claims[first].written;
    for (end = first + 1; end < claims.size() && claims[end].begin < reach; ++end) {
      reach = std::max(reach, claims[end].end);
      written |= claims[end].written;
    }
    if (!written || end - first == 1) continue;
    check_interleaved(&claims[first], end - first);
    all_apart = false;
  }
  return all_apart;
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

std::optional<WrittenRanges> OverlapCheck::finish() const {
  std::vector<Claim> sorted = claims_;
  std::ranges::stable_sort(sorted, {}, &Claim::begin);
  if (!check_sorted(sorted)) return std::nullopt;
  WrittenRanges written;
  for (const Claim& claim : sorted) {
    if (claim.written) written.ranges_.emplace_back(claim.begin, claim.end);
  }
  return written;
}

bool WrittenRanges::meet(const Tensor& tensor) const {
  const uintptr_t begin = uintptr_t(tensor.data), end = begin + tensor.extent;
  const auto ends_before = [&](const auto& range) { return range.second <= begin; };
  const auto next = std::partition_point(ranges_.begin(), ranges_.end(), ends_before);
  return next != ranges_.end() && next->first < end;
}

}  // namespace fused_optim::host
