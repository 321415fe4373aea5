// Arithmetic and copies: one pass of the elementwise engine each.

#include <string>

#include "elementwise.h"
#include "kernel.h"
#include "numbers.h"

namespace infini_ops {
namespace {

Formula FormulaOf(const Request& request) {
  if (request.operator_name == "mul") return Formula::kMultiply;
  if (request.operator_name != "div") return Formula::kAdd;
  const InfiniOpsValue& mode = request.call.values[op::div::kRoundingMode];
  if (mode.kind == INFINI_OPS_VALUE_NONE) return Formula::kDivide;
  return std::string(mode.as.string) == "floor" ? Formula::kDivideFloor
                                                : Formula::kDivideTrunc;
}

// Torch's promotion, in which a 0-d tensor yields to one with dimensions.
FloatType ResultType(const View& a, const View& b) {
  if ((a.rank() == 0) != (b.rank() == 0)) {
    return (a.rank() == 0 ? b : a).float_type();
  }
  return SameDtype(a, b) ? a.float_type() : FloatType::kFloat32;
}

KernelPtr PrepareCopyFrom(const InfiniOpsCall& call, int source) {
  return KernelOf(
      [source, engine = Elementwise::Copy(View::Of(OutputOf(call)),
                                          View::Of(call.values[source]))](
          const InfiniOpsCall& call) {
        engine.Run({DataOf(OutputOf(call)), DataOf(call.values[source])},
                   call.stream);
      });
}

KernelPtr PrepareBinary(const Request& request) {
  const InfiniOpsValue* values = request.call.values;
  std::vector<View> views{View::Of(OutputOf(request.call)),
                          View::Of(values[op::add::kInput])};
  if (IsTensor(values[op::add::kOther]))
    views.push_back(View::Of(values[op::add::kOther]));
  const FloatType result = ResultType(views[1], views.back());
  if (result != FloatType::kFloat32 && result != views[0].float_type()) {
    Decline("does not round a 16-bit result before converting it for `out`");
  }
  const Formula formula = FormulaOf(request);
  const float sign = request.operator_name == "sub" ? -1 : 1;
  return KernelOf([formula, sign,
                   engine = Elementwise(BinaryKernels(formula, views), views)](
                      const InfiniOpsCall& call) {
    const InfiniOpsValue& other = call.values[op::add::kOther];
    const bool constant = !IsTensor(other);
    engine.Run({DataOf(OutputOf(call)), DataOf(call.values[op::add::kInput]),
                constant ? nullptr : DataOf(other)},
               call.stream,
               constant ? BitsOf(NumberOf(other), FloatType::kFloat32) : 0,
               formula == Formula::kAdd
                   ? sign * CheckedNumber(call.values[op::add::kAlpha],
                                          FloatType::kFloat32, "alpha")
                   : 1);
  });
}

KernelPtr PrepareCopy(const Request& request) {
  return PrepareCopyFrom(request.call, op::copy::kSrc);
}

KernelPtr PrepareFill(const Request& request) {
  if (IsTensor(request.call.values[op::fill::kValue]))
    return PrepareCopyFrom(request.call, op::fill::kValue);
  const View out = View::Of(OutputOf(request.call));
  const FloatType type = out.float_type();
  return KernelOf([type, engine = Elementwise(CopyKernels(out, out), {out})](
                      const InfiniOpsCall& call) {
    engine.Run(
        {DataOf(OutputOf(call))}, call.stream,
        BitsOf(CheckedNumber(call.values[op::fill::kValue], type, "value"),
               type));
  });
}

const Serves kBinaryEntries{{op::add::kOperator, op::sub::kOperator,
                             op::mul::kOperator, op::div::kOperator},
                            PrepareBinary};
const Serves kCopyEntries{{op::cast::kOperator, op::copy::kOperator},
                          PrepareCopy};
const Serves kFillEntries{{op::fill::kOperator}, PrepareFill};

}  // namespace
}  // namespace infini_ops
