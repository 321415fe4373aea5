#include "binder.h"

#include <utility>

namespace infini_ops {

constexpr size_t kMaxForms = 64;

// Mirrors `infini.ops.declare._binding.Source`.
struct Source {
  explicit Source(py::handle source)
      : position(source.attr("position").cast<int>()),
        fallback(source.attr("fallback")),
        convert(source.attr("convert")),
        flag_position(source.attr("flag_position").cast<int>()),
        transpose_when(source.attr("transpose_when").cast<bool>()) {}

  int position;
  py::object fallback;
  py::object convert;
  int flag_position;
  bool transpose_when;
};

struct Binder::Form : CallShape {
  using CallShape::CallShape;
  std::vector<Source> sources;  // Empty: the arguments are symbolic.
  int stream = -1, implementation_index = -1, config = -1;
};

CallShape::CallShape(const Vectorcall& call) : positional(call.positional) {
  for (Py_ssize_t i = 0; i < call.positional + call.keyword_count(); ++i)
    types.push_back(py::type::of(py::handle(call.arguments[i])));
  for (Py_ssize_t i = 0; i < call.keyword_count(); ++i)
    keywords.push_back(py::str(PyTuple_GET_ITEM(call.keywords, i)));
}

py::tuple Vectorcall::Args() const {
  py::tuple args(positional);
  for (Py_ssize_t i = 0; i < positional; ++i)
    args[i] = py::handle(arguments[i]);
  return args;
}

py::dict Vectorcall::Kwargs() const {
  py::dict kwargs;
  for (Py_ssize_t i = 0; i < keyword_count(); ++i) {
    kwargs[PyTuple_GET_ITEM(keywords, i)] =
        py::handle(arguments[positional + i]);
  }
  return kwargs;
}

std::shared_ptr<const Binder::Form> Binder::Find(py::handle operator_object,
                                                 const Vectorcall& call) {
  for (size_t i = 0; i < forms_.size(); ++i) {
    if (!forms_[i]->Matches(call)) continue;
    if (i > 0) std::swap(forms_[i], forms_[i - 1]), --i;
    return forms_[i];
  }
  auto form = std::make_shared<Form>(call);
  for (py::handle source :
       operator_object.attr("_locate")(call.Args(), call.Kwargs())) {
    form->sources.emplace_back(source);
  }
  for (size_t i = call.positional; i < form->types.size(); ++i) {
    const std::string text = py::str(form->keywords[i - call.positional]);
    if (text == "stream") form->stream = i;
    if (text == "implementation_index") form->implementation_index = i;
    if (text == "config") form->config = i;
  }
  if (forms_.size() >= kMaxForms) forms_.pop_back();
  forms_.push_back(form);
  return form;
}

bool Binder::Bind(py::handle operator_object, const Vectorcall& call,
                  Frame& frame, Controls& controls) {
  static PyObject* const kTransposed = Intern("mT");
  const std::shared_ptr<const Form> form = Find(operator_object, call);
  for (const Source& source : form->sources) {
    // The declaration keeps the fallbacks alive.
    PyObject* object = source.position < 0 ? source.fallback.ptr()
                                           : call.arguments[source.position];
    if (!source.convert.is_none()) {
      object = frame.Own(Invoke(source.convert, object));
    }
    if (source.flag_position >= 0 &&
        IsTrue(call.arguments[source.flag_position]) == source.transpose_when) {
      PyObject* view = PyObject_GetAttr(object, kTransposed);
      if (view == nullptr) {
        PyErr_Clear();  // Python's binder words the error.
        return false;
      }
      object = frame.Own(Checked(view));
    }
    frame.objects[frame.count++] = object;
  }
  const auto control = [&](int position) {
    return position < 0 ? Py_None : call.arguments[position];
  };
  controls = {control(form->stream), control(form->implementation_index),
              control(form->config)};
  return frame.count > 0;
}

}  // namespace infini_ops
