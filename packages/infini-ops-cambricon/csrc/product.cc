// The matrix operators.

#include "matrix_terms.h"
#include "operators.h"

#if CNNL_MAJOR < 2  // The same functions had other names.
#define cnnlCreateMatMulDescriptor cnnlMatMulDescCreate
#define cnnlDestroyMatMulDescriptor cnnlMatMulDescDestroy
#define cnnlCreateMatMulAlgo cnnlMatMulAlgoCreate
#define cnnlDestroyMatMulAlgo cnnlMatMulAlgoDestroy
#define cnnlGetBatchMatMulExAlgoHeuristic cnnlGetBatchMatMulAlgoHeuristic
#define cnnlGetBatchMatMulExHeuristicResult cnnlGetBatchMatMulHeuristicResult
#define cnnlBatchMatMulEx cnnlBatchMatMulBCast_v2
#endif

namespace infini_ops::cambricon {
namespace {

// Keeps one copy of a matrix that the batch repeats: CNNL broadcasts it.
View WithoutRepeats(View view) {
  for (int dim = 0; dim < view.rank() - 2; ++dim) {
    if (view.strides[dim] == 0) view.shape[dim] = 1;
  }
  return view;
}

struct Factor {
  Factor(Planner& planner, const View& view)
      : is_transposed(!IsDense(view) && IsDense(view.Transposed())),
        input(planner, is_transposed ? view.Transposed() : view) {}

  bool is_transposed;
  Input input;
};

// How CNNL is to compute one product, with or without an added term.
struct Recipe {
  Recipe(Planner& planner, const Factor& a, const Factor& b,
         cnnlTensorDescriptor_t result, bool is_batched, bool adds) {
    Set(CNNL_MATMUL_DESC_TRANSA, a.is_transposed);
    Set(CNNL_MATMUL_DESC_TRANSB, b.is_transposed);
    Set(CNNL_MATMUL_DESC_COMPUTE_TYPE, CNNL_DTYPE_FLOAT);
    // The call's TF32 flag follows torch's switch for CUDA, not that for MLUs.
    Set(CNNL_MATMUL_ALLOW_TF32, false);
    if (adds && !is_batched) Set(CNNL_MATMUL_USE_BETA, true);

    const Owned<cnnlMatMulHeuristicResult_t, cnnlCreateMatMulHeuristicResult,
                cnnlDestroyMatMulHeuristicResult>
        owner;
    cnnlMatMulHeuristicResult_t best = owner;
    int count = 0;
    size_t bytes = 0;
    if (is_batched) {
      NEUWARE_CALL(cnnlGetBatchMatMulExAlgoHeuristic, planner.handle, options,
                   a.input.descriptor(), b.input.descriptor(), result, nullptr,
                   1, &best, &count);
      NEUWARE_CALL(cnnlGetBatchMatMulExHeuristicResult, best, algorithm,
                   &bytes);
    } else {
      NEUWARE_CALL(cnnlGetMatMulAlgoHeuristic, planner.handle, options,
                   a.input.descriptor(), b.input.descriptor(), result, result,
                   nullptr, 1, &best, &count);
      NEUWARE_CALL(cnnlGetMatMulHeuristicResult, best, algorithm, &bytes);
    }
    scratch = planner.Reserve(bytes);
  }

  void Set(cnnlMatMulDescAttribute_t attribute, int32_t value) {
    NEUWARE_CALL(cnnlSetMatMulDescAttr, options, attribute, &value,
                 sizeof(value));
  }

  Owned<cnnlMatMulDescriptor_t, cnnlCreateMatMulDescriptor,
        cnnlDestroyMatMulDescriptor>
      options;
  Owned<cnnlMatMulAlgo_t, cnnlCreateMatMulAlgo, cnnlDestroyMatMulAlgo>
      algorithm;
  Region scratch;
};

class Product {
 public:
  Product(Planner& planner, const Output& output, const Roles& roles,
          const Terms& terms)
      : roles_(roles),
        is_batched_(terms.d.rank() > 2),
        a_(planner, terms.a),
        b_(planner, terms.b),
        plain_(planner, a_, b_, output.descriptor(), is_batched_, false) {
    if (!terms.c) return;
    adding_.emplace(planner, a_, b_, output.descriptor(), is_batched_, true);
    load_c_.emplace(planner, *terms.c,
                    View::Contiguous(terms.d.dtype, terms.d.shape));
  }

  void Run(const Handle& handle, const InfiniOpsCall& call,
           cnnlTensorDescriptor_t result, void* place) const {
    const float alpha = NumberOr(call, roles_.alpha, 1);
    const float beta = load_c_ ? NumberOr(call, roles_.beta, 1) : 0;
    // With `beta == 0`, `c` may hold NaN and must not be read.
    const Recipe& recipe = beta == 0 ? plain_ : *adding_;
    if (beta != 0 && DataOf(call.values[roles_.c]) != place) {
      load_c_->Run(handle, call, DataOf(call.values[roles_.c]), place);
    }
    void* a = a_.input.Load(handle, call, DataOf(call.values[roles_.a]));
    void* b = b_.input.Load(handle, call, DataOf(call.values[roles_.b]));
    if (is_batched_) {
      NEUWARE_CALL(cnnlBatchMatMulEx, handle, recipe.options, recipe.algorithm,
                   &alpha, a_.input.descriptor(), a, b_.input.descriptor(), b,
                   &beta, result, place, recipe.scratch.In(call),
                   recipe.scratch.bytes);
    } else {
      NEUWARE_CALL(cnnlMatMul_v2, handle, recipe.options, recipe.algorithm,
                   &alpha, a_.input.descriptor(), a, b_.input.descriptor(), b,
                   &beta, result, place, recipe.scratch.In(call),
                   recipe.scratch.bytes, result, place);
    }
  }

 private:
  Roles roles_;
  bool is_batched_;
  Factor a_, b_;
  Recipe plain_;
  std::optional<Recipe> adding_;
  std::optional<Copy> load_c_;
};

KernelPtr PrepareProduct(const Request& request) {
  Roles roles = RolesOf(request);
  Terms terms(request.call, roles);
  for (const View& view : {terms.a, terms.b, terms.c.value_or(terms.d)}) {
    RequireSameDtype(view, terms.d);
  }
  if (terms.a.shape.back() == 0) Decline("takes no product of zero terms");
  terms.FoldBatchIntoRows();
  if (!IsDense(terms.d) && IsDense(terms.d.Transposed())) {
    terms.Transpose();
    std::swap(roles.a, roles.b);
  }
  // One factor stays whole, so that the two still broadcast to the result.
  const View a = WithoutRepeats(terms.a), b = WithoutRepeats(terms.b);
  if (b.elements() < terms.b.elements()) {
    terms.b = b;
  } else {
    terms.a = a;
  }
  return MakeKernel<Product>(request, terms.d, roles, terms);
}

const Serves kProductEntries{
    {op::gemm::kOperator, op::matmul::kOperator, op::mm::kOperator,
     op::bmm::kOperator, op::addmm::kOperator, op::linear::kOperator},
    PrepareProduct};

}  // namespace
}  // namespace infini_ops::cambricon
