#include "lowering.h"

#include <string_view>
#include <utility>

#include "layout_class.h"

namespace infini_ops {
namespace {

const char* PointerType(InfiniOpsDtype dtype) {
  static constexpr struct {
    uint8_t code, bits;
    const char* name;
  } kTypes[] = {{INFINI_OPS_BFLOAT, 16, "*bf16"},
                {INFINI_OPS_FLOAT, 16, "*fp16"},
                {INFINI_OPS_FLOAT, 32, "*fp32"},
                {INFINI_OPS_FLOAT, 64, "*fp64"},
                {INFINI_OPS_FLOAT8_E4M3FN, 8, "*fp8e4nv"},
                {INFINI_OPS_FLOAT8_E5M2, 8, "*fp8e5"},
                {INFINI_OPS_BOOL, 8, "*u1"},
                {INFINI_OPS_UINT, 8, "*u8"},
                {INFINI_OPS_INT, 8, "*i8"},
                {INFINI_OPS_INT, 16, "*i16"},
                {INFINI_OPS_INT, 32, "*i32"},
                {INFINI_OPS_INT, 64, "*i64"},
                {INFINI_OPS_UINT, 32, "*u32"}};
  for (const auto& type : kTypes) {
    if (type.code == dtype.code && type.bits == dtype.bits) return type.name;
  }
  return nullptr;
}

struct Interned {
  PyObject* arguments = Intern("arguments");
  PyObject* declaration = Intern("declaration");
  PyObject* positions = Intern("positions");
  PyObject* canonical = Intern("canonical");
  PyObject* is_keyed = Intern("is_keyed");
  PyObject* is_constexpr = Intern("is_constexpr");
  PyObject* implied = Intern("implied");
};

const Interned& Names() {
  static const Interned names;
  return names;
}

bool IsSpecialized(py::handle value) {
  // Guarded by the GIL alone: an import may release it.
  static PyObject* type = nullptr;
  if (type == nullptr) {
    py::object found = py::module_::import("infini.ops.plugin.triton._launch")
                           .attr("Specialized");
    type = found.release().ptr();
  }
  return py::type::handle_of(value).ptr() == type;
}

// Tells 1 from `True` and from "1". The length keeps any text to itself.
std::string Spelling(py::handle constant) {
  if (constant.is_none()) return "None";
  if (PyBool_Check(constant.ptr())) return IsTrue(constant) ? "True" : "False";
  if (PyLong_CheckExact(constant.ptr())) {
    int overflow;
    const long number = PyLong_AsLongAndOverflow(constant.ptr(), &overflow);
    if (!overflow) return std::to_string(number);
  }
  const std::string text = py::repr(constant);
  return std::to_string(text.size()) + ":" + text;
}

Lowered::Leaf Constant(py::handle value) {
  return {nullptr, 1, py::reinterpret_borrow<py::object>(value), -1};
}

}  // namespace

// Turns values into leaves.
class Lowered::Reader {
 public:
  explicit Reader(py::handle call)
      : call_(call), frame_(Attribute(call, Names().arguments)) {
    const py::object declaration = Attribute(call, Names().declaration);
    positions_ = Attribute(declaration, Names().positions);
    parameters_ = Attribute(declaration, Names().canonical);
    const InfiniOpsTensor* first = nullptr;
    spans_devices_ =
        frame_.AnyTensor([&](int, PyObject*, const InfiniOpsTensor& tensor) {
          if (first == nullptr) first = &tensor;
          return tensor.device_type != first->device_type ||
                 tensor.device_id != first->device_id;
        });
  }

  Leaf Of(py::handle value) const {
    const auto object = py::reinterpret_borrow<py::object>(value);
    if (PyLong_CheckExact(value.ptr())) return {"i64", 1, object, -1};
    if (PyUnicode_CheckExact(value.ptr())) return FromCall(value);
    if (PyFloat_CheckExact(value.ptr())) return {"fp32", 1, object, -1};
    if (PyBool_Check(value.ptr()) || value.is_none()) return Constant(value);
    if (!IsSpecialized(value)) {
      Refuse(
          "a `Launch` takes numbers and the names of the operator's "
          "parameters, not " +
          py::type::handle_of(value).attr("__name__").cast<std::string>());
    }
    const auto item = [&](int i) {
      return Checked(PyNumber_Index(PyTuple_GET_ITEM(value.ptr(), i)));
    };
    py::object integer = item(0);
    const auto number = integer.cast<int64_t>();
    const auto multiple = item(1).cast<int64_t>();
    if (number == 0 || number == 1) return Constant(integer);
    if (multiple < 1) Refuse("`multiple` must be positive", kBadValue);
    return {"i64", number % multiple ? 1 : multiple, std::move(integer), -1};
  }

