// Turns a linear index into 64-bit byte offsets, without dividing on the
// device.

#ifndef INFINI_OPS_PORTABLE_WALK_H_
#define INFINI_OPS_PORTABLE_WALK_H_

#include <cstdint>
#include <vector>

#include "kernel.h"
#include "platform.h"
#include "view.h"

namespace infini_ops {

// Division by multiplication (Granlund and Montgomery, 1994); exact for
// dividends below 2^63.
struct Divisor {
  uint64_t value;
  uint64_t multiplier;
  uint32_t shift;

  static Divisor Of(uint64_t value) {
    uint32_t shift = 0;
    while ((uint64_t{1} << shift) < value) ++shift;
    const unsigned __int128 excess = (uint64_t{1} << shift) - value;
    return {value, static_cast<uint64_t>((excess << 64) / value + 1), shift};
  }

#ifdef INFINI_OPS_COMPILES_KERNELS
  __device__ uint64_t Divide(uint64_t dividend) const {
    return (__umul64hi(dividend, multiplier) + dividend) >> shift;
  }
#endif
};

inline constexpr int kMaxAxes = 6;

struct Position {
  int64_t offsets[kMaxOperands];
  int64_t coordinates[2];  // Along the first two axes.
};

struct Walk {
  uint64_t count;
  int32_t rank;
  Divisor sizes[kMaxAxes - 1];
  int64_t steps[kMaxAxes][kMaxOperands];

  static Walk Over(const std::vector<Axis>& axes) {
    if (axes.size() > kMaxAxes) Decline("too many separate dimensions");
    Walk walk{};
    walk.count = 1;
    walk.rank = static_cast<int32_t>(axes.size());
    for (int i = 0; i < walk.rank; ++i) {
      walk.count *= axes[i].size;
      if (i + 1 < walk.rank && axes[i].size > 0) {
        walk.sizes[i] = Divisor::Of(axes[i].size);
      }
      for (int k = 0; k < kMaxOperands; ++k)
        walk.steps[i][k] = axes[i].steps[k];
    }
    return walk;
  }

#ifdef INFINI_OPS_COMPILES_KERNELS
  __device__ Position At(uint64_t index) const {
    Position position{};
#pragma unroll
    for (int i = 0; i < kMaxAxes; ++i) {
      const bool last = i == kMaxAxes - 1 || i == rank - 1;
      int64_t coordinate = index;
      if (!last) {
        index = sizes[i].Divide(index);
        coordinate -= index * sizes[i].value;
      }
      if (i < 2) position.coordinates[i] = coordinate;
#pragma unroll
      for (int k = 0; k < kMaxOperands; ++k) {
        position.offsets[k] += coordinate * steps[i][k];
      }
      if (last) break;
    }
    return position;
  }
#endif
};

}  // namespace infini_ops

#endif  // INFINI_OPS_PORTABLE_WALK_H_
