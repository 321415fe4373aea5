// What `fused_experts` does between its two products.

#ifndef INFINI_OPS_PORTABLE_EXPERT_GATE_H_
#define INFINI_OPS_PORTABLE_EXPERT_GATE_H_

#include <cmath>
#include <string>

#include "kernel.h"

namespace infini_ops {

struct ExpertGate {
  enum Kind : int { kNone, kRelu2, kSilu, kGelu, kGeluTanh, kClamped };

  Kind kind;
  bool has_pairs;  // Of a gate and what it gates.
  bool is_interleaved;
  float limit, alpha;

  static ExpertGate Of(const InfiniOpsCall& call) {
    using namespace op::fused_experts;
    const InfiniOpsValue* values = call.values;
    const std::string name = values[kActivation].as.string;
    const Kind kind = name == "silu"        ? kSilu
                      : name == "gelu"      ? kGelu
                      : name == "gelu_tanh" ? kGeluTanh
                      : name == "swigluoai" ? kClamped
                                            : kRelu2;
    const bool is_clamped = kind == kClamped;
    return {kind, kind != kRelu2,
            IsNone(values[kInterleaved]) ? is_clamped
                                         : values[kInterleaved].as.integer != 0,
            !IsNone(values[kLimit]) ? float(NumberOf(values[kLimit]))
            : is_clamped            ? 7
                                    : INFINITY,
            float(NumberOf(values[kAlpha]))};
  }
};

}  // namespace infini_ops

#endif  // INFINI_OPS_PORTABLE_EXPERT_GATE_H_
