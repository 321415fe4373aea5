// `fused_linear`, `gated_linear` and `qkv_linear` as one problem. Its unit is a
// pair of a weight's rows: a gate and what it gates, or else two neighbours.

#ifndef INFINI_OPS_PORTABLE_PROJECTIONS_H_
#define INFINI_OPS_PORTABLE_PROJECTIONS_H_

#include <algorithm>
#include <string>

#include "kernel.h"
#include "view.h"

namespace infini_ops {

enum class GateKind : int { kNone, kSilu, kGelu, kGeluTanh };

// Steps are in bytes. `data` is null for a tensor that is absent.
struct Strided {
  char* data;
  int64_t row_step, column_step;
};

struct Projection {
  Strided weight, bias, out;
  int width;
  int first_pair;
};

struct Projections {
  static constexpr int kMaxParts = 3;

  Strided input, norm_weight, residual;
  Projection parts[kMaxParts];
  int rows, depth, pairs;
  GateKind gate;
  float eps, weight_offset;
  bool has_constant_weights;
};

// Reads a call into `Projections`, or declines it.
class ProjectionReader {
 public:
  ProjectionReader(const Request& request, int max_rows)
      : roles_(RolesOf(request.operator_name)) {
    const InfiniOpsValue* values = request.call.values;
    const View input = View::Of(values[0]);
    type_ = input.float_type();
    const int64_t depth = input.shape.back();
    if (depth == 0 || depth > kMaxSize) Decline("takes sizes from 1 to 2^26");
    if (input.elements() / depth > max_rows)
      Decline("takes up to " + std::to_string(max_rows) + " rows");
    Projections& p = problem_;
    p.rows = input.elements() / depth, p.depth = depth;
    p.input = StepsAt(values, 0, /*is_read_in_packs=*/true);
    p.norm_weight = StepsAt(values, roles_.norm_weight, true);
    p.residual = StepsAt(values, roles_.residual);
    p.weight_offset = NumberOf(values[roles_.weight_offset]);
    p.has_constant_weights = values[roles_.constant].as.integer != 0;
    if (roles_.activation != kAbsent) {
      const std::string name = values[roles_.activation].as.string;
      p.gate = name == "silu"   ? GateKind::kSilu
               : name == "gelu" ? GateKind::kGelu
                                : GateKind::kGeluTanh;
    }
    for (int i = 0; i < Projections::kMaxParts; ++i) {
      Projection& part = p.parts[i];
      part.first_pair = p.pairs;
      if (i >= roles_.parts) continue;
      const int64_t width = values[roles_.weight + i].as.tensor->shape[0];
      if (width == 0 || width > kMaxSize) Decline("takes sizes from 1 to 2^26");
      part.width = width;
      part.weight = StepsAt(values, roles_.weight + i, true);
      part.bias = StepsAt(values, roles_.bias + i);
      part.out = StepsAt(values, OutPosition(i));
      p.pairs = p.gate != GateKind::kNone ? width : p.pairs + CeilDiv(width, 2);
    }
    has_norm_ = IsTensor(values[roles_.norm_weight]);
  }

  FloatType type() const { return type_; }
  bool has_norm() const { return has_norm_; }
  const Projections& layout() const { return problem_; }

  Projections With(const InfiniOpsCall& call) const {
    const InfiniOpsValue* values = call.values;
    Projections p = problem_;
    p.input.data = DataOf(values[0]);
    p.norm_weight.data = DataOrNull(values[roles_.norm_weight]);
    if (roles_.residual != kAbsent)
      p.residual.data = DataOrNull(values[roles_.residual]);
    p.eps = NumberOf(values[roles_.eps]);
    for (int i = 0; i < roles_.parts; ++i) {
      p.parts[i].weight.data = DataOf(values[roles_.weight + i]);
      p.parts[i].bias.data = DataOrNull(values[roles_.bias + i]);
      p.parts[i].out.data = DataOf(values[OutPosition(i)]);
    }
    return p;
  }

 private:
  static constexpr int64_t kMaxSize = 1 << 26;

  // `weight`, `bias` and `out` are the first of each.
  struct Roles {
    int parts, weight, bias, norm_weight, eps, weight_offset, constant, out;
    int residual = kAbsent, activation = kAbsent;
  };

  static Roles RolesOf(const std::string& name) {
    if (name == op::fused_linear::kOperator) {
      using namespace op::fused_linear;
      return {1,
              op::fused_linear::kWeight,
              kBias,
              kNormWeight,
              kEps,
              kWeightOffset,
              kConstantWeights,
              kOut,
              kResidual};
    }
    if (name == op::gated_linear::kOperator) {
      using namespace op::gated_linear;
      return {2,       kGateWeight,   kGateBias,        kNormWeight,
              kEps,    kWeightOffset, kConstantWeights, kOut,
              kAbsent, kActivation};
    }
    using namespace op::qkv_linear;
    return {3,    kQWeight,      kQBias,           kNormWeight,
            kEps, kWeightOffset, kConstantWeights, kQ};
  }

  int OutPosition(int part) const {
    return roles_.out + (roles_.activation == kAbsent ? part : 0);
  }

  static Strided StepsAt(const InfiniOpsValue* values, int position,
                         bool is_read_in_packs = false) {
    if (position == kAbsent || !IsTensor(values[position])) return {};
    const View view = View::Of(values[position]);
    const auto stride = view.FlatStride(view.rank() - 1);
    if (!stride) Decline("the leading dimensions must flatten");
    if (is_read_in_packs && !view.HasPackedRows())
      Decline("the factors must be dense and aligned along their rows");
    return {nullptr, *stride * view.element_bytes(),
            view.step(view.rank() - 1)};
  }

  Roles roles_;
  Projections problem_{};
  FloatType type_;
  bool has_norm_;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_PORTABLE_PROJECTIONS_H_
