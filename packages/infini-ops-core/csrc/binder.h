// Puts a vectorcall's arguments in canonical order.
//
// The rules live once, in Python. They depend only on the keywords and on the
// arguments' types, so their answer is asked for once per such form and
// replayed.

#ifndef INFINI_OPS_BINDER_H_
#define INFINI_OPS_BINDER_H_

#include <memory>
#include <vector>

#include "frame.h"
#include "python.h"

namespace infini_ops {

struct Vectorcall {
  PyObject* const* arguments;
  Py_ssize_t positional;
  PyObject* keywords;  // A tuple of names, or null.

  Py_ssize_t keyword_count() const {
    return keywords ? PyTuple_GET_SIZE(keywords) : 0;
  }
  py::tuple Args() const;
  py::dict Kwargs() const;
};

// A call's keywords, and the types of its arguments.
struct CallShape {
  explicit CallShape(const Vectorcall& call);

  [[gnu::always_inline]] bool Matches(const Vectorcall& call) const {
    if (call.positional != positional ||
        call.keyword_count() != static_cast<Py_ssize_t>(keywords.size())) {
      return false;
    }
    for (size_t i = 0; i < types.size(); ++i) {
      if (!py::type::handle_of(call.arguments[i]).is(types[i])) return false;
    }
    for (size_t i = 0; i < keywords.size(); ++i) {
      PyObject* name = PyTuple_GET_ITEM(call.keywords, i);
      if (name != keywords[i].ptr() &&
          PyUnicode_Compare(name, keywords[i].ptr()) != 0) {
        return false;
      }
    }
    return true;
  }

  Py_ssize_t positional;
  std::vector<py::object> keywords;
  std::vector<py::object> types;
};

// The keywords that every operator takes; `None` when omitted.
struct Controls {
  PyObject* stream;
  PyObject* implementation_index;
  PyObject* config;
};

class Binder {
 public:
  // False if the call is one for `torch.ops.infini`.
  bool Bind(py::handle operator_object, const Vectorcall& call, Frame& frame,
            Controls& controls);

 private:
  struct Form;
  std::shared_ptr<const Form> Find(py::handle operator_object,
                                   const Vectorcall& call);

  std::vector<std::shared_ptr<const Form>> forms_;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_BINDER_H_
