// `cast` and `cat`.

#include "operators.h"

namespace infini_ops::cambricon {
namespace {

cnnlCastDataType_t CastBetween(FloatType source, FloatType target) {
  if (source == target) Decline("takes a cast that changes the dtype");
  if (source == FloatType::kFloat32) {
    return target == FloatType::kFloat16 ? CNNL_CAST_FLOAT_TO_HALF
                                         : CNNL_CAST_FLOAT_TO_BFLOAT16;
  }
  if (target != FloatType::kFloat32) Decline("casts to and from float32 only");
  return source == FloatType::kFloat16 ? CNNL_CAST_HALF_TO_FLOAT
                                       : CNNL_CAST_BFLOAT16_TO_FLOAT;
}

class Cast {
 public:
  Cast(Planner& planner, const Output&, const View& input,
       cnnlCastDataType_t kind)
      : input_(planner, input), kind_(kind) {}

  void Run(const Handle& handle, const InfiniOpsCall& call,
           cnnlTensorDescriptor_t result, void* place) const {
    void* input =
        input_.Load(handle, call, DataOf(call.values[op::cast::kInput]));
    NEUWARE_CALL(cnnlCastDataType, handle, input_.descriptor(), input, kind_,
                 result, place);
  }

 private:
  Input input_;
  cnnlCastDataType_t kind_;
};

class Cat {
 public:
  Cat(Planner& planner, const Output&, const InfiniOpsCall& call,
      const View& result)
      : axis_((call.values[op::cat::kDim].as.integer + result.rank()) %
              result.rank()) {
    for (int i = 0; i < call.values[op::cat::kTensors].count; ++i) {
      const View part = View::Of(call.values[op::cat::kTensors].as.tensor[i]);
      RequireSameDtype(part, result);
      if (part.elements() == 0) continue;
      positions_.push_back(i);
      parts_.emplace_back(planner, part);
    }
    size_t bytes = 0;
    NEUWARE_CALL(cnnlGetConcatWorkspaceSize, planner.handle, parts_.size(),
                 &bytes);
    scratch_ = planner.Reserve(bytes);
  }

  void Run(const Handle& handle, const InfiniOpsCall& call,
           cnnlTensorDescriptor_t result, void* place) const {
    std::vector<cnnlTensorDescriptor_t> descriptors;
    std::vector<void*> addresses;
    for (size_t i = 0; i < parts_.size(); ++i) {
      void* data = call.values[op::cat::kTensors].as.tensor[positions_[i]].data;
      descriptors.push_back(parts_[i].descriptor());
      addresses.push_back(parts_[i].Load(handle, call, data));
    }
    NEUWARE_CALL(cnnlConcat, handle, parts_.size(), axis_, descriptors.data(),
                 addresses.data(), scratch_.In(call), scratch_.bytes, result,
                 place);
  }

 private:
  int axis_;
  std::vector<int> positions_;  // Of the parts that are not empty.
  std::vector<Input> parts_;
  Region scratch_;
};

KernelPtr PrepareCast(const Request& request) {
  const View input = View::Of(request.call.values[op::cast::kInput]);
  const View result = View::Of(OutputOf(request.call));
  return MakeKernel<Cast>(request, result, input,
                          CastBetween(input.float_type(), result.float_type()));
}

KernelPtr PrepareCat(const Request& request) {
  const View result = View::Of(OutputOf(request.call));
  return MakeKernel<Cat>(request, result, request.call, result);
}

const Serves kCastEntries{{op::cast::kOperator}, PrepareCast};
const Serves kCatEntries{{op::cat::kOperator}, PrepareCat};

}  // namespace
}  // namespace infini_ops::cambricon
