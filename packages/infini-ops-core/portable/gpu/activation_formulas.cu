#include "elementwise_kernels.cuh"
#include "formulas.cuh"

namespace infini_ops {
namespace {

// The normal distribution's CDF, to within 1e-7 (Abramowitz and Stegun,
// 26.2.17). `erff` is too long to keep up with 16-bit loads.
__device__ float NormalBelow(float x) {
  const float t = __fdividef(1, 1 + 0.2316419f * fabsf(x));
  const float series =
      0.319381530f +
      t * (-0.356563782f +
           t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
  const float tail = 0.39894228f * t * series * Exp2(-0.5f * kLog2E * x * x);
  return x < 0 ? tail : 1 - tail;
}

template <typename T, Activation kActivation>
struct Activate {
  static constexpr int kInputs = 1;

  __device__ static float Apply(const float* inputs, float) {
    const float x = inputs[0];
    switch (kActivation) {
      case Activation::kRelu:
        return x <= 0 ? 0 : x;  // As torch on a GPU: -0 gives 0, and NaN stays.
      case Activation::kSigmoid:
        return TimesSigmoid<T>(1, x);
      case Activation::kSilu:
        return TimesSigmoid<T>(x, x);
      case Activation::kGelu:
        return x * (sizeof(T) == 2 ? NormalBelow(x)
                                   : 0.5f * (1 + erff(x * 0.70710678f)));
      default:  // (1 + tanh(y)) / 2 is sigmoid(2 * y).
        return TimesSigmoid<T>(x, 1.59576912f * x * (1 + 0.044715f * x * x));
    }
  }
};

template <Activation kActivation>
ElementwiseKernels ForType(FloatType type) {
  return VisitFloat(type, [](auto element) {
    using T = decltype(element);
    return Instantiate<Activate<T, kActivation>, T, T, /*kTiled=*/false>();
  });
}

}  // namespace

ElementwiseKernels ActivationKernels(Activation activation, FloatType type) {
  switch (activation) {
    case Activation::kRelu:
      return ForType<Activation::kRelu>(type);
    case Activation::kSigmoid:
      return ForType<Activation::kSigmoid>(type);
    case Activation::kSilu:
      return ForType<Activation::kSilu>(type);
    case Activation::kGelu:
      return ForType<Activation::kGelu>(type);
    case Activation::kGeluTanh:
      return ForType<Activation::kGeluTanh>(type);
  }
  Decline("unknown activation");
}

}  // namespace infini_ops
