// One product, on a BLAS that has cuBLAS's `GemmStridedBatchedEx`.

#ifndef INFINI_OPS_CUDA_LIKE_BLAS_H_
#define INFINI_OPS_CUDA_LIKE_BLAS_H_

#include <string>

#include "blas_problem.h"
#include "kernel.h"

namespace infini_ops {

class BlasProduct {
 public:
  static constexpr int kSlot = 0;
  static constexpr bool kReadsSeparateC = false;

  BlasProduct(const BlasProblem& problem, const std::string& variant);

  Variants Alternatives() const { return {}; }
  uint64_t workspace_bytes() const { return 0; }
  void Run(const BlasOperands& operands, void* workspace, void* stream) const;

 private:
  BlasProblem problem_;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_CUDA_LIKE_BLAS_H_
