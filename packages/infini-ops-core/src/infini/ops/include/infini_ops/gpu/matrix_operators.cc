// The matrix operators on a vendor's BLAS. Operands that BLAS cannot address
// are staged in the workspace.

#include <algorithm>
#include <limits>
#include <numeric>
#include <optional>

#include "blas.h"
#include "elementwise.h"
#include "kernel.h"
#include "matrix_terms.h"

namespace infini_ops {
namespace {

constexpr int64_t kWorkspaceAlignment = 256;
constexpr int64_t kMaxBlasSize = std::numeric_limits<int32_t>::max();

std::optional<MatrixLayout> RowMajorLayout(const View& view) {
  const int row = view.rank() - 2, column = row + 1;
  const int64_t columns = view.shape[column];
  const int64_t leading = view.shape[row] == 1 ? columns : view.strides[row];
  const std::optional<int64_t> batch_stride = view.FlatStride(row);
  if (!batch_stride || (columns > 1 && view.strides[column] != 1) ||
      leading < columns || leading > kMaxBlasSize) {
    return std::nullopt;
  }
  const int64_t alignment =
      std::gcd(*batch_stride * view.element_bytes(), int64_t{view.alignment});
  return MatrixLayout{true, leading, *batch_stride, int(alignment)};
}

std::optional<MatrixLayout> AnyLayout(const View& view) {
  std::optional<MatrixLayout> by_rows = RowMajorLayout(view);
  std::optional<MatrixLayout> by_columns = RowMajorLayout(view.Transposed());
  if (!by_columns) return by_rows;
  by_columns->row_major = false;
  // A vector is both; the longer leading dimension can be the aligned one.
  return by_rows && by_rows->leading > 1 ? by_rows : by_columns;
}

// A contiguous copy of an operand, in the workspace.
struct Stage {
  Elementwise copy;
  int64_t offset;
};

class Product : public Kernel {
 public:
  Product(const Request& request, const Roles& roles, Terms terms)
      : roles_(roles) {
    terms.FoldBatchIntoRows();
    if (!RowMajorLayout(terms.d) && AnyLayout(terms.d)) {
      terms.Transpose();
      std::swap(roles_.a, roles_.b);
    }
    if (!AnyLayout(terms.a)) stage_a_ = StageInput(terms.a);
    if (!AnyLayout(terms.b)) stage_b_ = StageInput(terms.b);
    if (!RowMajorLayout(terms.d)) {
      const View staged = View::Contiguous(terms.d.dtype, terms.d.shape);
      stage_d_ = Stage{Elementwise::Copy(terms.d, staged), Reserve(staged)};
      terms.d = staged;
    }

    BlasProblem problem = Describe(request.call, terms);
    if (terms.c && IsBias(*terms.c)) {
      BlasProblem biased = problem;
      biased.has_bias = true;
      biased.c_alignment = terms.c->alignment;
      try {
        with_bias_.emplace(biased, request.variant);
      } catch (const Error& error) {
        if (error.status() != INFINI_OPS_DECLINED) throw;
      }
      if (with_bias_ && roles_.beta == kAbsent) return;
    }
    if (BlasProduct::kReadsSeparateC && terms.c &&
        terms.c->strides == terms.d.strides) {
      problem.c_alignment = terms.c->alignment;
    } else if (terms.c) {
      copy_c_ = Elementwise::Copy(terms.d, *terms.c);
    }
    plain_.emplace(problem, with_bias_ ? "" : request.variant);
  }

  uint64_t WorkspaceBytes() const override {
    return staged_bytes_ +
           std::max(plain_ ? plain_->workspace_bytes() : 0,
                    with_bias_ ? with_bias_->workspace_bytes() : 0);
  }

  Variants Alternatives() const {
    return (with_bias_ ? with_bias_ : plain_)->Alternatives();
  }

  void Run(const InfiniOpsCall& call) const override {
    char* workspace = static_cast<char*>(call.workspace);
    const auto input = [&](int index, const std::optional<Stage>& stage) {
      char* data = DataOf(call.values[index]);
      if (!stage) return data;
      stage->copy.Run({workspace + stage->offset, data}, call.stream);
      return workspace + stage->offset;
    };
    char* out = DataOf(OutputOf(call));
    char* d = stage_d_ ? workspace + stage_d_->offset : out;
    char* c = roles_.c == kAbsent ? nullptr : DataOf(call.values[roles_.c]);
    const float beta = c ? NumberOr(call, roles_.beta, 1) : 0;
    const bool use_bias = with_bias_ && beta == 1;
    if (!use_bias && beta != 0 && copy_c_) {
      copy_c_->Run({d, c}, call.stream);
      c = d;
    }
    (use_bias ? with_bias_ : plain_)
        ->Run({input(roles_.a, stage_a_), input(roles_.b, stage_b_), c, d,
               NumberOr(call, roles_.alpha, 1), beta},
              workspace + staged_bytes_, call.stream);
    if (stage_d_) stage_d_->copy.Run({out, d}, call.stream);
  }

