// The C boundary: the library's entries, and exceptions turned into statuses.

#ifndef INFINI_OPS_PORTABLE_BOUNDARY_H_
#define INFINI_OPS_PORTABLE_BOUNDARY_H_

#include <cstdio>
#include <cstring>
#include <exception>

#include "kernel.h"

namespace infini_ops {

template <typename Call, typename Action>
int32_t Report(const Call* call, Action action) {
  try {
    action();
    return INFINI_OPS_OK;
  } catch (const std::exception& error) {
    std::snprintf(call->message, INFINI_OPS_MESSAGE_BYTES, "%s", error.what());
    const auto* known = dynamic_cast<const Error*>(&error);
    return known ? known->status() : INFINI_OPS_FAILED;
  }
}

// The functions of an `InfiniOpsLibrary`. A plan keeps a `Device`, made from
// the device's index, and a `Scope` of that makes it current while it lives.
template <typename Scope, typename Device = int>
class Boundary {
 public:
  static int32_t Prepare(const char* name, int32_t index, const char* variant,
                         const InfiniOpsCall* call, InfiniOpsKernel* kernel) {
    return Report(call, [&] {
      const Device device(call->device_id);
      const Scope scope(device);
      auto* state =
          new State{device, Find(name, index).prepare({name, variant, *call})};
      kernel->state = state;
      kernel->workspace_bytes = state->kernel->WorkspaceBytes();
      kernel->run = Run;
      kernel->release = [](void* state) { delete static_cast<State*>(state); };
    });
  }

  static int32_t ListVariants(const char* name, int32_t index,
                              const InfiniOpsCall* call) {
    return Report(call, [&] {
      const Entry& entry = Find(name, index);
      std::string names;
      if (entry.variants != nullptr) {
        const Scope scope{Device(call->device_id)};
        for (const std::string& variant : entry.variants({name, "", *call})) {
          names += variant + " ";
        }
      }
      std::snprintf(call->message, INFINI_OPS_MESSAGE_BYTES, "%s",
                    names.c_str());
    });
  }

  static const InfiniOpsEntry* ListEntries(int32_t position) {
    const bool exists = static_cast<size_t>(position) < Entries().size();
    return exists ? &Entries()[position] : nullptr;
  }

  static constexpr InfiniOpsLibrary kLibrary{sizeof(InfiniOpsLibrary),
                                             INFINI_OPS_ABI_VERSION,
                                             Prepare,
                                             ListVariants,
                                             nullptr,
                                             nullptr,
                                             ListEntries};

 private:
  struct State {
    Device device;
    KernelPtr kernel;
  };

  static const Entry& Find(const char* name, int index) {
    for (const Entry& entry : Entries()) {
      if (entry.index == index && std::strcmp(entry.operator_name, name) == 0)
        return entry;
    }
    Decline(std::string("has no kernel for `") + name + "`");
  }

  static int32_t Run(void* pointer, const InfiniOpsCall* call) {
    return Report(call, [&] {
      const State& state = *static_cast<State*>(pointer);
      const Scope scope(state.device);
      state.kernel->Run(*call);
    });
  }
};

}  // namespace infini_ops

#endif  // INFINI_OPS_PORTABLE_BOUNDARY_H_
