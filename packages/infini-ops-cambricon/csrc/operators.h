// Slot 0's operators, each one CNNL call that writes a dense output.

#ifndef INFINI_OPS_CAMBRICON_OPERATORS_H_
#define INFINI_OPS_CAMBRICON_OPERATORS_H_

#include "operand.h"

namespace infini_ops::cambricon {

// `Operation` is made from a `Planner`, the `Output` and `arguments`. Its `Run`
// gets the descriptor and the address of a dense result to write.
template <typename Operation, typename... Arguments>
KernelPtr MakeKernel(const Request& request, const View& result,
                     const Arguments&... arguments) {
  struct Staged : Kernel {
    Staged(Planner&& planner, const View& result, const Arguments&... arguments)
        : output(planner, result),
          operation(planner, output, arguments...),
          bytes(planner.reserved()) {}

    void Run(const InfiniOpsCall& call) const override {
      const Handle handle(call);
      void* data = DataOf(OutputOf(call));
      operation.Run(handle, call, output.descriptor(),
                    output.Place(call, data));
      output.Store(handle, call, data);
    }

    uint64_t WorkspaceBytes() const override { return bytes; }

    Output output;
    Operation operation;
    size_t bytes;
  };
  return std::make_unique<Staged>(Planner(request.call), result, arguments...);
}

inline void RequireSameDtype(const View& view, const View& result) {
  if (!SameDtype(view, result)) Decline("takes tensors of one dtype");
}

}  // namespace infini_ops::cambricon

#endif  // INFINI_OPS_CAMBRICON_OPERATORS_H_
