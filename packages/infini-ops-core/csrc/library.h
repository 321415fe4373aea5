// A backend's compiled library, and the kernels it prepares.

#ifndef INFINI_OPS_LIBRARY_H_
#define INFINI_OPS_LIBRARY_H_

#include <cstdint>
#include <string>

#include "frame.h"
#include "infini_ops_abi.h"
#include "python.h"

namespace infini_ops {

// What stays the same from `prepare` to every `run`.
struct CallContext {
  std::string operator_name;
  int32_t count;
  int32_t device_id;
  uint32_t flags;
  uint32_t pairs, integer_lists;  // Masks of parameters.
};

class NativeKernel {
 public:
  NativeKernel(const InfiniOpsKernel& kernel, CallContext context)
      : kernel_(kernel), context_(std::move(context)) {}
  NativeKernel(const NativeKernel&) = delete;
  ~NativeKernel();

  uint64_t workspace_bytes() const { return kernel_.workspace_bytes; }
  void Run(const Frame& frame, void* stream, void* workspace,
           bool release_gil) const;

 private:
  InfiniOpsKernel kernel_;
  CallContext context_;
};

CallContext ContextOf(py::handle call, const Frame& frame);

// Null if the C interface can carry these arguments.
const char* WhyNotExpressible(const Frame& frame);

// Never unloaded: kernels and captured graphs outlive this object.
class Library {
 public:
  explicit Library(const std::string& path);

  // `call` is an `infini.ops.plugin.Call`. Returns a `NativeKernel`, or the
  // reason for declining.
  py::object Prepare(py::handle call, int index,
                     const std::string& variant) const;
  py::object ListVariants(py::handle call, int index) const;
  // The operator, slot and schema version of each.
  py::list Entries() const;
  const InfiniOpsLibrary& table() const { return table_; }

 private:
  InfiniOpsLibrary table_{};
};

}  // namespace infini_ops

#endif  // INFINI_OPS_LIBRARY_H_
