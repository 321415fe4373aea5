// Which of three positions each frequency of a rotary embedding follows.

#ifndef INFINI_OPS_PORTABLE_ROTARY_AXES_H_
#define INFINI_OPS_PORTABLE_ROTARY_AXES_H_

#include "kernel.h"

namespace infini_ops {

struct RotaryAxes {
  int count;  // 1 or 3.
  int64_t section[3];
  bool is_interleaved;

  static RotaryAxes Of(const InfiniOpsCall& call) {
    using namespace op::rotary_embedding;
    if (IsNone(call.values[kMropeSection])) return {1};
    const int64_t* sizes = call.values[kMropeSection].as.integers;
    return {3,
            {sizes[0], sizes[1], sizes[2]},
            call.values[kMropeInterleaved].as.integer != 0};
  }

#ifdef INFINI_OPS_COMPILES_KERNELS
  __device__
#endif
      int At(int pair) const {
    if (!is_interleaved)
      return (pair >= section[0]) + (pair >= section[0] + section[1]);
    return pair < 3 * section[pair % 3] ? pair % 3 : 0;
  }
};

}  // namespace infini_ops

#endif  // INFINI_OPS_PORTABLE_ROTARY_AXES_H_
