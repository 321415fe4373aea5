// Torch's own C++ functions for the checks made on every call. Through Python
// the same checks take a third as long as a GPU launch.
//
// Nothing is linked. The functions are looked up by mangled name, which fixes
// their parameters, in the torch that is already loaded. If one is missing,
// none is used and `TorchBridge` asks through Python.

#ifndef INFINI_OPS_TORCH_SYMBOLS_H_
#define INFINI_OPS_TORCH_SYMBOLS_H_

#include <cstdint>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "infini_ops_abi.h"
#include "python.h"

namespace infini_ops {

struct TorchSymbols {
  // An `at::Tensor`: one pointer, to its `TensorImpl`.
  using Tensor = const void*;

  // `source` is the module `infini.ops._torch_probes`.
  static std::optional<TorchSymbols> Find(py::handle source);

  const Tensor& Unwrap(PyObject* tensor) const {
    return *reinterpret_cast<const Tensor*>(reinterpret_cast<char*>(tensor) +
                                            tensor_offset);
  }

  // Whether the tensor's storage has memory, and that reaches as far as `end`.
  bool StorageReaches(PyObject* tensor, const char* end) const {
    const char* storage = FieldOf<const char*>(Unwrap(tensor), storage_offset);
    if (storage == nullptr) return false;
    const char* data = FieldOf<const char*>(storage, data_offset);
    return data != nullptr &&
           end - data <= FieldOf<int64_t>(storage, bytes_offset);
  }

  template <typename T>
  static T FieldOf(const void* object, size_t offset) {
    T value;
    std::memcpy(&value, static_cast<const char*>(object) + offset, sizeof(T));
    return value;
  }

  size_t tensor_offset;
  size_t storage_offset;             // Within a `TensorImpl`.
  size_t data_offset, bytes_offset;  // Within a `StorageImpl`.
  const void* context;               // `at::globalContext()`.
  std::vector<uint16_t> intercepting_keys;
  std::vector<std::pair<int32_t, uint16_t>> autocast_keys;  // By device type.

  bool (*is_neg)(const Tensor&);
  bool (*is_conj)(const Tensor&);
  bool (*is_inference)(const Tensor&);
  bool (*requires_grad)(Tensor);
  void (*bump_version)(const Tensor&);
  bool (*is_grad_enabled)();
  bool (*is_key_included)(uint16_t);
  bool (*is_key_excluded)(uint16_t);
  int64_t (*dispatch_mode_count)();
  int64_t (*function_mode_count)();
  bool (*is_deterministic)(const void* context);

  // What the DLPack exchange API calls after unwrapping. Null in older
  // releases.
  void (*to_dlpack)(const Tensor&, InfiniOpsTensor*);
};

}  // namespace infini_ops

#endif  // INFINI_OPS_TORCH_SYMBOLS_H_
