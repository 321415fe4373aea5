// What every operator of this library implements, and how it reports failure.

#ifndef INFINI_OPS_NVIDIA_KERNEL_H_
#define INFINI_OPS_NVIDIA_KERNEL_H_

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "infini_ops_abi.h"

namespace infini_ops::nvidia {

// Turned into a status at the C boundary.
class Error : public std::runtime_error {
 public:
  Error(int32_t status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  int32_t status() const { return status_; }

 private:
  int32_t status_;
};

[[noreturn]] inline void Decline(const std::string& reason) {
  throw Error(INFINI_OPS_DECLINED, reason);
}

// Prepared once per plan. Both the constructor and `Run` are called with the
// device's context current.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void Run(const InfiniOpsCall& call) const = 0;
  virtual uint64_t WorkspaceBytes() const { return 0; }
};

struct Request {
  std::string operator_name;
  std::string variant;
  const InfiniOpsCall& call;
};

using KernelPtr = std::unique_ptr<Kernel>;
using Variants = std::vector<std::string>;

KernelPtr PrepareBinary(const Request& request);
KernelPtr PrepareCopy(const Request& request);
KernelPtr PrepareFill(const Request& request);
KernelPtr PrepareSiluAndMul(const Request& request);
KernelPtr PrepareCat(const Request& request);
KernelPtr PrepareRmsNorm(const Request& request);
KernelPtr PrepareMatrixProduct(const Request& request);

Variants RmsNormVariants(const Request& request);
Variants MatrixProductVariants(const Request& request);

inline bool IsTensor(const InfiniOpsValue& value) {
  return value.kind == INFINI_OPS_VALUE_TENSOR;
}

inline char* DataOf(const InfiniOpsValue& value) {
  return static_cast<char*>(value.as.tensor->data);
}

inline double NumberOf(const InfiniOpsValue& value) {
  return value.kind == INFINI_OPS_VALUE_REAL
             ? value.as.real
             : static_cast<double>(value.as.integer);
}

inline const InfiniOpsValue& OutputOf(const InfiniOpsCall& call) {
  return call.values[call.count - 1];
}

}  // namespace infini_ops::nvidia

#endif  // INFINI_OPS_NVIDIA_KERNEL_H_
