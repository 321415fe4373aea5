// One cuBLASLt product with its descriptors and algorithm prepared.

#ifndef INFINI_OPS_NVIDIA_BLAS_H_
#define INFINI_OPS_NVIDIA_BLAS_H_

#include <cublasLt.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "blas_problem.h"

namespace infini_ops {

class BlasProduct {
 public:
  static constexpr int kSlot = 1;
  static constexpr bool kReadsSeparateC = true;

  // Declines if cuBLASLt is missing or has no such algorithm. An empty
  // `variant` is its first suggestion.
  BlasProduct(const BlasProblem& problem, const std::string& variant);

  // Names of the algorithms that cuBLASLt suggests after its first.
  std::vector<std::string> Alternatives() const;

  uint64_t workspace_bytes() const { return choice_.workspaceSize; }
  void Run(const BlasOperands& operands, void* workspace, void* stream) const;

 private:
  using Algorithm = cublasLtMatmulHeuristicResult_t;

  // For the same product with `m` rows.
  std::vector<Algorithm> Suggest(int64_t m, int count) const;
  std::optional<Algorithm> Find(int64_t m, const std::string& variant) const;

  std::optional<Algorithm> FindForRoundedRows(const std::string& variant) const;

  BlasProblem problem_;
  cublasLtHandle_t handle_;
  std::shared_ptr<cublasLtMatmulDescOpaque_t> operation_;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> a_, b_, d_;
  mutable std::mutex bias_mutex_;  // The bias pointer lives in `operation_`.
  Algorithm choice_{};
};

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_BLAS_H_
