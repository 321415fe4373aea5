// The three RMS norms as one, and the weights of any norm.

#ifndef INFINI_OPS_PORTABLE_NORM_ROLES_H_
#define INFINI_OPS_PORTABLE_NORM_ROLES_H_

#include "kernel.h"
#include "view.h"

namespace infini_ops {

// Positions among the operator's parameters. A plain norm has its input for
// `residual`, and its output for `total`.
struct NormRoles {
  int input, residual, weight, eps, out, total;
  int weight_offset = kAbsent;

  float WeightOffset(const InfiniOpsCall& call) const {
    return weight_offset == kAbsent ? 0 : NumberOf(call.values[weight_offset]);
  }

  bool adds() const { return residual != input; }

  static NormRoles Of(const std::string& name) {
    if (name == op::rms_norm::kOperator) {
      using namespace op::rms_norm;
      return {kInput, kInput, kWeight, kEps, kOut, kOut, kWeightOffset};
    }
    if (name == op::add_rms_norm::kOperator) {
      using namespace op::add_rms_norm;
      return {kInput, kResidual, kWeight, kEps, kOut, kResidualOut};
    }
    using namespace op::fused_add_rms_norm;
    return {kInput, kResidual, kWeight, kEpsilon, kInput, kResidual};
  }
};

// Whether it is fp32. Otherwise it must have the input's dtype.
inline bool IsWeightWide(const View& weight, const View& input) {
  if (weight.float_type() == FloatType::kFloat32) return true;
  if (SameDtype(weight, input)) return false;
  Decline("`weight` must have the input's dtype or be float32");
}

// The weight and bias of a norm over the last dimension. The input stands in
// for one that is absent.
struct AffineViews {
  AffineViews(const View& input, const InfiniOpsValue& normalized_shape,
              const InfiniOpsValue& given_weight,
              const InfiniOpsValue& given_bias)
      : weight(IsTensor(given_weight) ? View::Of(given_weight) : input),
        bias(IsTensor(given_bias) ? View::Of(given_bias) : input),
        is_wide(IsWeightWide(IsTensor(given_weight) ? weight : bias, input)) {
    if (normalized_shape.count > 1 ||
        (IsTensor(given_weight) && weight.rank() > 1) ||
        (IsTensor(given_bias) && bias.rank() > 1)) {
      Decline("normalises one dimension only");
    }
    if (IsTensor(given_weight) && IsTensor(given_bias) &&
        !SameDtype(weight, bias))
      Decline("`weight` and `bias` must have one dtype");
  }

  View weight, bias;
  bool is_wide;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_PORTABLE_NORM_ROLES_H_
