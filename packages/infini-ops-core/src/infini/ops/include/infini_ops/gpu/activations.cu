// The activations, alone and as gates.

#include <string>

#include "activation_formulas.cuh"
#include "elementwise_kernels.cuh"
#include "kernel.h"

namespace infini_ops {
namespace {

enum class Activation { kRelu, kSigmoid, kSilu, kGelu, kGeluTanh };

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
        return Silu<T>(x);
      case Activation::kGelu:
        return Gelu<T>(x);
      default:
        return GeluTanh<T>(x);
    }
  }
};

// The activation of the first input, times the second.
template <typename T, Activation kActivation>
struct Gate {
  static constexpr int kInputs = 2;

  __device__ static float Apply(const float* inputs, float) {
    return Activate<T, kActivation>::Apply(inputs, 0) * inputs[1];
  }
};

template <template <typename, Activation> class F, Activation kActivation,
          bool kTiled = false>
ElementwiseKernels KernelsFor(const View& input) {
  return VisitFloat(input.float_type(), [](auto element) {
    using T = decltype(element);
    return Instantiate<F<T, kActivation>, T, T, kTiled>();
  });
}

ElementwiseKernels ActivationKernels(const Request& request,
                                     const View& input) {
  const std::string& name = request.operator_name;
  if (name == op::relu::kOperator)
    return KernelsFor<Activate, Activation::kRelu>(input);
  if (name == op::sigmoid::kOperator)
    return KernelsFor<Activate, Activation::kSigmoid>(input);
  if (name == op::silu::kOperator)
    return KernelsFor<Activate, Activation::kSilu>(input);
  return request.call.values[op::gelu::kApproximate].as.string ==
                 std::string("tanh")
             ? KernelsFor<Activate, Activation::kGeluTanh>(input)
             : KernelsFor<Activate, Activation::kGelu>(input);
}

KernelPtr PrepareActivation(const Request& request) {
  using op::relu::kInput;
  const View out = View::Of(OutputOf(request.call));
  const View input = View::Of(request.call.values[kInput]);
  const ElementwiseKernels kernels = ActivationKernels(request, input);
  if (!SameDtype(out, input)) Decline("`out` must have the input's dtype");
  return KernelOf(
      [engine = Elementwise(kernels, {out, input})](const InfiniOpsCall& call) {
        engine.Run({DataOf(OutputOf(call)), DataOf(call.values[kInput])},
                   call.stream);
      });
}

KernelPtr PrepareSwiglu(const Request& request) {
  using namespace op::swiglu;
  const InfiniOpsValue* values = request.call.values;
  const std::vector<View> views{View::Of(values[kOut]), View::Of(values[kGate]),
                                View::Of(values[kInput])};
  const Elementwise engine(KernelsFor<Gate, Activation::kSilu, true>(views[0]),
                           views);
  return KernelOf([engine](const InfiniOpsCall& call) {
    engine.Run({DataOf(call.values[kOut]), DataOf(call.values[kGate]),
                DataOf(call.values[kInput])},
               call.stream);
  });
}

ElementwiseKernels GateKernels(const Request& request, const View& input) {
  if (request.operator_name == op::silu_and_mul::kOperator)
    return KernelsFor<Gate, Activation::kSilu, true>(input);
  return request.call.values[op::gelu_and_mul::kApproximate].as.string ==
                 std::string("tanh")
             ? KernelsFor<Gate, Activation::kGeluTanh>(input)
             : KernelsFor<Gate, Activation::kGelu>(input);
}

// The gate is the first half of each row.
KernelPtr PrepareHalves(const Request& request) {
  using op::silu_and_mul::kInput;
  const View input = View::Of(request.call.values[kInput]);
  const int last = input.rank() - 1;
  const int64_t half = input.shape[last] / 2, offset = half * input.step(last);
  const Elementwise engine(
      GateKernels(request, input),
      {View::Of(OutputOf(request.call)), input.Narrow(last, 0, half),
       input.Narrow(last, half, half)});
  return KernelOf([engine, offset](const InfiniOpsCall& call) {
    char* gate = DataOf(call.values[kInput]);
    engine.Run({DataOf(OutputOf(call)), gate, gate + offset}, call.stream);
  });
}

const Serves kActivationEntries{{op::relu::kOperator, op::sigmoid::kOperator,
                                 op::silu::kOperator, op::gelu::kOperator},
                                PrepareActivation};
const Serves kSwigluEntries{{op::swiglu::kOperator}, PrepareSwiglu};
const Serves kHalvesEntries{
    {op::silu_and_mul::kOperator, op::gelu_and_mul::kOperator}, PrepareHalves};

}  // namespace
}  // namespace infini_ops
