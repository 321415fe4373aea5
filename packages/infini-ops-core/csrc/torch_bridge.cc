#include "torch_bridge.h"

namespace infini_ops {

// The part of DLPack 1.2's `DLPackExchangeAPI` that is used here.
struct DlpackExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const void* previous_api;
  const void* allocate;
  const void* export_managed;
  const void* import_managed;
  int (*export_borrowed)(void* object, InfiniOpsTensor* tensor);
  int (*current_stream)(int32_t device_type, int32_t device_id, void** stream);
};

namespace {

PyTypeObject* AsType(const py::object& object) {
  return reinterpret_cast<PyTypeObject*>(object.inc_ref().ptr());
}

const DlpackExchangeApi* FindExchangeApi(py::handle tensor_type) {
  constexpr const char* kName = "dlpack_exchange_api";
  const py::object capsule =
      py::getattr(tensor_type, "__dlpack_c_exchange_api__", py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), kName)) return nullptr;
  const auto* api = static_cast<const DlpackExchangeApi*>(
      PyCapsule_GetPointer(capsule.ptr(), kName));
  return api->major_version == 1 && api->export_borrowed ? api : nullptr;
}

int64_t IntegerAt(py::handle tuple, Py_ssize_t index) {
  PyObject* item = PyTuple_GetItem(tuple.ptr(), index);
  const int64_t value = item ? PyLong_AsLongLong(item) : -1;
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

}  // namespace

void TorchBridge::Install(py::handle source) {
  instance_ = new TorchBridge(source);
}

TorchBridge::TorchBridge(py::handle source)
    : tensor_type_(AsType(source.attr("Tensor"))),
      parameter_type_(AsType(source.attr("Parameter"))),
      available_symbols_(TorchSymbols::Find(source)),
      available_exchange_(FindExchangeApi(source.attr("Tensor"))),
      forward_ad_level_(source.attr("forward_ad_globals"), "_current_level"),
      is_profiling_(source.attr("profiler_globals"), "_is_profiler_enabled"),
      profiler_range_(source.attr("profiler_range")),
      is_grad_enabled_(source.attr("is_grad_enabled")),
      is_deterministic_(source.attr("is_deterministic")),
      requires_grad_(source.attr("Tensor").attr("requires_grad")),
      is_neg_(source.attr("Tensor").attr("is_neg")),
      is_conj_(source.attr("Tensor").attr("is_conj")),
      is_inference_(source.attr("Tensor").attr("is_inference")),
      is_inference_mode_(source.attr("is_inference_mode")),
      increment_version_(source.attr("increment_version")),
      increment_takes_tuple_(IsTrue(source.attr("increment_takes_tuple"))),
      function_mode_count_(source.attr("function_mode_count")),
      pop_function_mode_(source.attr("pop_function_mode")),
      push_function_mode_(source.attr("push_function_mode")),
      default_device_mode_(source.attr("DeviceContext")),
      dtype_codes_(source.attr("dtype_codes")),
      device_codes_(source.attr("device_codes")),
      bytes_from_start_(source.attr("bytes_from_start")) {
  for (py::handle probe : source.attr("interception_probes")) {
    interception_probes_.push_back(py::reinterpret_borrow<py::object>(probe));
  }
  UseRoutes(true, true);
}

bool TorchBridge::UseRoutes(bool symbols, bool dlpack) {
  symbols_ = symbols && available_symbols_ ? &*available_symbols_ : nullptr;
  exchange_ = dlpack ? available_exchange_ : nullptr;
  return symbols ? symbols_ != nullptr : !dlpack || exchange_ != nullptr;
}

bool TorchBridge::ReadDlpack(PyObject* tensor, InfiniOpsTensor& layout) const {
  if (exchange_ == nullptr) return false;
  if (symbols_ && symbols_->to_dlpack) {
    try {
      symbols_->to_dlpack(symbols_->Unwrap(tensor), &layout);
    } catch (const std::exception&) {
      return false;
    }
  } else if (exchange_->export_borrowed(tensor, &layout) != 0) {
    PyErr_Clear();
    return false;
  }
  layout.data = static_cast<char*>(layout.data) + layout.byte_offset;
  layout.byte_offset = 0;
  return true;
}

