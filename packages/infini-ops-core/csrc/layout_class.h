// The coarse class of a tensor's layout, as it is spelled in tuning signatures.

#ifndef INFINI_OPS_LAYOUT_CLASS_H_
#define INFINI_OPS_LAYOUT_CLASS_H_

#include <cstdint>
#include <string>

#include "infini_ops_abi.h"

namespace infini_ops {

// In bytes.
inline int Misalignment(const InfiniOpsTensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.data) % INFINI_OPS_MAX_ALIGNMENT;
}

struct LayoutClass {
  enum Order { kContiguous, kExpanded, kRows, kTransposed, kStrided };

  explicit LayoutClass(const InfiniOpsTensor& tensor) {
    bool contiguous = true, expanded = false, has_unit_stride = false;
    bool unaligned = Misalignment(tensor) != 0;
    int64_t covered = 1, innermost = -1;
    for (int dim = tensor.ndim - 1; dim >= 0; --dim) {
      if (tensor.shape[dim] == 0) return;
      if (tensor.shape[dim] == 1) continue;
      const int64_t stride = tensor.strides[dim];
      if (innermost < 0) innermost = stride;
      contiguous &= stride == covered;
      covered *= tensor.shape[dim];
      expanded |= stride == 0;
      has_unit_stride |= stride == 1;
      unaligned |= stride > 1 && stride * tensor.dtype.bits *
                                         tensor.dtype.lanes / 8 %
                                         INFINI_OPS_MAX_ALIGNMENT !=
                                     0;
    }
    order = contiguous        ? kContiguous
            : expanded        ? kExpanded
            : innermost == 1  ? kRows
            : has_unit_stride ? kTransposed
                              : kStrided;
    is_unaligned = unaligned;
  }

  Order order = kContiguous;
  bool is_unaligned = false;
};

// Empty for a contiguous tensor whose rows are all aligned.
inline std::string LayoutName(const InfiniOpsTensor& tensor) {
  static constexpr const char* kNames[] = {"", "/expanded", "/rows",
                                           "/transposed", "/strided"};
  const LayoutClass layout(tensor);
  return std::string(kNames[layout.order]) +
         (layout.is_unaligned ? "/unaligned" : "");
}

}  // namespace infini_ops

#endif  // INFINI_OPS_LAYOUT_CLASS_H_
