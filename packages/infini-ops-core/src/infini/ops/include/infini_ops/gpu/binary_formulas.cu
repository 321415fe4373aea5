#include "elementwise_kernels.cuh"
#include "numbers.h"

namespace infini_ops {
namespace {

struct Binary {
  static constexpr int kInputs = 2;
};

struct Add : Binary {
  __device__ static float Apply(const float* x, float alpha) {
    return x[0] + alpha * x[1];
  }
};

struct Multiply : Binary {
  __device__ static float Apply(const float* x, float) { return x[0] * x[1]; }
};

struct Divide : Binary {
  __device__ static float Apply(const float* x, float) { return x[0] / x[1]; }
};

struct DivideTrunc : Binary {
  __device__ static float Apply(const float* x, float) {
    return truncf(x[0] / x[1]);
  }
};

struct DivideFloor : Binary {
  __device__ static float Apply(const float* x, float) {
    return FloorQuotient(x[0], x[1]);
  }
};

template <typename F>
ElementwiseKernels ForDtypes(const std::vector<View>& views) {
  const FloatType type = views[0].float_type();
  bool mixed = false;
  for (const View& view : views) mixed |= view.float_type() != type;
  if (mixed) return Instantiate<F, AnyFloat, AnyFloat>();
  return VisitFloat(type, [](auto element) {
    return Instantiate<F, decltype(element), decltype(element)>();
  });
}

}  // namespace

ElementwiseKernels BinaryKernels(Formula formula,
                                 const std::vector<View>& views) {
  switch (formula) {
    case Formula::kAdd:
      return ForDtypes<Add>(views);
    case Formula::kMultiply:
      return ForDtypes<Multiply>(views);
    case Formula::kDivide:
      return ForDtypes<Divide>(views);
    case Formula::kDivideTrunc:
      return ForDtypes<DivideTrunc>(views);
    case Formula::kDivideFloor:
      return ForDtypes<DivideFloor>(views);
  }
  Decline("unknown formula");
}

}  // namespace infini_ops
