#include "torch_symbols.h"

#include <dlfcn.h>

#include <string>

namespace infini_ops {
namespace {

// Of the start of a `TensorImpl` and a `StorageImpl`; both are larger.
constexpr size_t kSearchedBytes = 64;

// Offsets differ between releases, so a field is found where every sample keeps
// the value that it reports. `describe` gives a sample's address and that
// value.
template <typename Describe>
bool FindField(const py::list& samples, size_t end, size_t& offset,
               Describe describe) {
  for (offset = 0; offset + sizeof(void*) <= end; offset += sizeof(void*)) {
    bool agrees = true;
    for (py::handle sample : samples) {
      const auto [address, value] = describe(sample);
      agrees &= TorchSymbols::FieldOf<uintptr_t>(
                    reinterpret_cast<const void*>(address), offset) == value;
    }
    if (agrees) return true;
  }
  return false;
}

bool FindFields(const py::list& samples, TorchSymbols& symbols) {
  const auto address = [](py::handle object) {
    return object.attr("_cdata").cast<uintptr_t>();
  };
  const auto of_storage = [&](const char* method) {
    return [=](py::handle tensor) {
      const py::object storage = tensor.attr("untyped_storage")();
      return std::pair(address(storage),
                       storage.attr(method)().cast<uintptr_t>());
    };
  };
  return FindField(samples, Py_TYPE(py::object(samples[0]).ptr())->tp_basicsize,
                   symbols.tensor_offset,
                   [&](py::handle tensor) {
                     return std::pair(reinterpret_cast<uintptr_t>(tensor.ptr()),
                                      address(tensor));
                   }) &&
         FindField(samples, kSearchedBytes, symbols.storage_offset,
                   [&](py::handle tensor) {
                     return std::pair(
                         address(tensor),
                         address(tensor.attr("untyped_storage")()));
                   }) &&
         FindField(samples, kSearchedBytes, symbols.data_offset,
                   of_storage("data_ptr")) &&
         FindField(samples, kSearchedBytes, symbols.bytes_offset,
                   of_storage("nbytes"));
}

}  // namespace

std::optional<TorchSymbols> TorchSymbols::Find(py::handle source) try {
  const auto path = source.attr("extension_path")().cast<std::string>();
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return std::nullopt;
  const auto find = [&](auto& function, const char* name) {
    function = reinterpret_cast<std::decay_t<decltype(function)>>(
        dlsym(library, name));
    return function != nullptr;
  };
  TorchSymbols symbols{};
  find(symbols.to_dlpack, "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensor");
  for (py::handle key : source.attr("intercepting_keys")()) {
    symbols.intercepting_keys.push_back(key.cast<uint16_t>());
  }
  for (py::handle pair : source.attr("autocast_keys")()) {
    symbols.autocast_keys.push_back(pair.cast<std::pair<int32_t, uint16_t>>());
  }
  const void* (*global_context)();
  const bool complete =
      find(symbols.is_neg, "_ZN2at6native6is_negERKNS_6TensorE") &&
      find(symbols.is_conj, "_ZN2at6native7is_conjERKNS_6TensorE") &&
      find(symbols.is_inference, "_ZN2at6native12is_inferenceERKNS_6TensorE") &&
      find(symbols.requires_grad, "_ZNK3c1010TensorImpl13requires_gradEv") &&
      find(symbols.bump_version,
           "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE") &&
      find(symbols.is_grad_enabled, "_ZN3c108GradMode10is_enabledEv") &&
      find(symbols.is_key_included,
           "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE") &&
      find(symbols.is_key_excluded,
           "_ZN3c104impl28tls_is_dispatch_key_excludedENS_11DispatchKeyE") &&
      find(symbols.dispatch_mode_count,
           "_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv") &&
      find(symbols.function_mode_count,
           "_ZN2at4impl22PythonTorchFunctionTLS9stack_lenEv") &&
      find(symbols.is_deterministic,
           "_ZNK2at7Context23deterministicAlgorithmsEv") &&
      find(global_context, "_ZN2at13globalContextEv") &&
      FindFields(source.attr("sample_tensors")(), symbols);
  if (!complete) return std::nullopt;
  symbols.context = global_context();
  return symbols;
} catch (py::error_already_set& error) {
  if (!error.matches(PyExc_Exception)) throw;
  return std::nullopt;
}

}  // namespace infini_ops
