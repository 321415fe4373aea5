// The activations, in the form of the other pointwise formulas.

#ifndef INFINI_OPS_CPU_ACTIVATIONS_H_
#define INFINI_OPS_CPU_ACTIVATIONS_H_

#include "exponential.h"

namespace infini_ops {

inline Floats TimesSigmoid(Floats factor, Floats x) {
  return factor / (1 + Exp(-x));
}
inline Floats Relu(Floats x, Floats, Floats) { return Larger(Floats{}, x); }
inline Floats Sigmoid(Floats x, Floats, Floats) {
  return TimesSigmoid(Splat(1), x);
}
inline Floats Silu(Floats x, Floats, Floats) { return TimesSigmoid(x, x); }
// (1 + tanh(y)) / 2 is sigmoid(2 * y).
inline Floats GeluTanh(Floats x, Floats, Floats) {
  return TimesSigmoid(
      x, 1.59576912f * x * MultiplyAdd(x * x, Splat(0.044715f), Splat(1)));
}

// The normal distribution's tail, to within 1e-7 (Abramowitz and
// Stegun, 7.1.26).
inline Floats Gelu(Floats x, Floats, Floats) {
  const Floats t = 1 / MultiplyAdd(Larger(-x, x), Splat(0.2316419f), Splat(1));
  Floats series = Splat(1.061405429f);
  for (float term :
       {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = MultiplyAdd(series, t, Splat(term));
  }
  const Floats tail = 0.5f * t * series * Exp<false>(-0.5f * x * x);
  return x * (x < 0 ? tail : 1 - tail);
}

}  // namespace infini_ops

#endif  // INFINI_OPS_CPU_ACTIVATIONS_H_
