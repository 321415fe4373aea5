// What every operator of a kernel library implements, and how it reports
// failure.

#ifndef INFINI_OPS_PORTABLE_KERNEL_H_
#define INFINI_OPS_PORTABLE_KERNEL_H_

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "infini_ops/operands.h"
#include "infini_ops_abi.h"

namespace infini_ops {

// The position of a parameter that an operator lacks.
inline constexpr int kAbsent = -1;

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
// device current.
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

// An operator, and the version of its parameters that a kernel knows.
struct Served {
  Served(const char* name, int version = 1) : name(name), version(version) {}
  const char* name;
  int version;
};

struct Entry : InfiniOpsEntry {
  KernelPtr (*prepare)(const Request&);
  Variants (*variants)(const Request&);
};

// This library's. Never destroyed: a thread may prepare while the process
// exits.
[[gnu::visibility("hidden")]] inline std::vector<Entry>& Entries() {
  static auto& entries = *new std::vector<Entry>;
  return entries;
}

// A constant of this type, beside a kernel, enters it in the library.
struct Serves {
  Serves(std::initializer_list<Served> operators,
         KernelPtr (*prepare)(const Request&),
         Variants (*variants)(const Request&) = nullptr, int index = 0) {
    for (const Served& served : operators) {
      Entries().push_back(
          {{served.name, index, served.version}, prepare, variants});
    }
  }
};

// `run(call)` as a kernel.
template <typename Runner>
KernelPtr KernelOf(Runner run) {
  struct Closure : Kernel {
    explicit Closure(Runner run) : run(std::move(run)) {}
    void Run(const InfiniOpsCall& call) const override { run(call); }
    Runner run;
  };
  return std::make_unique<Closure>(std::move(run));
}

// Variants that differ in one number, named like "warps8".
struct Knob {
  std::string name;
  std::vector<int> settings;

  int Read(const Request& request, int plain) const {
    if (request.variant.empty()) return plain;
    for (int setting : settings) {
      if (request.variant == name + std::to_string(setting)) return setting;
    }
    Decline("has no variant `" + request.variant + "`");
  }

  Variants Besides(int plain) const {
    Variants names;
    for (int setting : settings) {
      if (setting != plain) names.push_back(name + std::to_string(setting));
    }
    return names;
  }
};

// A kernel's address, as a launcher takes it.
template <typename Function>
const void* Symbol(Function* function) {
  return reinterpret_cast<const void*>(function);
}

// None if the operator, or the kernel's version of it, lacks that parameter.
inline const InfiniOpsValue& ValueAt(const InfiniOpsCall& call, int position) {
  static constexpr InfiniOpsValue kNone{};
  return position == kAbsent || position >= call.count ? kNone
                                                       : call.values[position];
}

inline bool IsNone(const InfiniOpsValue& value) {
  return value.kind == INFINI_OPS_VALUE_NONE;
}

inline bool IsTensor(const InfiniOpsValue& value) {
  return value.kind == INFINI_OPS_VALUE_TENSOR;
}

inline char* DataOf(const InfiniOpsValue& value) {
  return static_cast<char*>(value.as.tensor->data);
}

inline char* DataOrNull(const InfiniOpsValue& value) {
  return IsTensor(value) ? DataOf(value) : nullptr;
}

inline double NumberOf(const InfiniOpsValue& value) {
  return infini_ops_number(&value);
}

// For a kernel of several operators, whose last parameter it is.
inline const InfiniOpsValue& OutputOf(const InfiniOpsCall& call) {
  return call.values[call.count - 1];
}

}  // namespace infini_ops

#endif  // INFINI_OPS_PORTABLE_KERNEL_H_