[[gnu::noinline]] bool TorchBridge::ReadAttributes(py::handle tensor,
                                                   InfiniOpsTensor& layout,
                                                   DimensionStorage& storage,
                                                   bool allow_hidden) const
    try {
  static PyObject* const kShape = Intern("shape");
  static PyObject* const kStride = Intern("stride");
  static PyObject* const kDataPtr = Intern("data_ptr");
  static PyObject* const kDtype = Intern("dtype");
  static PyObject* const kDevice = Intern("device");
  const auto get = [&](PyObject* name) {
    return Checked(PyObject_GetAttr(tensor.ptr(), name));
  };
  const auto call = [&](PyObject* name) {
    return Checked(PyObject_CallMethodNoArgs(tensor.ptr(), name));
  };
  const py::object shape = get(kShape), strides = call(kStride);
  const py::object dtype = dtype_codes_[get(kDtype)];
  const py::object device = device_codes_[get(kDevice)];
  const int ndim = static_cast<int>(py::len(shape));
  int64_t* dimensions = storage.emplace_back(new int64_t[2 * ndim]).get();
  for (int i = 0; i < ndim; ++i) {
    dimensions[i] = IntegerAt(shape, i);
    dimensions[ndim + i] = IntegerAt(strides, i);
  }
  uintptr_t address = 0;
  try {
    address = call(kDataPtr).cast<uintptr_t>();
  } catch (py::error_already_set& error) {
    if (!allow_hidden || !error.matches(PyExc_RuntimeError)) throw;
  }
  layout = {reinterpret_cast<void*>(address),
            static_cast<int32_t>(IntegerAt(device, 0)),
            static_cast<int32_t>(IntegerAt(device, 1)),
            ndim,
            {static_cast<uint8_t>(IntegerAt(dtype, 0)),
             static_cast<uint8_t>(IntegerAt(dtype, 1)),
             static_cast<uint16_t>(IntegerAt(dtype, 2))},
            dimensions,
            dimensions + ndim,
            0};
  return true;
} catch (py::error_already_set& error) {
  if (!error.matches(PyExc_Exception)) throw;
  return false;
}

bool TorchBridge::CurrentStream(int32_t device_type, int32_t device_id,
                                void*& stream) const {
  // For devices of other types torch may answer null, whatever is current.
  if (exchange_ == nullptr || device_type != kDlpackCuda) return false;
  if (exchange_->current_stream(device_type, device_id, &stream) != 0) {
    throw py::error_already_set();
  }
  return true;
}

bool TorchBridge::IsIntercepting() const {
  if (symbols_) {
    if (symbols_->dispatch_mode_count() != 0) return true;
    for (uint16_t key : symbols_->intercepting_keys) {
      if (symbols_->is_key_included(key)) return true;
    }
  } else {
    for (const py::object& probe : interception_probes_) {
      if (IsTrue(Invoke(probe))) return true;
    }
  }
  PyObject* level = forward_ad_level_.Read();
  return level == nullptr || PyLong_AsLong(level) >= 0;
}

bool TorchBridge::MayAutocast(int32_t device_type) const {
  if (!symbols_) return true;
  for (const auto& [type, key] : symbols_->autocast_keys) {
    if (type == device_type) return !symbols_->is_key_excluded(key);
  }
  return true;
}

bool TorchBridge::RequiresGrad(PyObject* tensor) const {
  if (symbols_) return symbols_->requires_grad(symbols_->Unwrap(tensor));
  PyObject* descriptor = requires_grad_.ptr();
  return IsTrue(
      Checked(Py_TYPE(descriptor)->tp_descr_get(descriptor, tensor, nullptr)));
}

bool TorchBridge::HasLazyBit(PyObject* tensor,
                             const InfiniOpsTensor& layout) const {
  const bool is_complex = layout.dtype.code == INFINI_OPS_COMPLEX;
  if (symbols_) {
    const TorchSymbols::Tensor& unwrapped = symbols_->Unwrap(tensor);
    return symbols_->is_neg(unwrapped) ||
           (is_complex && symbols_->is_conj(unwrapped));
  }
  return IsTrue(Invoke(is_neg_, tensor)) ||
         (is_complex && IsTrue(Invoke(is_conj_, tensor)));
}

bool TorchBridge::MarkWritten(PyObject* tensor) const {
  if (symbols_ ? symbols_->is_inference(symbols_->Unwrap(tensor))
               : IsTrue(Invoke(is_inference_, tensor))) {
    return IsTrue(Invoke(is_inference_mode_));
  }
  if (symbols_) {
    symbols_->bump_version(symbols_->Unwrap(tensor));
  } else if (increment_takes_tuple_) {
    Invoke(increment_version_, Checked(PyTuple_Pack(1, tensor)));
  } else {
    Invoke(increment_version_, tensor);
  }
  return true;
}

TorchBridge::ProfilerScope::ProfilerScope(const std::string& name) {
  if (!Get().IsProfiling()) return;
  py::object range = Get().profiler_range_(name);
  range.attr("__enter__")();
  entered_ = std::move(range);
}

TorchBridge::ProfilerScope::~ProfilerScope() {
  if (entered_) LeaveContext(entered_);
}

TorchBridge::FunctionModeScope::FunctionModeScope() {
  const TorchBridge& torch = Get();
  const int64_t count =
      torch.symbols_ ? torch.symbols_->function_mode_count()
                     : PyLong_AsLong(Invoke(torch.function_mode_count_).ptr());
  if (count == 0) return;
  has_other_modes_ = true;
  if (count > 1) return;
  py::object mode = Invoke(torch.pop_function_mode_);
  if (py::type::handle_of(mode).is(torch.default_device_mode_)) {
    lifted_ = std::move(mode);
    has_other_modes_ = false;
  } else {
    Invoke(torch.push_function_mode_, mode);
  }
}

TorchBridge::FunctionModeScope::~FunctionModeScope() {
  if (!lifted_) return;
  try {
    Invoke(Get().push_function_mode_, lifted_);
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable(lifted_);
  }
}

}  // namespace infini_ops
