#include "blas.h"

#include <map>

#include "platform.h"

namespace infini_ops {
namespace {

using Handle = INFINI_OPS_BLAS(Handle_t);

void CheckBlas(INFINI_OPS_BLAS(Status_t) status, const char* action) {
  if (status == sdk::kBlasSuccess) return;
  throw Error(INFINI_OPS_FAILED, std::string(sdk::kBlasName) + " could not " +
                                     action + ": status " +
                                     std::to_string(status));
}

// A handle holds a stream, so each thread has its own. Never destroyed: a
// captured graph may use its memory.
Handle HandleOf(int device_id) {
  thread_local std::map<int, Handle> handles;
  Handle& handle = handles[device_id];
  if (handle == nullptr) CheckBlas(INFINI_OPS_BLAS(Create)(&handle), "start");
  return handle;
}

auto OperationOf(const MatrixLayout& layout) {
  return layout.row_major ? sdk::kPlain : sdk::kTransposed;
}

}  // namespace

BlasProduct::BlasProduct(const BlasProblem& problem, const std::string& variant)
    : problem_(problem) {
  if (problem.has_bias) Decline(std::string(sdk::kBlasName) + " adds no bias");
  if (!variant.empty()) Decline("has no variant `" + variant + "`");
  HandleOf(problem.device_id);
}

// BLAS is column-major, so it computes the transpose of `d`, from `b` and `a`.
void BlasProduct::Run(const BlasOperands& operands, void*, void* stream) const {
  const BlasProblem& p = problem_;
  const auto type = p.type == FloatType::kFloat32   ? sdk::kFloat32
                    : p.type == FloatType::kFloat16 ? sdk::kFloat16
                                                    : sdk::kBfloat16;
  const Handle handle = HandleOf(p.device_id);
  CheckBlas(INFINI_OPS_BLAS(SetStream)(handle, static_cast<Stream>(stream)),
            "set the stream");
  CheckBlas(INFINI_OPS_BLAS(GemmStridedBatchedEx)(
                handle, OperationOf(p.b), OperationOf(p.a), p.n, p.m, p.k,
                &operands.alpha, operands.b, type, p.b.leading,
                p.b.batch_stride, operands.a, type, p.a.leading,
                p.a.batch_stride, &operands.beta, operands.d, type, p.d.leading,
                p.d.batch_stride, p.batch, sdk::kSumInFloat32, sdk::kAlgorithm),
            "multiply");
}

}  // namespace infini_ops
