#include "router.h"

#include <utility>

#include "overlap.h"
#include "torch_bridge.h"

namespace infini_ops {
namespace {

constexpr size_t kMaxRoutes = 64;

int64_t DeviceOf(const InfiniOpsTensor& layout) {
  return int64_t{layout.device_type} << 32 | layout.device_id;
}

// A list stands for its first item.
int64_t DeviceOf(PyObject* object) {
  if ((PyList_Check(object) || PyTuple_Check(object)) &&
      PySequence_Fast_GET_SIZE(object) > 0) {
    object = PySequence_Fast_GET_ITEM(object, 0);
  }
  const TorchBridge& torch = TorchBridge::Get();
  InfiniOpsTensor layout;
  DimensionStorage unused;
  if (!torch.IsPlainTensor(object) || !torch.Read(object, layout, unused))
    return -1;
  return DeviceOf(layout);
}

bool CanWrite(const Frame& frame, int first_output, int outputs,
              bool in_place) {
  const TorchBridge& torch = TorchBridge::Get();
  const bool minds_gradients = torch.IsGradEnabled();
  return !frame.AnyTensor(
      [&](int position, PyObject* tensor, const InfiniOpsTensor& layout) {
        for (int i = first_output; i < first_output + outputs; ++i) {
          const InfiniOpsTensor& target = *frame.values[i].as.tensor;
          const int64_t distance = Distance(target, layout);
          const bool is_far = distance >= frame.spans[i] ||
                              (frame.kinds[position] == Kind::kTensor &&
                               -distance >= frame.spans[position]);
          if (i == position || is_far) continue;
          if (!in_place || tensor != frame.objects[i]) return true;
        }
        return minds_gradients && torch.RequiresGrad(tensor);
      });
}

py::object InPython(py::handle self, const char* method,
                    const Vectorcall& call) {
  return Checked(PyObject_Vectorcall(self.attr(method).ptr(), call.arguments,
                                     call.positional, call.keywords));
}

}  // namespace

// Mirrors `infini.ops._dispatch.aten.routes.Route`.
struct Router::Route {
  struct Source {
    int position, copies;
    py::object constant;
  };

  Route(const Vectorcall& call, py::handle route, int64_t id)
      : shape(call),
        id(id),
        probe(route.attr("probe").cast<int>()),
        device(probe < 0 ? -1 : DeviceOf(call.arguments[probe])),
        target(route.attr("target")),
        keywords(route.attr("keywords")),
        keyed(route.attr("keyed").cast<uint32_t>()),
        first_output(route.attr("first_output").cast<int>()),
        outputs(route.attr("outputs").cast<int>()),
        is_torchs(IsTrue(route.attr("is_torchs"))),
        in_place(IsTrue(route.attr("in_place"))) {
    for (py::handle item : route.attr("sources")) {
      const auto source = item.cast<py::tuple>();
      sources.push_back(
          {source[0].cast<int>(), source[1].cast<int>(), source[2]});
    }
    is_open = !target.is_none() && device >= 0;
  }

  CallShape shape;
  int64_t id;
  int probe;
  int64_t device;
  py::object target;
  py::tuple keywords;
  std::vector<Source> sources;
  uint32_t keyed;
  int first_output, outputs;
  bool is_torchs, in_place, is_open;
};

std::shared_ptr<Router::Route> Router::Find(py::handle self,
                                            const Vectorcall& call,
                                            bool probes) {
  if (generation_ != approved_.generation()) {
    generation_ = approved_.generation();
    const auto dropped = std::exchange(routes_, {});
  }
  // By index, since reading a tensor may run Python.
  for (size_t i = 0; i < routes_.size(); ++i) {
    if (!routes_[i]->shape.Matches(call)) continue;
    std::shared_ptr<Route> kept = routes_[i];
    if (!probes && kept->is_open && kept->outputs > 0) return kept;
    if (kept->probe < 0 ||
        kept->device == DeviceOf(call.arguments[kept->probe]))
      return kept;
  }
  const py::object found = self.attr("_route")(call.Args(), call.Kwargs());
  auto route = std::make_shared<Route>(call, found, ++last_id_);
  if (routes_.size() >= kMaxRoutes) routes_.pop_back();
  routes_.push_back(route);
  return route;
}

py::object Router::Call(py::handle self, const Vectorcall& call, bool probes) {
  const auto in_python = [&] { return InPython(self, "_call", call); };
  if (TorchBridge::Get().IsIntercepting()) return in_python();
  const std::shared_ptr<Route> route = Find(self, call, probes);
  if (!route->is_open) return in_python();

  Frame frame;
  for (const Route::Source& source : route->sources) {
    PyObject* object = source.position < 0 ? source.constant.ptr()
                                           : call.arguments[source.position];
    if (source.copies > 0) {
      py::tuple list(source.copies);
      for (int i = 0; i < source.copies; ++i) list[i] = py::handle(object);
      object = frame.Own(std::move(list));
    }
    frame.objects[frame.count++] = object;
  }

  int count = frame.count;
  py::object several;
  if (route->outputs > 0) {
    if (!frame.Read(Admit::kPlainTensors)) return in_python();
    if (DeviceOf(*frame.values[route->first_output].as.tensor) != route->device)
      return probes ? in_python() : Call(self, call, /*probes=*/true);
    if (!CanWrite(frame, route->first_output, route->outputs, route->in_place))
      return in_python();
    const KeySource key{frame, route->keyed, route->id, 0};
    if (route->is_torchs && !approved_.Find<false>(key)) {
      const uint64_t generation = approved_.generation();
      const py::tuple answer = InPython(self, "_call_and_approve", call);
      if (IsTrue(answer[1]))
        approved_.Insert(key, PlanCache::Mark(), generation);
      return answer[0];
    }
    if (route->is_torchs && route->outputs > 1) {
      py::tuple outputs(route->outputs);
      for (int i = 0; i < route->outputs; ++i)
        outputs[i] = py::handle(frame.objects[route->first_output + i]);
      several = std::move(outputs);
      frame.objects[route->first_output] = several.ptr();
      count = route->first_output + 1;
    }
  }

  const Py_ssize_t named = PyTuple_GET_SIZE(route->keywords.ptr());
  PyObject* result =
      PyObject_Vectorcall(route->target.ptr(), frame.objects, count - named,
                          named > 0 ? route->keywords.ptr() : nullptr);
  if (result != nullptr || !route->is_torchs) return Checked(result);
  if (PyErr_ExceptionMatches(PyExc_TypeError)) {
    PyErr_Clear();
    py::object answer = in_python();  // It words the error, if it is one.
    route->is_open = false;           // Torch's binding lacks this overload.
    return answer;
  }
  py::error_already_set error;
  self.attr("_raise_as_own")(error.value());
  throw error;
}

}  // namespace infini_ops
