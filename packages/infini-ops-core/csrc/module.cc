// The module `infini.ops._native`, and the Python type of an operator.

#include <signal.h>
#include <unistd.h>

#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "dispatcher.h"
#include "layout_class.h"
#include "library.h"
#include "lowering.h"
#include "overlap.h"
#include "plan.h"
#include "profiler.h"
#include "program.h"
#include "python.h"
#include "router.h"
#include "shutdown.h"
#include "torch_bridge.h"

namespace infini_ops {
namespace {

template <typename Action>
PyObject* ToPython(Action action) {
  try {
    return action().release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// A Python type whose instances own a `Callee`, and are called through it.
// Written against the C API: a pybind11 call costs more than a whole dispatch.
template <typename Callee>
struct Callable {
  PyObject base;
  vectorcallfunc vectorcall;
  Callee* callee;

  inline static PyTypeObject type = {PyVarObject_HEAD_INIT(nullptr, 0)};

  static bool Is(py::handle self) {
    return PyObject_TypeCheck(self.ptr(), &type);
  }

  static Callee& Of(py::handle self) {
    if (!Is(self)) throw py::type_error("expected an operator");
    return *reinterpret_cast<Callable*>(self.ptr())->callee;
  }

  [[gnu::hot]] static PyObject* Call(PyObject* self, PyObject* const* arguments,
                                     size_t count, PyObject* keywords) {
    const CallInFlight in_flight;
    return ToPython([&] {
      return reinterpret_cast<Callable*>(self)->callee->Call(
          self, {arguments, PyVectorcall_NARGS(count), keywords});
    });
  }

  static PyObject* New(PyTypeObject* subclass, PyObject* args, PyObject*) {
    PyObject* first = PyTuple_GetItem(args, 0);
    if (first == nullptr) return nullptr;
    return ToPython([&] {
      py::object self = Checked(subclass->tp_alloc(subclass, 0));
      auto* object = reinterpret_cast<Callable*>(self.ptr());
      object->vectorcall = Call;
      object->callee = new Callee(first);
      return self;
    });
  }

  static py::handle Ready(const char* name) {
    type.tp_name = name;
    type.tp_basicsize = sizeof(Callable);
    type.tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE;
    type.tp_vectorcall_offset = offsetof(Callable, vectorcall);
    type.tp_new = New;
    type.tp_dealloc = [](PyObject* self) {
      delete reinterpret_cast<Callable*>(self)->callee;
      Py_TYPE(self)->tp_free(self);
    };
    if (PyType_Ready(&type) < 0) throw py::error_already_set();
    return reinterpret_cast<PyObject*>(&type);
  }
};

PlanCache& CacheOf(py::handle self) {
  return Callable<Router>::Is(self) ? Callable<Router>::Of(self).cache()
                                    : Callable<Dispatcher>::Of(self).cache();
}

// Calls to instances then enter C directly, while the subclass keeps its Python
// `__call__` for Dynamo, which looks the method up by name and traces it.
void CallNatively(const py::type& subclass) {
  auto* type = reinterpret_cast<PyTypeObject*>(subclass.ptr());
  if (!PyType_IsSubtype(type, &Callable<Dispatcher>::type) &&
      !PyType_IsSubtype(type, &Callable<Router>::type)) {
    throw py::type_error("expected a subclass of `Operator` or `Router`");
  }
  type->tp_vectorcall_offset = offsetof(Callable<Dispatcher>, vectorcall);
  type->tp_call = PyVectorcall_Call;
  type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
}

template <auto kFunction>
auto OfTensor(py::handle tensor) {
  const Frame frame(py::make_tuple(tensor));
  if (frame.kinds[0] != Kind::kTensor)
    throw py::type_error("expected a tensor");
  return kFunction(*frame.values[0].as.tensor);
}

// The worst of any written tensor's overlaps. Only with one that is read can it
// be "identical".
const char* WorstOverlap(const py::list& written, const py::list& read) {
  const Frame frame(py::make_tuple(written, read));
  const char* worst = "none";
  for (int i = 0; i < frame.values[0].count; ++i) {
    const InfiniOpsTensor& target = frame.values[0].as.tensor[i];
    const bool is_partial =
        frame.AnyTensor([&](int list, PyObject*, const InfiniOpsTensor& other) {
          if (&other == &target) return OverlapsItself(target);
          const Overlap overlap = OverlapOf(target, other);
          if (overlap != Overlap::kIdentical) return overlap != Overlap::kNone;
          worst = "identical";
          return list == 0;
        });
    if (is_partial) return "partial";
  }
  return worst;
}

// Equal for calls whose tensors a tuning signature describes alike.
py::bytes TensorClasses(const py::tuple& arguments) {
  std::string classes;
  Frame(arguments).AnyTensor(
      [&](int position, PyObject*, const InfiniOpsTensor& tensor) {
        const int32_t facts[] = {position, tensor.dtype.code, tensor.dtype.bits,
                                 tensor.device_type, tensor.device_id};
        classes.append(reinterpret_cast<const char*>(facts), sizeof(facts));
        classes += LayoutName(tensor) + ";";
        return false;
      });
  return classes;
}

// Those of the environment whose names begin with `prefix`, with their values.
py::bytes Variables(std::string_view prefix) {
  std::string found;
  for (char** entry = environ; entry && *entry; ++entry) {
    if (**entry == prefix[0] &&
        std::strncmp(*entry, prefix.data(), prefix.size()) == 0) {
      found.append(*entry, std::strlen(*entry) + 1);
    }
  }
  return found;
}

// Replaces Python's handler alone. `signal.signal` would also drop the flags
// that an event loop set, and any C handler that was installed since.
void SwapSignalHandler(int number, py::handle handler) {
  const py::object replace = py::module_::import("_signal").attr("signal");
  struct sigaction kept;
  sigaction(number, nullptr, &kept);
  const py::object old = py::reinterpret_steal<py::object>(
      PyObject_CallFunction(replace.ptr(), "iO", number, handler.ptr()));
  sigaction(number, &kept, nullptr);
  if (!old) throw py::error_already_set();
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  TorchBridge::Install(py::module_::import("infini.ops._torch_probes"));
  InstallShutdownGate();

  module.attr("Operator") =
      Callable<Dispatcher>::Ready("infini.ops._native.Operator");
  module.attr("Router") = Callable<Router>::Ready("infini.ops._native.Router");
  module.def("call_natively", CallNatively);
  module.def("call_below_torch", [](py::handle self, const py::tuple& arguments,
                                    py::handle config) {
    const CallInFlight in_flight;
    return Callable<Dispatcher>::Of(self).CallBelowTorch(self, arguments,
                                                         config);
  });

  module.attr("PLAN_CAPACITY") = PlanCache::kCapacity;
  module.def("count_plans",
             [](py::handle self) { return CacheOf(self).size(); });
  module.def("drop_plans", [](py::handle self) { CacheOf(self).Clear(); });
  module.def("drop_all_plans", PlanCache::ClearAll);

  py::class_<Recorder>(module, "Recorder")
      .def(py::init<size_t>())
      .def("start", &Recorder::Start)
      .def("stop", &Recorder::Stop)
      .def("totals", &Recorder::Totals)
      .def("events", &Recorder::Events);
  module.def("nanoseconds", Nanoseconds);
  module.def("report_range", [](const std::string& name, int64_t began) {
    Recorder::Report(RangeId(name), began);
  });

  module.def("use_routes", [](bool symbols, bool dlpack) {
    return TorchBridge::Get().UseRoutes(symbols, dlpack);
  });
  module.def("getenv", [](const char* name) {
    const char* value = std::getenv(name);
    return Checked(PyUnicode_DecodeFSDefault(value ? value : ""));
  });
  module.def("swap_signal_handler", SwapSignalHandler);
  module.def("variables", Variables);
  module.attr("ALIGNMENT") = INFINI_OPS_MAX_ALIGNMENT;
  module.def("overlap", WorstOverlap);
  module.def("overlaps_itself", OfTensor<OverlapsItself>);
  module.def("misalignment", OfTensor<Misalignment>);
  module.def("layout_class", OfTensor<LayoutName>);
  module.def("tensor_classes", TensorClasses);

  py::class_<NativeKernel, std::shared_ptr<NativeKernel>>(module, "Kernel");
  py::class_<Library>(module, "Library")
      .def(py::init<const std::string&>())
      .def("prepare", &Library::Prepare)
      .def("_entries", &Library::Entries)
      .def("list_variants", &Library::ListVariants)
      .def("load_program", &Program::Load, py::kw_only(), py::arg("binary"),
           py::arg("name"), py::arg("parameter_bytes"), py::arg("threads"),
           py::arg("shared_bytes"), py::arg("device_id"));
  py::class_<Lowered>(module, "Lowered")
      .def(py::init<py::handle, py::handle, const py::dict&>())
      .def("specialization", &Lowered::Specialization)
      .def("leaves", &Lowered::Leaves);
  py::class_<Program>(module, "Program").def("_bind", &Program::Bind);
  py::class_<Placement, std::shared_ptr<Placement>>(module, "Placement")
      .def(py::init<py::handle>())
      .def("contiguous", &Placement::Contiguous);
  py::class_<Plan, std::shared_ptr<Plan>>(module, "Plan")
      .def(py::init([](const py::args& fields) {
        return std::allocate_shared<Plan>(Pooled<Plan>(), fields);
      }))
      .def(
          "like",
          [](const Plan& model, py::handle runner, const py::tuple& arguments) {
            return std::allocate_shared<Plan>(Pooled<Plan>(), model, runner,
                                              arguments);
          })
      .def("repeat", &Plan::Repeat);
}

}  // namespace infini_ops