  Leaf FromCall(py::handle name) const {
    const auto quoted = [&] { return "`" + name.cast<std::string>() + "`"; };
    PyObject* found = PyDict_GetItem(positions_.ptr(), name.ptr());
    if (found == nullptr) {
      Refuse("`" + Name() + "` has no parameter " + quoted(), kBadValue);
    }
    const int position = PyLong_AsLong(found);
    const py::handle value = frame_.objects[position];
    const Kind kind = frame_.kinds[position];
    if (kind == Kind::kTensor) {
      const InfiniOpsTensor& tensor = *frame_.values[position].as.tensor;
      if (spans_devices_ &&
          !Equal(value.attr("device"), call_.attr("device"))) {
        Refuse(quoted() + " is not on " + Text(call_, "device"), kBadValue);
      }
      const char* type = PointerType(tensor.dtype);
      if (type == nullptr) {
        Refuse(quoted() + " has dtype " + Text(value, "dtype") +
               ", which Triton lacks");
      }
      return {type, Misalignment(tensor) ? 1 : INFINI_OPS_MAX_ALIGNMENT,
              py::none(), position};
    }
    if (value.is_none() ||
        IsTrue(Attribute(PyTuple_GET_ITEM(parameters_.ptr(), position),
                         Names().is_keyed))) {
      return Constant(value);
    }
    if (!PyLong_Check(value.ptr()) && kind != Kind::kReal) {
      Refuse(quoted() + " is neither a tensor nor a real number");
    }
    return {"fp32", 1, py::none(), position};
  }

  [[noreturn]] void Refuse(const std::string& message,
                           const char* type = "ArgumentTypeError") const {
    Raise(type, Name(), message);
  }

 private:
  static constexpr const char* kBadValue = "ArgumentValueError";

  static std::string Text(py::handle object, const char* attribute) {
    return py::str(object.attr(attribute));
  }

  std::string Name() const { return Text(call_, "operator"); }

  py::handle call_;
  Frame frame_;
  py::object positions_, parameters_;
  bool spans_devices_;
};

Lowered::Lowered(py::handle call, py::handle source,
                 const py::dict& arguments) {
  const Reader reader(call);
  const py::object is_constexpr = Attribute(source, Names().is_constexpr);
  specialization_.reserve(1024);
  arguments_.reserve(arguments.size());
  leaves_.reserve(2 * arguments.size());
  const auto add = [&](py::handle name, bool is_tuple, auto add_leaves) {
    specialization_ += '\n';
    specialization_ += name.cast<std::string_view>();
    specialization_ += is_tuple ? '(' : '=';
    const size_t begin = leaves_.size();
    add_leaves();
    arguments_.push_back({py::reinterpret_borrow<py::object>(name), is_tuple,
                          begin, leaves_.size()});
  };
  for (const auto& pair : arguments) {
    const py::handle name = pair.first, value = pair.second;
    if (IsTrue(Invoke(is_constexpr, name))) {
      add(name, false, [&] { Add(Constant(value)); });
    } else if (PyList_Check(value.ptr()) ||
               (PyTuple_Check(value.ptr()) && !IsSpecialized(value))) {
      add(name, true, [&] {
        for (py::handle item : value) Add(reader.Of(item));
      });
    } else {
      add(name, false, [&] { Add(reader.Of(value)); });
    }
  }
  for (py::handle name : Attribute(source, Names().implied)) {
    if (arguments.contains(name)) continue;
    add(name, false, [&] { Add(reader.FromCall(name)); });
    if (leaves_.back().type && IsTrue(Invoke(is_constexpr, name))) {
      reader.Refuse("`" + name.cast<std::string>() +
                    "` changes with each call, so it is no constexpr");
    }
  }
}

void Lowered::Add(Leaf leaf) {
  if (leaf.type != nullptr) {
    specialization_ += leaf.type;
    specialization_ += '/';
    specialization_ += std::to_string(leaf.divisor);
  } else {
    specialization_ += Spelling(leaf.value);
  }
  specialization_ += ',';
  leaves_.push_back(std::move(leaf));
}

py::dict Lowered::Leaves() const {
  py::dict named;
  for (const Argument& argument : arguments_) {
    py::list items;
    for (size_t i = argument.begin; i < argument.end; ++i) {
      const Leaf& leaf = leaves_[i];
      items.append(py::make_tuple(leaf.type ? leaf.type : "constexpr",
                                  leaf.divisor, leaf.value, leaf.position));
    }
    named[argument.name] = argument.is_tuple ? py::object(items) : items[0];
  }
  return named;
}

std::vector<const Lowered::Leaf*> Lowered::Passed(const py::list& order) const {
  std::vector<const Leaf*> passed;
  passed.reserve(leaves_.size());
  for (py::handle index : order) {
    const Argument& argument = arguments_.at(index.cast<size_t>());
    for (size_t i = argument.begin; i < argument.end; ++i) {
      if (leaves_[i].type != nullptr) passed.push_back(&leaves_[i]);
    }
  }
  return passed;
}

}  // namespace infini_ops
