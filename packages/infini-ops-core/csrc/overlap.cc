#include "overlap.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

#include "frame.h"

namespace infini_ops {
namespace {

// Decides whether `sum(step[i] * x[i]) == target` for some `0 <= x[i] <=
// most[i]`.
class BoundedSum {
 public:
  explicit BoundedSum(int capacity) { terms_.reserve(capacity); }

  void Add(int64_t step, int64_t most) {
    if (step == 0 || most == 0) return;
    for (Term& term : terms_) {
      if (term.step == step) {
        term.most += most;
        return;
      }
    }
    terms_.push_back({step, most});
  }

  bool Reaches(int64_t target) {
    std::sort(terms_.begin(), terms_.end(),
              [](const Term& a, const Term& b) { return a.step < b.step; });
    int64_t reach = 0, divisor = 0;
    for (Term& term : terms_) {
      term.reach_below = reach;
      reach += term.step * term.most;
      term.divisor = divisor = std::gcd(divisor, term.step);
    }
    return target >= 0 && Search(static_cast<int>(terms_.size()) - 1, target);
  }

 private:
  struct Term {
    int64_t step, most;
    int64_t reach_below = 0;  // The largest sum of the smaller terms.
    int64_t divisor = 1;  // Divides every sum of this and the smaller terms.
  };

  bool Search(int index, int64_t target) {
    if (index < 0) return target == 0;
    const Term& term = terms_[index];
    if (target % term.divisor != 0) return false;
    const int64_t needed = std::max<int64_t>(0, target - term.reach_below);
    const int64_t last = std::min(term.most, target / term.step);
    for (int64_t x = (needed + term.step - 1) / term.step; x <= last; ++x) {
      if (--budget_ < 0 || Search(index - 1, target - x * term.step))
        return true;
    }
    return false;
  }

  std::vector<Term> terms_;
  int64_t budget_ = 1 << 20;
};

// Dimensions of one element do not count, wherever they are.
bool SameLayout(const InfiniOpsTensor& a, const InfiniOpsTensor& b) {
  for (int i = 1; i <= std::max(a.ndim, b.ndim); ++i) {
    const int64_t a_size = i <= a.ndim ? a.shape[a.ndim - i] : 1;
    const int64_t b_size = i <= b.ndim ? b.shape[b.ndim - i] : 1;
    if (a_size != b_size ||
        (a_size > 1 && a.strides[a.ndim - i] != b.strides[b.ndim - i])) {
      return false;
    }
  }
  return ElementBytes(a) == ElementBytes(b);
}

}  // namespace

Overlap OverlapOf(const InfiniOpsTensor& a, const InfiniOpsTensor& b) {
  const int64_t distance = Distance(a, b);
  const int64_t a_span = SpanBytes(a), b_span = SpanBytes(b);
  if (distance >= a_span || -distance >= b_span || a_span == 0 || b_span == 0 ||
      a.data == nullptr || a.device_type != b.device_type ||
      a.device_id != b.device_id) {
    return Overlap::kNone;
  }
  if (distance == 0 && SameLayout(a, b)) return Overlap::kIdentical;
  // Counting `b`'s bytes back from its last makes every coefficient positive.
  BoundedSum sum(a.ndim + b.ndim + 1);
  for (const InfiniOpsTensor* tensor : {&a, &b}) {
    const int64_t bytes = ElementBytes(*tensor);
    sum.Add(1, bytes - 1);
    for (int i = 0; i < tensor->ndim; ++i) {
      sum.Add(tensor->strides[i] * bytes, tensor->shape[i] - 1);
    }
  }
  return sum.Reaches(distance + b_span - 1) ? Overlap::kPartial
                                            : Overlap::kNone;
}

int64_t ShiftInPages(const InfiniOpsTensor& a, const InfiniOpsTensor& b) {
  if (a.ndim == 0 || a.ndim != b.ndim || !SameLayout(a, b)) return 0;
  const int64_t step = a.strides[0] * ElementBytes(a);
  const int64_t distance = Distance(a, b);
  const bool has_pages = step > 0 && SpanBytes(a, /*first_dim=*/1) <= step;
  return has_pages && distance % step == 0 ? distance / step : 0;
}

// Two indices first differ at some `dim`, by 1 or more. Each later dimension
// may then differ in either direction.
bool OverlapsItself(const InfiniOpsTensor& tensor) {
  if (IsEmpty(tensor)) return false;
  for (int dim = 0; dim < tensor.ndim; ++dim) {
    if (tensor.shape[dim] == 1) continue;
    BoundedSum sum(tensor.ndim);
    sum.Add(tensor.strides[dim], tensor.shape[dim] - 2);
    int64_t target = -tensor.strides[dim];
    for (int later = dim + 1; later < tensor.ndim; ++later) {
      sum.Add(tensor.strides[later], 2 * (tensor.shape[later] - 1));
      target += tensor.strides[later] * (tensor.shape[later] - 1);
    }
    if (sum.Reaches(target)) return true;
  }
  return false;
}

}  // namespace infini_ops
