#include "plan.h"

#include <utility>

#include "shutdown.h"

namespace infini_ops {
namespace {

enum Field : size_t {
  kRunner,
  kCount,
  kWritten,
  kReturned,
  kPlacement,
  kOutputs,
  kGuards,
  kRunsInTorch,
  kReleasesGil,
  kLabel,
  kTraceLine,
  kDelivery
};

void* AsPointer(py::handle integer) {
  void* pointer = PyLong_AsVoidPtr(integer.ptr());
  if (pointer == nullptr && PyErr_Occurred()) throw py::error_already_set();
  return pointer;
}

uint32_t MaskOf(const py::list& positions) {
  uint32_t mask = 0;
  for (py::handle position : positions) mask |= 1u << position.cast<int>();
  return mask;
}

// A bit for each of a function's results that only `result` refers to.
uint32_t Unshared(PyObject* result) {
  if (Py_REFCNT(result) != 1) return 0;
  if (!PyTuple_Check(result) && !PyList_Check(result)) return 1;
  uint32_t mask = 0;
  for (int i = 0; i < PySequence_Fast_GET_SIZE(result) && i < kMaxParameters;
       ++i) {
    if (Py_REFCNT(PySequence_Fast_GET_ITEM(result, i)) == 1) mask |= 1u << i;
  }
  return mask;
}

bool IsRawHandle(PyObject* stream) {
  int overflow;
  return PyLong_CheckExact(stream) &&
         PyLong_AsLongLongAndOverflow(stream, &overflow) >= 0;
}

}  // namespace

Placement::Placement(py::handle source)
    : device_type(source.attr("dlpack_type").cast<int32_t>()),
      device_id(source.attr("index").cast<int32_t>()),
      index(source.attr("index")),
      current_stream(source.attr("current_stream")),
      current_device(source.attr("current_device")),
      empty(source.attr("empty")),
      stream_handle(source.attr("stream_handle")),
      use(source.attr("use")),
      is_capturing(source.attr("is_capturing")) {}

py::object Placement::Contiguous(const py::sequence& sizes,
                                 py::handle dtype) const {
  const py::tuple shape = Checked(PySequence_Tuple(sizes.ptr()));
  py::tuple strides(shape.size());
  py::object stride = py::int_(1);
  for (size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = stride;
    stride = stride * shape[dim];
  }
  return Invoke(empty, shape, strides, dtype);
}

Plan::Plan(const py::args& fields)
    : placement_(fields[kPlacement].cast<std::shared_ptr<Placement>>()),
      count_(fields[kCount].cast<int>()),
      written_(MaskOf(fields[kWritten])),
      returned_(MaskOf(fields[kReturned])),
      trace_line_(fields[kTraceLine]),
      label_(fields[kLabel]),
      delivery_(fields[kDelivery]),
      runs_in_torch_(IsTrue(fields[kRunsInTorch])),
      releases_gil_(IsTrue(fields[kReleasesGil])) {
  for (py::handle item : fields[kOutputs]) {
    const auto output = item.cast<py::tuple>();
    outputs_.push_back(
        {output[0].cast<int>(), output[1], output[2], output[3]});
  }
  for (py::handle item : fields[kGuards]) {
    const auto guard = item.cast<py::tuple>();
    guards_.push_back({guard[0], guard[1]});
    guards_read_stream_ |= guards_.back().probe.is(placement_->is_capturing);
  }
  SetRunner(fields[kRunner]);
}

Plan::Plan(const Plan& model, py::handle runner, const py::tuple& arguments)
    : Plan(model) {
  static PyObject *shape = Intern("shape"), *stride = Intern("stride");
  for (Output& output : outputs_) {
    const py::object tensor = arguments[output.parameter];
    output.shape = Checked(PySequence_Tuple(Attribute(tensor, shape).ptr()));
    output.strides = Invoke(Attribute(tensor, stride));
  }
  SetRunner(runner);
}

void Plan::SetRunner(py::handle runner) {
  kernel_ = nullptr;
  function_ = workspace_shape_ = py::object();
  if (PyCallable_Check(runner.ptr())) {
    function_ = py::reinterpret_borrow<py::object>(runner);
  } else if (!runner.is_none()) {
    kernel_ = runner.cast<std::shared_ptr<NativeKernel>>();
  }
  if (kernel_ && kernel_->workspace_bytes() > 0) {
    workspace_shape_ = py::make_tuple(kernel_->workspace_bytes());
    workspace_strides_ = py::make_tuple(1);
    workspace_dtype_ = py::module_::import("torch").attr("uint8");
  }
  const bool uses_both = workspace_shape_ || !outputs_.empty();
  // Compiled kernels and torch's own switch to the tensors' device themselves.
  uses_current_device_ = uses_both || (function_ && !runs_in_torch_);
  uses_current_stream_ = uses_both || function_;
}

Plan::Scope::Scope(const Plan& plan, PyObject* requested_stream) {
  const Placement& placement = *plan.placement_;
  py::object requested = py::reinterpret_borrow<py::object>(requested_stream);
  if (!requested.is_none()) {
    if (!IsRawHandle(requested_stream)) {
      requested = Invoke(placement.stream_handle, requested);
    }
    stream_ = AsPointer(requested);
  }
  bool elsewhere = false, asks_torch = plan.guards_read_stream_;
  if (!placement.current_stream.is_none()) {
    const auto current = [&] {
      void* stream = nullptr;
      return TorchBridge::Get().CurrentStream(placement.device_type,
                                              placement.device_id, stream)
                 ? stream
                 : AsPointer(Invoke(placement.current_stream, placement.index));
    };
    if (requested.is_none() && (plan.kernel_ || asks_torch))
      stream_ = current();
    // CUDA's default stream cannot be captured, which saves asking.
    if (asks_torch && stream_ == nullptr &&
        placement.device_type == kDlpackCuda)
      asks_torch = may_be_capturing_ = false;
    elsewhere = !requested.is_none() &&
                (plan.uses_current_stream_ || asks_torch) &&
                stream_ != current();
  }
  if ((plan.uses_current_device_ || asks_torch) && !elsewhere &&
      !placement.current_device.is_none()) {
    elsewhere = !Equal(Invoke(placement.current_device), placement.index);
  }
  if (elsewhere) {
    py::object manager = Invoke(placement.use, requested);
    manager.attr("__enter__")();
    entered_ = std::move(manager);
  }
}

Plan::Scope::~Scope() {
  if (entered_) LeaveContext(entered_);
}

bool Plan::GuardsHold(const Scope& scope) const {
  for (const Guard& guard : guards_) {
    const bool holds =
        !scope.may_be_capturing() && guard.probe.is(placement_->is_capturing)
            ? guard.expected.ptr() == Py_False
            : Equal(Invoke(guard.probe), guard.expected);
    if (!holds) return false;
  }
  return true;
}

void Plan::AllocateOutputs(Frame& frame) const {
  for (const Output& output : outputs_) {
    frame.objects[output.parameter] = frame.Own(
        Invoke(placement_->empty, output.shape, output.strides, output.dtype));
    if (kernel_ && !frame.ReadAt(output.parameter, Admit::kAnyTensor)) {
      throw py::type_error("the device's allocator gave no strided tensor");
    }
  }
}

[[gnu::always_inline]] inline void Plan::RunFunction(Frame& frame,
                                                     bool adopts) const {
  py::object before = py::none();
  if (!std::exchange(has_run_, true) && !delivery_.is_none())
    before = delivery_.attr("before_first_run")(frame.AsTuple());
  const py::object result = Checked(
      PyObject_Vectorcall(function_.ptr(), frame.objects, count_, nullptr));
  if (result.is_none() || delivery_.is_none()) return;
  if (result.ptr() == frame.objects[__builtin_ctz(returned_)] &&
      (returned_ & (returned_ - 1)) == 0)
    return;
  const uint32_t unshared = Unshared(result.ptr());
  for (py::handle item :
       Invoke(delivery_, result, py::int_(unshared), frame.AsTuple(), before)) {
    const auto pair = item.cast<py::tuple>();
    if (adopts) frame.objects[pair[0].cast<int>()] = frame.Own(pair[1]);
  }
}

void Plan::Run(Frame& frame, void* stream, bool adopts) const {
  if (!trace_line_.is_none()) PySys_FormatStderr("%U", trace_line_.ptr());
  if (kernel_) {
    // Freed right after the launch: torch's allocator reuses memory in stream
    // order.
    py::object workspace;
    InfiniOpsTensor layout{};
    if (workspace_shape_) {
      workspace = Invoke(placement_->empty, workspace_shape_,
                         workspace_strides_, workspace_dtype_);
      DimensionStorage unused;
      if (!TorchBridge::Get().Read(workspace.ptr(), layout, unused)) {
        throw py::type_error("the device's allocator gave no strided tensor");
      }
    }
    kernel_->Run(frame, stream, layout.data, releases_gil_);
  } else if (function_) {
    try {
      RunFunction(frame, adopts);
    } catch (py::error_already_set& error) {
      py::module_::import("infini.ops._errors")
          .attr("raise_as_own")(label_, error.value());
      throw;
    }
  }
}

void Plan::Repeat(const py::list& operand_sets, int count) const {
  const CallInFlight in_flight;
  std::vector<std::shared_ptr<Frame>> frames;
  py::handle previous;
  for (py::handle operands : operand_sets) {
    frames.push_back(operands.is(previous)
                         ? frames.back()
                         : std::make_shared<Frame>(operands.cast<py::tuple>()));
    previous = operands;
  }
  if (frames.empty()) throw py::value_error("no operands");
  const Scope scope(*this, Py_None);
  for (int i = 0; i < count; ++i) {
    for (const Output& output : outputs_)
      Invoke(placement_->empty, output.shape, output.strides, output.dtype);
    Run(*frames[i % frames.size()], scope.stream(), /*adopts=*/false);
  }
}

}  // namespace infini_ops
