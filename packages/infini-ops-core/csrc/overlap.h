// Exact answers to whether strided tensors share bytes. A layout too tangled to
// settle quickly counts as overlapping.

#ifndef INFINI_OPS_OVERLAP_H_
#define INFINI_OPS_OVERLAP_H_

#include "infini_ops_abi.h"

namespace infini_ops {

enum class Overlap { kNone, kIdentical, kPartial };

Overlap OverlapOf(const InfiniOpsTensor& a, const InfiniOpsTensor& b);

// Whether two elements have one address, as in an expanded tensor.
bool OverlapsItself(const InfiniOpsTensor& tensor);

}  // namespace infini_ops

#endif  // INFINI_OPS_OVERLAP_H_
