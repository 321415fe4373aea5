// The operators of slot 0, each as aclnn calls.

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "kernel.h"
#include "launcher.h"
#include "matrix_terms.h"

namespace infini_ops::ascend {
namespace {

constexpr InfiniOpsDtype kFloat32{INFINI_OPS_FLOAT, 32, 1};
constexpr size_t kMaxCatTensors = 32;
constexpr int kMaxMatmulRank = 6;

// `(input, other, alpha, out)`, or without `alpha`. `other` is a tensor or a
// number.
template <typename... Alpha>
struct Arithmetic {
  explicit Arithmetic(const std::string& name)
      : with_tensor(name), with_number(name + "s") {}

  Operator<Tensor, Tensor, Alpha..., Tensor> with_tensor;
  Operator<Tensor, Scalar, Alpha..., Tensor> with_number;
};

// `(c, a, b, beta, alpha, out, math)`.
using ScaledProduct =
    Operator<Tensor, Tensor, Tensor, Scalar, Scalar, Tensor, CubeMath>;

const Arithmetic<Scalar> kAdd("aclnnAdd"), kSub("aclnnSub");
const Arithmetic<> kMul("aclnnMul"), kDiv("aclnnDiv");
const Operator<Tensor, DataType, Tensor> kCast("aclnnCast");
const Operator<std::vector<Tensor>, int64_t, Tensor> kCat("aclnnCat");
const Operator<Tensor, Tensor, Tensor, CubeMath> kMatmul("aclnnMatmul");
const ScaledProduct kAddmm("aclnnAddmm"), kBaddbmm("aclnnBaddbmm");
// `(input, weight, eps, out, inverse_rms)`.
const Operator<Tensor, Tensor, double, Tensor, Tensor> kRmsNorm("aclnnRmsNorm");

Tensor TensorOf(const InfiniOpsValue& value) {
  return {View::Of(value), DataOf(value)};
}

void RequireOneDtype(const View& a, const View& b) {
  if (!SameDtype(a, b)) Decline("takes tensors of one dtype");
}

void RequireDense(const View& out) {
  if (out.elements() > 1 && out.FlatStride(out.rank()) != 1) {
    Decline("the output must be contiguous");
  }
}

template <typename... Alpha>
void Compute(const Arithmetic<Alpha...>& arithmetic, const InfiniOpsCall& call,
             Launcher& launch, Alpha... alpha) {
  const InfiniOpsValue& other = call.values[op::add::kOther];
  const Tensor out = TensorOf(OutputOf(call));
  Tensor input = TensorOf(call.values[op::add::kInput]);
  // aclnn may round a number to the tensors' 16 bits, where 1e5 is infinite.
  const bool has_number = !IsTensor(other) || (... || (alpha.value != 1));
  if (has_number && input.view.dtype.bits < kFloat32.bits) {
    const Tensor wide = launch.Scratch(kFloat32, input.view.shape);
    launch(kCast, input, DataType::kFloat32, wide);
    input = wide;
  }
  if (IsTensor(other)) {
    launch(arithmetic.with_tensor, input, TensorOf(other), alpha..., out);
  } else {
    launch(arithmetic.with_number, input, Scalar{NumberOf(other)}, alpha...,
           out);
  }
}

// aclnn broadcasts a dimension of size 1 in place, but copies one of stride 0.
void Shrink(View& view, int dim) {
  if (view.strides[dim] == 0) view.shape[dim] = 1;
}

Scalar ScaleOf(double value) {
  if (value != 0 && std::abs(value) <= FLT_EPSILON) {
    throw Error(INFINI_OPS_BAD_VALUE,
                "aclnn takes an `alpha` or `beta` under 1.2e-7 for zero; scale "
                "an operand instead");
  }
  return {value};
}

KernelPtr PrepareArithmetic(const Request& request) {
  const InfiniOpsValue* values = request.call.values;
  const std::string& name = request.operator_name;
  const View out = View::Of(OutputOf(request.call));
  RequireOneDtype(View::Of(values[op::add::kInput]), out);
  std::vector<int> numbers;
  if (IsTensor(values[op::add::kOther])) {
    RequireOneDtype(View::Of(values[op::add::kOther]), out);
  } else {
    numbers.push_back(op::add::kOther);
  }
  // aclnn rounds the quotient before it truncates, which can cross an integer.
  if (name == "div" && !IsNone(values[op::div::kRoundingMode]))
    Decline("takes no `rounding_mode`");
  if (name == "mul" || name == "div") {
    const auto* op = name == "mul" ? &kMul : &kDiv;
    return MakeKernel(request, numbers, [op](const auto& call, auto& launch) {
      Compute(*op, call, launch);
    });
  }
  numbers.push_back(op::add::kAlpha);
  const auto* op = name == "add" ? &kAdd : &kSub;
  return MakeKernel(request, numbers, [op](const auto& call, auto& launch) {
    Compute(*op, call, launch, Scalar{NumberOf(call.values[op::add::kAlpha])});
  });
}

KernelPtr PrepareCast(const Request& request) {
  return MakeKernel(request, {}, [](const auto& call, auto& launch) {
    const Tensor out = TensorOf(OutputOf(call));
    launch(kCast, TensorOf(call.values[op::cast::kInput]), DataTypeOf(out.view),
           out);
  });
}

KernelPtr PrepareCat(const Request& request) {
  return MakeKernel(request, {}, [](const auto& call, auto& launch) {
    const Tensor out = TensorOf(OutputOf(call));
    std::vector<Tensor> parts;
    for (int i = 0; i < call.values[op::cat::kTensors].count; ++i) {
      const InfiniOpsTensor& part = call.values[op::cat::kTensors].as.tensor[i];
      const View view = View::Of(part);
      RequireOneDtype(view, out.view);
      if (view.elements() > 0) parts.push_back({view, part.data});
    }
    if (parts.size() > kMaxCatTensors) Decline("joins at most 32 tensors");
    const int64_t dim = call.values[op::cat::kDim].as.integer;
    launch(kCat, parts, dim < 0 ? dim + out.view.rank() : dim, out);
  });
}

KernelPtr PrepareProduct(const Request& request) {
  const Roles roles = RolesOf(request);
  Terms terms(request.call, roles);
  for (const View& term : {terms.a, terms.b, terms.c.value_or(terms.d)}) {
    RequireOneDtype(term, terms.d);
  }
  if (terms.a.shape.back() == 0) Decline("takes no product of zero terms");
  RequireDense(terms.d);
  terms.FoldBatchIntoRows();
  const int rank = terms.d.rank();
  const bool only_multiplies = !terms.c && roles.alpha == kAbsent;
  if (rank > (only_multiplies ? kMaxMatmulRank : 3)) {
    Decline("takes at most 6 dimensions, or 3 with a scale or an added term");
  }
  for (int dim = 0; only_multiplies && dim < rank - 2; ++dim) {
    Shrink(terms.b.strides[dim] == 0 ? terms.b : terms.a, dim);
  }
  for (int dim = 0; terms.c && dim < rank; ++dim) Shrink(*terms.c, dim);

  std::vector<int> numbers;
  for (int position : {roles.alpha, roles.beta}) {
    if (position != kAbsent) numbers.push_back(position);
  }
  const auto* scaled = rank == 2 ? &kAddmm : &kBaddbmm;
  return MakeKernel(request, numbers, [=](const auto& call, auto& launch) {
    const Tensor a{terms.a, DataOf(call.values[roles.a])};
    const Tensor b{terms.b, DataOf(call.values[roles.b])};
    const Tensor d{terms.d, DataOf(OutputOf(call))};
    const Scalar alpha = ScaleOf(NumberOr(call, roles.alpha, 1));
    const Scalar beta = ScaleOf(terms.c ? NumberOr(call, roles.beta, 1) : 0);
    if (alpha.value == 1 && beta.value == 0) {
      return launch(kMatmul, a, b, d, CubeMath::kKeepDtype);
    }
    // With a `beta` of zero aclnn wants a `c`, but does not read it.
    const Tensor c =
        terms.c ? Tensor{*terms.c, DataOf(call.values[roles.c])} : d;
    launch(*scaled, c, a, b, beta, alpha, d, CubeMath::kKeepDtype);
    // The plan also serves calls in place, for which aclnn has another route.
    if (launch.is_measuring() && c.view.shape == d.view.shape) {
      const Tensor apart{c.view, Launcher::NoMemory()};
      for (const Tensor& term : {apart, d}) {
        launch(*scaled, term, a, b, beta, alpha, d, CubeMath::kKeepDtype);
      }
    }
  });
}

KernelPtr PrepareRmsNorm(const Request& request) {
  const View input = View::Of(request.call.values[op::rms_norm::kInput]);
  const View weight = View::Of(request.call.values[op::rms_norm::kWeight]);
  const View out = View::Of(OutputOf(request.call));
  RequireOneDtype(input, out);
  RequireDense(out);
  if (!SameDtype(weight, input) && DataTypeOf(weight) != DataType::kFloat32) {
    Decline("`weight` must be float32, or of the dtype of `input`");
  }
  Sizes rows = input.shape;
  rows.back() = 1;
  return MakeKernel(request, {}, [=](const auto& call, auto& launch) {
    const Tensor x{input, DataOf(call.values[op::rms_norm::kInput])};
    const Tensor y{out, DataOf(OutputOf(call))};
    // aclnn does not promise that this operator works in place.
    const bool is_staged = x.data == y.data || launch.is_measuring();
    const Tensor target = is_staged ? launch.Scratch(out.dtype, out.shape) : y;
    launch(kRmsNorm, x,
           Tensor{weight, DataOf(call.values[op::rms_norm::kWeight])},
           NumberOf(call.values[op::rms_norm::kEps]), target,
           launch.Scratch(kFloat32, rows));
    if (is_staged) launch(kCast, target, DataTypeOf(out), y);
  });
}

const Serves kArithmeticEntries{{op::add::kOperator, op::sub::kOperator,
                                 op::mul::kOperator, op::div::kOperator},
                                PrepareArithmetic};
const Serves kCastEntries{{op::cast::kOperator}, PrepareCast};
const Serves kCatEntries{{op::cat::kOperator}, PrepareCat};
const Serves kProductEntries{
    {op::gemm::kOperator, op::matmul::kOperator, op::mm::kOperator,
     op::bmm::kOperator, op::addmm::kOperator, op::linear::kOperator},
    PrepareProduct};
const Serves kRmsNormEntries{{op::rms_norm::kOperator}, PrepareRmsNorm};

}  // namespace
}  // namespace infini_ops::ascend
