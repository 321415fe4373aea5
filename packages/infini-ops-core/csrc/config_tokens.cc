#include "config_tokens.h"

#include <utility>

namespace infini_ops {
namespace {

// Unlike `==`, tells 1 from 1.0 and `True`, and runs no Python code. `known`
// is parsed JSON, so it bounds the recursion.
bool IsSameJson(PyObject* known, PyObject* given) {
  if (known == given) return true;
  if (PyList_CheckExact(known)) {
    const Py_ssize_t size = PyList_GET_SIZE(known);
    if (!(PyList_CheckExact(given) || PyTuple_CheckExact(given)) ||
        PySequence_Fast_GET_SIZE(given) != size) {
      return false;
    }
    for (Py_ssize_t i = 0; i < size; ++i) {
      if (!IsSameJson(PyList_GET_ITEM(known, i),
                      PySequence_Fast_GET_ITEM(given, i))) {
        return false;
      }
    }
    return true;
  }
  if (Py_TYPE(known) != Py_TYPE(given)) return false;
  if (PyDict_CheckExact(known)) {
    if (PyDict_GET_SIZE(known) != PyDict_GET_SIZE(given)) return false;
    PyObject *key, *value;
    for (Py_ssize_t position = 0;
         PyDict_Next(given, &position, &key, &value);) {
      PyObject* twin =
          PyUnicode_CheckExact(key) ? PyDict_GetItem(known, key) : nullptr;
      if (twin == nullptr || !IsSameJson(twin, value)) return false;
    }
    return true;
  }
  return PyObject_RichCompareBool(known, given, Py_EQ) == 1;
}

}  // namespace

int64_t ConfigTokens::Of(py::handle self, py::handle config) {
  const bool is_dict = PyDict_CheckExact(config.ptr());
  for (const Known& known : known_) {
    if (known.config.is(config) ||
        (is_dict && known.config &&
         IsSameJson(known.config.ptr(), config.ptr()))) {
      return known.token;
    }
  }
  const py::object resolved =
      py::type::handle_of(config).is(config_type_)
          ? py::reinterpret_borrow<py::object>(config)
          : self.attr("_resolve_config")(config, py::none());
  const auto token = resolved.attr("_token").cast<int64_t>();
  Known known{is_dict ? py::object(resolved.attr("extension")) : resolved,
              token};
  // The old one is released last: that can run any code.
  std::swap(known_[next_++ % known_.size()], known);
  return token;
}

}  // namespace infini_ops
