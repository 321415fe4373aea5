#include "dispatcher.h"

#include <algorithm>

#include "overlap.h"
#include "profiler.h"
#include "torch_bridge.h"

namespace infini_ops {
namespace {

constexpr long kSlots = 32;

int TakeLowest(uint32_t& mask) {
  const int index = __builtin_ctz(mask);
  mask &= mask - 1;
  return index;
}

[[gnu::always_inline]] inline py::object Result(const Frame& frame,
                                                uint32_t returned) {
  if (returned == 0) return py::none();
  if ((returned & (returned - 1)) == 0) {
    return py::reinterpret_borrow<py::object>(
        frame.objects[TakeLowest(returned)]);
  }
  py::tuple results(__builtin_popcount(returned));
  for (size_t i = 0; returned != 0; ++i) {
    results[i] = py::handle(frame.objects[TakeLowest(returned)]);
  }
  return std::move(results);
}

[[gnu::always_inline]] inline bool HasLazyBit(const Frame& frame) {
  return frame.AnyTensor(
      [](int, PyObject* tensor, const InfiniOpsTensor& layout) {
        return TorchBridge::Get().HasLazyBit(tensor, layout);
      });
}

}  // namespace

Dispatcher::Dispatcher(py::handle declaration)
    : name_(declaration.attr("name").cast<std::string>()),
      range_name_("infini::" + name_),
      range_id_(RangeId(range_name_)),
      has_gradients_(IsTrue(declaration.attr("gradients"))) {
  for (py::handle parameter : declaration.attr("parameters")) {
    const int index = static_cast<int>(parameter_names_.size());
    if (index == kMaxParameters) throw py::value_error("too many parameters");
    parameter_names_.push_back(parameter.attr("name").cast<std::string>());
    if (IsTrue(parameter.attr("is_keyed"))) keyed_values_ |= 1u << index;
    if (IsTrue(parameter.attr("in_place"))) in_place_inputs_ |= 1u << index;
    if (IsTrue(parameter.attr("is_paged"))) paged_caches_ |= 1u << index;
    if (autocast_output_ < 0 && IsTrue(parameter.attr("is_output")) &&
        !declaration.attr("autocast").is_none()) {
      autocast_output_ = index;
    }
  }
}

py::object Dispatcher::Call(py::handle self, const Vectorcall& call) {
  if (py::object result = TryNatively(self, call)) return result;
  return self.attr("_divert")(call.Args(), call.Kwargs());
}

py::object Dispatcher::TryNatively(py::handle self, const Vectorcall& call) {
  const TorchBridge& torch = TorchBridge::Get();
  const bool is_profiled = __builtin_expect(
      kCanProfile && (Recorder::AnyRuns() || torch.IsProfiling()), false);
  const int64_t began = is_profiled ? Nanoseconds() : 0;
  const TorchBridge::FunctionModeScope modes;
  Frame frame;
  Controls controls;
  if (modes.has_other_modes() || torch.IsIntercepting() ||
      !binder_.Bind(self, call, frame, controls)) {
    return {};
  }
  const int64_t bound = is_profiled ? Nanoseconds() : 0;
  if (!frame.Read(Admit::kPlainTensors)) return {};
  if (autocast_output_ >= 0 && frame.kinds[autocast_output_] == Kind::kNone &&
      frame.AnyTensor([&](int, PyObject*, const InfiniOpsTensor& layout) {
        return torch.MayAutocast(layout.device_type);
      }) &&
      !Autocast(self, frame, controls)) {
    return {};
  }
  if (torch.IsGradEnabled() &&
      frame.AnyTensor([&](int, PyObject* tensor, const InfiniOpsTensor&) {
        return torch.RequiresGrad(tensor);
      })) {
    return Record(self, frame, controls);
  }
  if (!is_profiled) return Dispatch<false>(self, frame, controls);

  Recorder::Report(kTensorConversionRange, bound);
  Range<true> range(range_id_, began);
  const TorchBridge::ProfilerScope in_torch(range_name_);
  py::object result = Dispatch<true>(self, frame, controls);
  if (!result) range.Cancel();  // It comes back through `CallBelowTorch`.
  return result;
}

[[gnu::cold]] bool Dispatcher::Autocast(py::handle self, Frame& frame,
                                        const Controls& controls) const {
  const py::object values =
      self.attr("_autocast")(frame.AsTuple(), py::handle(controls.stream));
  if (values.is_none()) return false;
  int index = 0;
  for (py::handle value : values) {
    if (value.ptr() != frame.objects[index]) {
      frame.objects[index] =
          frame.Own(py::reinterpret_borrow<py::object>(value));
      if (!frame.ReadAt(index, Admit::kPlainTensors)) return false;
    }
    ++index;
  }
  return true;
}

[[gnu::cold]] py::object Dispatcher::Record(py::handle self, const Frame& frame,
                                            const Controls& controls) const {
  if (!has_gradients_ || controls.stream != Py_None || HasLazyBit(frame))
    return {};
  uint64_t form = 0;  // Two bits a parameter: a tensor, which needs a gradient.
  if (frame.AnyTensor(
          [&](int i, PyObject* tensor, const InfiniOpsTensor& layout) {
            form |= uint64_t{1u + 2 * TorchBridge::Get().RequiresGrad(tensor)}
                    << 2 * i;
            return frame.kinds[i] != Kind::kTensor ||
                   layout.dtype.code == INFINI_OPS_COMPLEX;
          })) {
    return {};
  }
  static PyObject* const name = Intern("_record");
  const TorchBridge::ProfilerScope in_torch(range_name_);
  py::object result =
      Invoke(Attribute(self, name), frame.AsTuple(), py::int_(form),
             controls.config, controls.implementation_index);
  return result.is_none() ? py::object() : result;
}

py::object Dispatcher::CallBelowTorch(py::handle self,
                                      const py::tuple& arguments,
                                      py::handle config) {
  if (arguments.size() != parameter_names_.size()) {
    throw py::type_error("expected every parameter");
  }
  const auto run = [&](auto is_profiled) {
    constexpr bool kProfiled = decltype(is_profiled)::value;
    const Range<kProfiled> range(range_id_);
    Frame frame = InRange<kProfiled>(kTensorConversionRange,
                                     [&] { return Frame(arguments); });
    if (frame.AnyTensor(
            [](int, PyObject* tensor, const InfiniOpsTensor& layout) {
              return !TorchBridge::Get().HasMemory(tensor, layout,
                                                   SpanBytes(layout));
            })) {
      self.attr("_check_memory")(arguments);
    }
    return Dispatch<kProfiled>(self, frame, {Py_None, Py_None, config.ptr()});
  };
  const py::object result =
      Recorder::AnyRuns() ? run(std::true_type()) : run(std::false_type());
  if (!result) {
    Raise("ArgumentValueError", name_,
          "a tensor has its negative or conjugate bit set; resolve it first");
  }
  return result;
}

template <bool kProfiled>
py::object Dispatcher::Dispatch(py::handle self, Frame& frame,
                                const Controls& controls) {
  const KeySource key = KeyOf(self, frame, controls);
  for (;;) {
    std::shared_ptr<Plan> plan = cache_.Find<kProfiled>(key);
    const bool cached = plan != nullptr;
    if (!(cached && plan->runs_in_torch()) && HasLazyBit(frame)) return {};
    if (!cached) {
      const Range<kProfiled> range(kConstructRange);
      plan = Build(self, key, controls);
    }
    const Plan::Scope scope(*plan, controls.stream);
    if (cached && !plan->GuardsHold(scope)) {
      cache_.Erase(key);
      continue;
    }
    CheckOverlaps(self, frame, plan->written());
    if (!plan->runs_in_torch()) MarkWritten(frame, plan->written());
    plan->AllocateOutputs(frame);
    InRange<kProfiled>(kSubmitRange, [&] {
      plan->Run(frame, scope.stream(), /*adopts=*/true);
    });
    return Result(frame, plan->returned());
  }
}

[[gnu::noinline]] std::shared_ptr<Plan> Dispatcher::Build(
    py::handle self, const KeySource& key, const Controls& controls) {
  static PyObject* const name = Intern("_build_plan");
  const uint64_t generation = cache_.generation();
  const auto plan =
      Invoke(Attribute(self, name), key.frame.AsTuple(), controls.config,
             controls.implementation_index, controls.stream, cache_.families(),
             cache_.FamilyOf(key))
          .cast<std::shared_ptr<Plan>>();
  cache_.Insert(key, plan, generation);
  return plan;
}

// With a second, profiled caller, the compiler would stop inlining these steps.
[[gnu::always_inline]] inline KeySource Dispatcher::KeyOf(
    py::handle self, const Frame& frame, const Controls& controls) {
  long pin = 0;  // The pinned slot plus 1.
  if (PyObject* given = controls.implementation_index; given != Py_None) {
    int overflow;
    pin =
        1 + (PyLong_CheckExact(given)
                 ? std::min(PyLong_AsLongAndOverflow(given, &overflow), kSlots)
                 : -1);
    if (pin < 1 || pin > kSlots) {
      pin = 1 + self.attr("_resolve_config")(py::none(), py::handle(given))
                    .attr("implementation_index")
                    .cast<long>();
    }
  }
  const int64_t token =
      controls.config == Py_None ? 0 : config_tokens_.Of(self, controls.config);
  return {frame, keyed_values_, token,
          pin << 1 | TorchBridge::Get().IsDeterministic()};
}

[[gnu::always_inline]] inline void Dispatcher::CheckOverlaps(
    py::handle self, Frame& frame, uint32_t written) const {
  while (written != 0) {
    const int output = TakeLowest(written);
    if (frame.kinds[output] != Kind::kTensor) continue;
    const InfiniOpsTensor& target = *frame.values[output].as.tensor;
    frame.AnyTensor([&](int other, PyObject*, const InfiniOpsTensor& layout) {
      const int64_t distance = Distance(target, layout);
      const bool is_far = distance >= frame.spans[output] ||
                          (frame.kinds[other] == Kind::kTensor &&
                           -distance >= frame.spans[other]);
      if (!is_far && other != output)
        CheckOverlap(self, frame, output, other, layout);
      return false;
    });
  }
}

[[gnu::noinline]] void Dispatcher::CheckOverlap(
    py::handle self, Frame& frame, int output, int other,
    const InfiniOpsTensor& layout) const {
  const InfiniOpsTensor& target = *frame.values[output].as.tensor;
  if (paged_caches_ >> output & paged_caches_ >> other & 1) {
    if (const int64_t shift = ShiftInPages(target, layout)) {
      // Only the host's tables can be read without waiting.
      if (target.device_type == kDlpackHost && output < other)
        self.attr("_require_own_pages")(frame.AsTuple(), shift);
      return;
    }
  }
  const Overlap overlap = OverlapOf(target, layout);
  if (overlap == Overlap::kNone) return;
  const bool in_place = in_place_inputs_ >> other & 1;
  if (overlap == Overlap::kIdentical && in_place) {
    // Torch takes views that differ in a dimension of size 1 for a partial
    // overlap, so Python implementations get the output itself.
    if (layout.dtype.code == target.dtype.code) {
      frame.objects[other] = frame.objects[output];
    }
    return;
  }
  const std::string input = "`" + parameter_names_[other] + "`";
  Raise("ArgumentValueError", name_,
        "`" + parameter_names_[output] + "` overlaps " + input +
            " in memory; pass a separate tensor" +
            (in_place ? ", or exactly " + input + " to work in place" : ""));
}

[[gnu::always_inline]] inline void Dispatcher::MarkWritten(
    const Frame& frame, uint32_t written) const {
  while (written != 0) {
    const int output = TakeLowest(written);
    if (frame.kinds[output] == Kind::kTensor &&
        !TorchBridge::Get().MarkWritten(frame.objects[output])) {
      Raise("ExecutionError", name_,
            "`" + parameter_names_[output] +
                "` is an inference tensor, which cannot be updated outside "
                "InferenceMode; clone it first");
    }
  }
}

}  // namespace infini_ops
