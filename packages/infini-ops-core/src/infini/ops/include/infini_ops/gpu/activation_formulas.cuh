// The smooth activations, for a result of type `T`.

#ifndef INFINI_OPS_PORTABLE_ACTIVATION_FORMULAS_CUH_
#define INFINI_OPS_PORTABLE_ACTIVATION_FORMULAS_CUH_

#include "formulas.cuh"

namespace infini_ops {

// The normal distribution's CDF, to within 1e-7 (Abramowitz and Stegun,
// 26.2.17). `erff` is too long to keep up with 16-bit loads.
__device__ inline float NormalBelow(float x) {
  const float t = __fdividef(1, 1 + 0.2316419f * fabsf(x));
  const float series =
      0.319381530f +
      t * (-0.356563782f +
           t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
  const float tail = 0.39894228f * t * series * Exp2(-0.5f * kLog2E * x * x);
  return x < 0 ? tail : 1 - tail;
}

template <typename T>
__device__ float Silu(float x) {
  return TimesSigmoid<T>(x, x);
}

template <typename T>
__device__ float Gelu(float x) {
  return x *
         (sizeof(T) == 2 ? NormalBelow(x) : 0.5f * (1 + erff(x * 0.70710678f)));
}

// (1 + tanh(y)) / 2 is sigmoid(2 * y).
template <typename T>
__device__ float GeluTanh(float x) {
  return TimesSigmoid<T>(x, 1.59576912f * x * (1 + 0.044715f * x * x));
}

}  // namespace infini_ops

#endif  // INFINI_OPS_PORTABLE_ACTIVATION_FORMULAS_CUH_
