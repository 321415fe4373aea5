// Arithmetic and activations: one formula each.

#include "activations.h"
#include "elementwise.h"
#include "kernel.h"
#include "numbers.h"

namespace infini_ops {
namespace {

using Formula = Floats (&)(Floats a, Floats b, Floats alpha);

constexpr int kDivisionCost = 8, kExponentialCost = 32;

inline Floats Add(Floats a, Floats b, Floats alpha) {
  return MultiplyAdd(alpha, b, a);
}
inline Floats Multiply(Floats a, Floats b, Floats) { return a * b; }
inline Floats Divide(Floats a, Floats b, Floats) { return a / b; }

Floats DivideTrunc(Floats a, Floats b, Floats) {
  for (int i = 0; i < kLanes; ++i) a[i] = std::trunc(a[i] / b[i]);
  return a;
}

Floats DivideFloor(Floats a, Floats b, Floats) {
  for (int i = 0; i < kLanes; ++i) a[i] = FloorQuotient(a[i], b[i]);
  return a;
}

template <Formula kActivation>
inline Floats Gate(Floats a, Floats b, Floats) {
  return kActivation(a, a, a) * b;
}

template <Formula kFormula, int kTensors, typename T>
[[gnu::flatten]] void Loop(const Pointers& data, int64_t size,
                           Numbers numbers) {
  T *out = reinterpret_cast<T*>(data[0]), *a = reinterpret_cast<T*>(data[1]),
    *b = reinterpret_cast<T*>(data[2]);
  const Floats constant = Splat(numbers.constant), alpha = Splat(numbers.alpha);
  ForEachVector(size, [=](int64_t i, int count) {
    const Floats other = kTensors == 2 ? Load(b + i, count) : constant;
    Store(out + i, kFormula(Load(a + i, count), other, alpha), count);
  });
}

template <Formula kFormula, int kTensors>
Elementwise Engine(const std::vector<View>& views, int extra_cost) {
  const FloatType type = views[0].float_type();
  for (const View& view : views) {
    if (view.float_type() != type) Decline("takes tensors of one dtype");
  }
  const DenseLoop loop = VisitFloat(type, [](auto element) -> DenseLoop {
    return Loop<kFormula, kTensors, decltype(element)>;
  });
  return Elementwise(loop, views, extra_cost);
}

template <Formula kFormula>
Elementwise Binary(const std::vector<View>& views, int extra_cost = 0) {
  return views.size() == 3 ? Engine<kFormula, 2>(views, extra_cost)
                           : Engine<kFormula, 1>(views, extra_cost);
}

Elementwise BinaryEngine(const Request& request,
                         const std::vector<View>& views) {
  if (request.operator_name == "mul") return Binary<Multiply>(views);
  if (request.operator_name != "div") return Binary<Add>(views);
  const InfiniOpsValue& mode = request.call.values[op::div::kRoundingMode];
  if (IsNone(mode)) return Binary<Divide>(views, kDivisionCost);
  return mode.as.string == std::string("floor")
             ? Binary<DivideFloor>(views, 8 * kExponentialCost)
             : Binary<DivideTrunc>(views, kExponentialCost);
}

Elementwise ActivationEngine(const Request& request,
                             const std::vector<View>& views) {
  const std::string& name = request.operator_name;
  if (name == "relu") return Engine<Relu, 1>(views, 0);
  if (name == "sigmoid") return Engine<Sigmoid, 1>(views, kExponentialCost);
  if (name == "silu") return Engine<Silu, 1>(views, kExponentialCost);
  return request.call.values[op::gelu::kApproximate].as.string ==
                 std::string("tanh")
             ? Engine<GeluTanh, 1>(views, kExponentialCost)
             : Engine<Gelu, 1>(views, kExponentialCost);
}

Elementwise GateEngine(const Request& request, const std::vector<View>& views) {
  if (request.operator_name != op::gelu_and_mul::kOperator)
    return Engine<Gate<Silu>, 2>(views, kExponentialCost);
  return request.call.values[op::gelu_and_mul::kApproximate].as.string ==
                 std::string("tanh")
             ? Engine<Gate<GeluTanh>, 2>(views, kExponentialCost)
             : Engine<Gate<Gelu>, 2>(views, kExponentialCost);
}

KernelPtr PrepareBinary(const Request& request) {
  const InfiniOpsValue* values = request.call.values;
  std::vector<View> views{View::Of(OutputOf(request.call)),
                          View::Of(values[op::add::kInput])};
  if (IsTensor(values[op::add::kOther]))
    views.push_back(View::Of(values[op::add::kOther]));
  const float sign = request.operator_name == "add"   ? 1
                     : request.operator_name == "sub" ? -1
                                                      : 0;
  return KernelOf(
      [engine = BinaryEngine(request, views), sign](const InfiniOpsCall& call) {
        const InfiniOpsValue& other = call.values[op::add::kOther];
        Numbers numbers;
        if (!IsTensor(other)) numbers.constant = NumberOf(other);
        if (sign != 0)
          numbers.alpha = sign * CheckedNumber(call.values[op::add::kAlpha],
                                               FloatType::kFloat32, "alpha");
        engine.Run({DataOf(OutputOf(call)),
                    DataOf(call.values[op::add::kInput]), DataOrNull(other)},
                   numbers);
      });
}

KernelPtr PrepareActivation(const Request& request) {
  const std::vector<View> views{
      View::Of(OutputOf(request.call)),
      View::Of(request.call.values[op::relu::kInput])};
  return KernelOf([engine = ActivationEngine(request, views)](
                      const InfiniOpsCall& call) {
    engine.Run({DataOf(OutputOf(call)), DataOf(call.values[op::relu::kInput])});
  });
}

KernelPtr PrepareGated(const Request& request) {
  using op::swiglu::kGate, op::swiglu::kInput;
  const int gate_position =
      request.operator_name == op::swiglu::kOperator ? kGate : kInput;
  const View out = View::Of(OutputOf(request.call));
  View gate = View::Of(request.call.values[gate_position]),
       value = View::Of(request.call.values[kInput]);
  int64_t offset = 0;
  if (gate_position == kInput) {
    gate.shape = value.shape = out.shape;
    offset = out.shape.back() * value.step(value.rank() - 1);
  }
  return KernelOf([=, engine = GateEngine(request, {out, gate, value})](
                      const InfiniOpsCall& call) {
    engine.Run({DataOf(OutputOf(call)), DataOf(call.values[gate_position]),
                DataOf(call.values[kInput]) + offset});
  });
}

const Serves kBinaryEntries{{op::add::kOperator, op::sub::kOperator,
                             op::mul::kOperator, op::div::kOperator},
                            PrepareBinary};
const Serves kActivationEntries{{op::relu::kOperator, op::sigmoid::kOperator,
                                 op::silu::kOperator, op::gelu::kOperator},
                                PrepareActivation};
const Serves kGatedEntries{{op::swiglu::kOperator, op::silu_and_mul::kOperator,
                            op::gelu_and_mul::kOperator},
                           PrepareGated};

}  // namespace
}  // namespace infini_ops
