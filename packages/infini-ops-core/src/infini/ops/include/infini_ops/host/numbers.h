// Torch's rules for single numbers.

#ifndef INFINI_OPS_PORTABLE_NUMBERS_H_
#define INFINI_OPS_PORTABLE_NUMBERS_H_

#include <cmath>
#include <limits>

#include "kernel.h"
#include "view.h"

#ifdef INFINI_OPS_COMPILES_KERNELS  // From a GPU's `platform.h`.
#define INFINI_OPS_LONG_FORMULA __device__ __noinline__
#else
#define INFINI_OPS_LONG_FORMULA
#endif

namespace infini_ops {

// Torch refuses a finite number that the dtype cannot hold.
inline float CheckedNumber(const InfiniOpsValue& value, FloatType type,
                           const char* name) {
  const double largest = type == FloatType::kFloat16 ? 65504.0
                         : type == FloatType::kBfloat16
                             ? 0x1.fep127
                             : std::numeric_limits<float>::max();
  const double number = NumberOf(value);
  if (std::isfinite(number) && std::abs(number) > largest) {
    throw Error(INFINI_OPS_BAD_VALUE,
                std::string("`") + name +
                    "` cannot be converted to the dtype without overflow");
  }
  return static_cast<float>(number);
}

// Python's `//`. `floorf(a / b)` is one too high where the quotient rounds up
// to an integer.
INFINI_OPS_LONG_FORMULA inline float FloorQuotient(float a, float b) {
  if (b == 0) return a / b;
  const float remainder = fmodf(a, b);
  float quotient = (a - remainder) / b;
  if (remainder != 0 && (remainder < 0) != (b < 0)) quotient -= 1;
  if (quotient == 0) return copysignf(0, a / b);
  const float below = floorf(quotient);
  return quotient - below > 0.5f ? below + 1 : below;
}

}  // namespace infini_ops

#endif  // INFINI_OPS_PORTABLE_NUMBERS_H_
