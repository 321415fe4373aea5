// All that the dispatcher asks of torch, through its C++ symbols where they
// are found, else through DLPack and Python objects.

#ifndef INFINI_OPS_TORCH_BRIDGE_H_
#define INFINI_OPS_TORCH_BRIDGE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "infini_ops_abi.h"
#include "module_global.h"
#include "python.h"
#include "torch_symbols.h"

namespace infini_ops {

struct DlpackExchangeApi;

inline constexpr int32_t kDlpackHost = 1, kDlpackCuda = 2;

// Holds the shapes and strides that the attribute route copies out.
using DimensionStorage = std::vector<std::unique_ptr<int64_t[]>>;

class TorchBridge {
 public:
  // `source` is the module `infini.ops._torch_probes`.
  static void Install(py::handle source);
  static TorchBridge& Get() { return *instance_; }

  // For tests: leaves out the quicker routes. Returns whether this torch has
  // those that were asked for.
  bool UseRoutes(bool symbols, bool dlpack);

  bool IsPlainTensor(PyObject* object) const {
    return Py_TYPE(object) == tensor_type_ ||
           Py_TYPE(object) == parameter_type_;
  }
  bool IsTensor(PyObject* object) const {
    return IsPlainTensor(object) || PyObject_TypeCheck(object, tensor_type_);
  }

  // False for tensors with no strided memory, such as sparse ones. With
  // `allow_hidden`, one that has strides but no storage reads as null data.
  bool Read(PyObject* tensor, InfiniOpsTensor& layout,
            DimensionStorage& storage, bool allow_hidden = false) const {
    // DLPack also fails for some of torch's devices.
    return ReadDlpack(tensor, layout) ||
           ReadAttributes(tensor, layout, storage, allow_hidden);
  }

  // Whether `bytes` from its first element are all there. They are not in fake
  // tensors, or once the storage has been freed or shrunk, as FSDP does.
  [[gnu::always_inline]] bool HasMemory(PyObject* tensor,
                                        const InfiniOpsTensor& layout,
                                        int64_t bytes) const {
    if (bytes == 0) return true;
    const char* data = static_cast<const char*>(layout.data);
    if (symbols_) return symbols_->StorageReaches(tensor, data + bytes);
    const py::object room = Invoke(bytes_from_start_, tensor);
    return data != nullptr && !room.is_none() && bytes <= room.cast<int64_t>();
  }

  // False where DLPack does not know the device's streams.
  bool CurrentStream(int32_t device_type, int32_t device_id,
                     void*& stream) const;

  // A dispatch mode, a tracer, a transform or forward-mode AD.
  bool IsIntercepting() const;
  bool IsGradEnabled() const {
    return symbols_ ? symbols_->is_grad_enabled()
                    : IsTrue(Invoke(is_grad_enabled_));
  }
  bool IsDeterministic() const {
    return symbols_ ? symbols_->is_deterministic(symbols_->context)
                    : IsTrue(Invoke(is_deterministic_));
  }

  // False only if autocast is known to be off for that type of device.
  bool MayAutocast(int32_t device_type) const;

  bool IsProfiling() const { return is_profiling_.Read() == Py_True; }

  // Shows under `name` in `torch.profiler`, if that is running.
  class ProfilerScope {
   public:
    explicit ProfilerScope(const std::string& name);
    ~ProfilerScope();

   private:
    py::object entered_;
  };

  bool RequiresGrad(PyObject* tensor) const;

  // Whether its values are a negation or conjugation of its bytes.
  bool HasLazyBit(PyObject* tensor, const InfiniOpsTensor& layout) const;

  // Tells autograd of a write. False if inference mode forbids that write.
  bool MarkWritten(PyObject* tensor) const;

  // `torch.set_default_device` is a function mode that would see every probe,
  // though it concerns none. This lifts it off the stack for one call.
  class FunctionModeScope {
   public:
    FunctionModeScope();
    ~FunctionModeScope();
    bool has_other_modes() const { return has_other_modes_; }

   private:
    py::object lifted_;
    bool has_other_modes_ = false;
  };

 private:
  explicit TorchBridge(py::handle source);
  bool ReadDlpack(PyObject* tensor, InfiniOpsTensor& layout) const;
  bool ReadAttributes(py::handle tensor, InfiniOpsTensor& layout,
                      DimensionStorage& storage, bool allow_hidden) const;

  inline static TorchBridge* instance_ = nullptr;

  PyTypeObject* tensor_type_;
  PyTypeObject* parameter_type_;
  std::optional<TorchSymbols> available_symbols_;
  const TorchSymbols* symbols_ = nullptr;
  const DlpackExchangeApi* available_exchange_ = nullptr;
  const DlpackExchangeApi* exchange_ = nullptr;
  std::vector<py::object> interception_probes_;
  ModuleGlobal forward_ad_level_, is_profiling_;
  py::object profiler_range_, is_grad_enabled_, is_deterministic_;
  py::object requires_grad_, is_neg_, is_conj_, is_inference_;
  py::object is_inference_mode_, increment_version_;
  bool increment_takes_tuple_;
  py::object function_mode_count_, pop_function_mode_, push_function_mode_;
  py::object default_device_mode_, dtype_codes_, device_codes_;
  py::object bytes_from_start_;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_TORCH_BRIDGE_H_
