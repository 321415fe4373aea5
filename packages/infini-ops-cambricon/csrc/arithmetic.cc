// `add`, `sub` and `mul`.

#include "operators.h"

namespace infini_ops::cambricon {
namespace {

enum class Formula { kAdd, kSubtract, kMultiply };

// What `other` is multiplied by.
float FactorOf(Formula formula, const InfiniOpsCall& call) {
  if (formula == Formula::kMultiply) return 1;
  return (formula == Formula::kAdd ? 1 : -1) *
         NumberOf(call.values[op::add::kAlpha]);
}

class WithTensor {
 public:
  WithTensor(Planner& planner, const Output& output, Formula formula,
             const View& input, const View& other)
      : formula_(formula), input_(planner, input), other_(planner, other) {
    // The last option is the one that torch_mlu gives for these operations.
    NEUWARE_CALL(
        cnnlSetOpTensorDescriptor, operation_,
        formula == Formula::kMultiply ? CNNL_OP_TENSOR_MUL : CNNL_OP_TENSOR_ADD,
        CNNL_DTYPE_FLOAT, CNNL_NOT_PROPAGATE_NAN);
    size_t bytes = 0;
    NEUWARE_CALL(cnnlGetOpTensorWorkspaceSize, planner.handle,
                 input_.descriptor(), other_.descriptor(), output.descriptor(),
                 &bytes);
    scratch_ = planner.Reserve(bytes);
  }

  void Run(const Handle& handle, const InfiniOpsCall& call,
           cnnlTensorDescriptor_t result, void* place) const {
    const float one = 1, zero = 0, factor = FactorOf(formula_, call);
    void* input =
        input_.Load(handle, call, DataOf(call.values[op::add::kInput]));
    void* other =
        other_.Load(handle, call, DataOf(call.values[op::add::kOther]));
    NEUWARE_CALL(cnnlOpTensor, handle, operation_, &one, input_.descriptor(),
                 input, &factor, other_.descriptor(), other, scratch_.In(call),
                 scratch_.bytes, &zero, result, place);
  }

 private:
  Formula formula_;
  Input input_, other_;
  Owned<cnnlOpTensorDescriptor_t, cnnlCreateOpTensorDescriptor,
        cnnlDestroyOpTensorDescriptor>
      operation_;
  Region scratch_;
};

class WithNumber {
 public:
  WithNumber(Planner& planner, const Output&, Formula formula,
             const View& input)
      : formula_(formula), input_(planner, input) {}

  void Run(const Handle& handle, const InfiniOpsCall& call,
           cnnlTensorDescriptor_t result, void* place) const {
    const float number = NumberOf(call.values[op::add::kOther]);
    const bool multiplies = formula_ == Formula::kMultiply;
    const float scale = multiplies ? number : 1;
    // Adding -0 keeps the sign of a zero product.
    const float shift = multiplies ? -0.0f : FactorOf(formula_, call) * number;
    void* input =
        input_.Load(handle, call, DataOf(call.values[op::add::kInput]));
    NEUWARE_CALL(cnnlTransform_v2, handle, CNNL_POINTER_MODE_HOST, &scale,
                 input_.descriptor(), input, &shift, result, place);
  }

 private:
  Formula formula_;
  Input input_;
};

// CNNL broadcasts the dimensions of size 1.
View AlignedWith(const InfiniOpsValue& value, const View& result) {
  View view = View::Of(value);
  RequireSameDtype(view, result);
  while (view.rank() < result.rank()) view = view.Unsqueeze(0);
  return view;
}

KernelPtr PrepareArithmetic(const Request& request) {
  const Formula formula = request.operator_name == "add"   ? Formula::kAdd
                          : request.operator_name == "sub" ? Formula::kSubtract
                                                           : Formula::kMultiply;
  const InfiniOpsValue* values = request.call.values;
  const View result = View::Of(OutputOf(request.call));
  const View input = AlignedWith(values[op::add::kInput], result);
  if (!IsTensor(values[op::add::kOther])) {
    return MakeKernel<WithNumber>(request, result, formula, input);
  }
  return MakeKernel<WithTensor>(request, result, formula, input,
                                AlignedWith(values[op::add::kOther], result));
}

const Serves kArithmeticEntries{
    {op::add::kOperator, op::sub::kOperator, op::mul::kOperator},
    PrepareArithmetic};

}  // namespace
}  // namespace infini_ops::cambricon
