// Constants and short formulas that several kernels use.

#ifndef INFINI_OPS_PORTABLE_FORMULAS_CUH_
#define INFINI_OPS_PORTABLE_FORMULAS_CUH_

#include <cfloat>

#include "platform.h"

namespace infini_ops {

inline constexpr float kLog2E = 1.4426950408889634f;
inline constexpr float kLn2 = 0.6931471805599453f;

// A running maximum starts here: from -inf, differences would be NaN.
inline constexpr float kLowest = -FLT_MAX;

// For a result of type `T`. The fast intrinsics err by far less than 16 bits
// can show.
template <typename T>
__device__ float TimesSigmoid(float factor, float x) {
  if (sizeof(T) == 2) return __fdividef(factor, 1 + __expf(-x));
  return factor / (1 + expf(-x));
}

}  // namespace infini_ops

#endif  // INFINI_OPS_PORTABLE_FORMULAS_CUH_