 private:
  static bool IsBias(const View& c) {
    return c.FlatStride(c.rank() - 1) == 0 && c.strides.back() == 1;
  }

  static BlasProblem Describe(const InfiniOpsCall& call, const Terms& terms) {
    BlasProblem problem{};
    problem.device_id = call.device_id;
    problem.type = terms.d.float_type();
    problem.allow_tf32 = call.flags & INFINI_OPS_ALLOW_TF32;
    problem.m = terms.d.shape[terms.d.rank() - 2];
    problem.n = terms.d.shape.back();
    problem.k = terms.a.shape.back();
    problem.batch = terms.d.elements() / (problem.m * problem.n);
    if (std::max({problem.batch, problem.m, problem.n, problem.k}) >
        kMaxBlasSize) {
      Decline("a dimension is past BLAS's limit of 2^31 - 1");
    }
    problem.a = *AnyLayout(terms.a);
    problem.b = *AnyLayout(terms.b);
    problem.d = *RowMajorLayout(terms.d);
    problem.c_alignment = problem.d.alignment;
    return problem;
  }

  int64_t Reserve(const View& view) {
    const int64_t offset = staged_bytes_;
    staged_bytes_ +=
        CeilDiv(view.elements() * view.element_bytes(), kWorkspaceAlignment) *
        kWorkspaceAlignment;
    return offset;
  }

  // A matrix that the whole batch shares is staged once.
  Stage StageInput(View& view) {
    const Sizes shape = view.shape;
    if (view.FlatStride(view.rank() - 2) == 0) {
      while (view.rank() > 2) view = view.Select(0);
    }
    const View staged = View::Contiguous(view.dtype, view.shape);
    Stage stage{Elementwise::Copy(staged, view), Reserve(staged)};
    view = staged.BroadcastTo(shape);
    return stage;
  }

  Roles roles_;
  int64_t staged_bytes_ = 0;
  std::optional<Stage> stage_a_, stage_b_, stage_d_;
  std::optional<Elementwise> copy_c_;
  std::optional<BlasProduct> plain_, with_bias_;
};

// With K = 0 the result is `beta * c`.
class EmptyProduct : public Kernel {
 public:
  EmptyProduct(const Roles& roles, const Terms& terms)
      : roles_(roles), zero_(CopyKernels(terms.d, terms.d), {terms.d}) {
    if (!terms.c) return;
    const std::vector<View> views{terms.d, *terms.c};
    scale_.emplace(BinaryKernels(Formula::kMultiply, views), views);
  }

  void Run(const InfiniOpsCall& call) const override {
    char* out = DataOf(OutputOf(call));
    const float beta = NumberOr(call, roles_.beta, 1);
    if (scale_ && beta != 0) {
      scale_->Run({out, DataOf(call.values[roles_.c])}, call.stream,
                  BitsOf(beta, FloatType::kFloat32));
    } else {
      zero_.Run({out}, call.stream);
    }
  }

 private:
  Roles roles_;
  Elementwise zero_;
  std::optional<Elementwise> scale_;
};

KernelPtr PrepareMatrixProduct(const Request& request) {
  const Roles roles = RolesOf(request);
  const Terms terms(request.call, roles);
  terms.d.float_type();
  if (terms.a.shape.back() == 0) {
    return std::make_unique<EmptyProduct>(roles, terms);
  }
  return std::make_unique<Product>(request, roles, terms);
}

Variants MatrixProductVariants(const Request& request) {
  const KernelPtr kernel = PrepareMatrixProduct(request);
  const auto* product = dynamic_cast<const Product*>(kernel.get());
  return product ? product->Alternatives() : Variants{};
}

const Serves kMatrixProductEntries{
    {op::gemm::kOperator, op::matmul::kOperator, op::mm::kOperator,
     op::bmm::kOperator, op::addmm::kOperator, op::linear::kOperator},
    PrepareMatrixProduct,
    MatrixProductVariants,
    BlasProduct::kSlot};

}  // namespace
}  // namespace infini_ops
