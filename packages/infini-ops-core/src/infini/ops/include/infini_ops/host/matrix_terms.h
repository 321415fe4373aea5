// Every matrix operator as `d = alpha * a @ b + beta * c`.

#ifndef INFINI_OPS_PORTABLE_MATRIX_TERMS_H_
#define INFINI_OPS_PORTABLE_MATRIX_TERMS_H_

#include <algorithm>
#include <optional>

#include "kernel.h"
#include "view.h"

namespace infini_ops {

// Where an operator keeps each term among its parameters.
struct Roles {
  int a = op::mm::kInput, b = op::mm::kMat2, c = kAbsent, alpha = kAbsent,
      beta = kAbsent;
  bool transpose_a = false, transpose_b = false;
};

inline Roles RolesOf(const Request& request) {
  const InfiniOpsValue* values = request.call.values;
  Roles roles;
  if (request.operator_name == op::gemm::kOperator) {
    using namespace op::gemm;
    roles = {kA,
             kB,
             kC,
             kAlpha,
             kBeta,
             values[kTransA].as.integer != 0,
             values[kTransB].as.integer != 0};
  } else if (request.operator_name == op::addmm::kOperator) {
    using namespace op::addmm;
    roles = {kMat1, kMat2, kInput, kAlpha, kBeta};
  } else if (request.operator_name == op::linear::kOperator) {
    using namespace op::linear;
    roles = {kInput,
             kWeight,
             kBias,
             kAbsent,
             kAbsent,
             false,
             values[kWeight].as.tensor->ndim > 1};
  }
  if (roles.c != kAbsent && !IsTensor(values[roles.c])) roles.c = kAbsent;
  return roles;
}

inline float NumberOr(const InfiniOpsCall& call, int index, float fallback) {
  return index == kAbsent ? fallback : NumberOf(call.values[index]);
}

// All four terms with the same batch dimensions, then two of the matrix.
struct Terms {
  View a, b, d;
  std::optional<View> c;

  Terms(const InfiniOpsCall& call, const Roles& roles)
      : a(View::Of(call.values[roles.a])),
        b(View::Of(call.values[roles.b])),
        d(View::Of(OutputOf(call))) {
    if (roles.c != kAbsent) {
      c = View::Of(call.values[roles.c]).BroadcastTo(d.shape);
    }
    if (roles.transpose_a) a = a.Transposed();
    if (roles.transpose_b) b = b.Transposed();
    if (b.rank() == 1) {
      b = b.Unsqueeze(1);
      UnsqueezeResult(d.rank());
    }
    if (a.rank() == 1) {
      a = a.Unsqueeze(0);
      UnsqueezeResult(d.rank() - 1);
    }
    for (View* view : {&a, &b}) {
      Sizes shape = d.shape;
      std::copy(view->shape.end() - 2, view->shape.end(), shape.end() - 2);
      *view = view->BroadcastTo(shape);
    }
  }

  void UnsqueezeResult(int dim) {
    d = d.Unsqueeze(dim);
    if (c) c = c->Unsqueeze(dim);
  }

  // One tall product is much faster than a batch that shares `b`.
  void FoldBatchIntoRows() {
    const int rows = d.rank() - 1;
    if (b.FlatStride(rows - 1) != 0 || !a.FlatStride(rows) ||
        !d.FlatStride(rows) || (c && !c->FlatStride(rows))) {
      return;
    }
    const int64_t row_count = d.elements() / d.shape.back();  // Never empty.
    for (View* view : {&a, &d, c ? &*c : nullptr}) {
      if (view == nullptr) continue;
      view->strides = {*view->FlatStride(rows), view->strides.back()};
      view->shape = {row_count, view->shape.back()};
    }
    while (b.rank() > 2) b = b.Select(0);
  }

  void Transpose() {
    const View old_a = a;
    a = b.Transposed();
    b = old_a.Transposed();
    d = d.Transposed();
    if (c) c = c->Transposed();
  }
};

}  // namespace infini_ops

#endif  // INFINI_OPS_PORTABLE_MATRIX_TERMS_H_
