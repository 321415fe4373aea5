// Exact answers to whether strided tensors share bytes. A layout too tangled to
// settle quickly counts as overlapping.

#ifndef INFINI_OPS_OVERLAP_H_
#define INFINI_OPS_OVERLAP_H_

#include "infini_ops_abi.h"

namespace infini_ops {

enum class Overlap { kNone, kIdentical, kPartial };

// In bytes, from the start of `a` to that of `b`.
inline int64_t Distance(const InfiniOpsTensor& a, const InfiniOpsTensor& b) {
  return reinterpret_cast<intptr_t>(b.data) -
         reinterpret_cast<intptr_t>(a.data);
}

Overlap OverlapOf(const InfiniOpsTensor& a, const InfiniOpsTensor& b);

// The `n` for which each `b[i]` is `a[i + n]`, or 0 if there is none.
int64_t ShiftInPages(const InfiniOpsTensor& a, const InfiniOpsTensor& b);

// Whether two elements have one address, as in an expanded tensor.
bool OverlapsItself(const InfiniOpsTensor& tensor);

}  // namespace infini_ops

#endif  // INFINI_OPS_OVERLAP_H_
