// What the plain and the quantizing write to a cache share.

#ifndef INFINI_OPS_NVIDIA_CACHE_WRITE_H_
#define INFINI_OPS_NVIDIA_CACHE_WRITE_H_

#include <vector>

#include "kernel.h"
#include "view.h"

namespace infini_ops {

// Some rows and their table, as positions among the operator's parameters.
struct Pairing {
  int rows, table, scale = kAbsent;
  int64_t first_column = 0;

  // The columns that the rows have.
  View TableIn(const InfiniOpsCall& call) const {
    const View whole = View::Of(call.values[table]);
    return whole.Narrow(whole.rank() - 1, first_column,
                        View::Of(call.values[rows]).shape.back());
  }
};

// Of two pairings.
KernelPtr PrepareQuantizingWrite(const InfiniOpsCall& call, bool is_e5m2,
                                 int slots,
                                 const std::vector<Pairing>& pairings);

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_CACHE_WRITE_H_
