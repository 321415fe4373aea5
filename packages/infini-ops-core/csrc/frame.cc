#include "frame.h"

namespace infini_ops {

Frame::Frame(const py::tuple& arguments) {
  if (arguments.size() > kMaxParameters)
    throw py::value_error("too many values");
  Own(arguments);
  for (py::handle argument : arguments) objects[count++] = argument.ptr();
  if (!Read(Admit::kAnyTensor)) throw py::type_error("a tensor is not strided");
}

bool Frame::Read(Admit admit) {
  for (int i = 0; i < count; ++i) {
    if (!ReadAt(i, admit)) return false;
  }
  return true;
}

[[gnu::always_inline]] inline bool Frame::ReadTensor(PyObject* object,
                                                     InfiniOpsTensor& layout,
                                                     int64_t& span,
                                                     Admit admit) {
  const TorchBridge& torch = TorchBridge::Get();
  const bool takes_any = admit == Admit::kAnyTensor;
  if (!(takes_any ? torch.IsTensor(object) : torch.IsPlainTensor(object)) ||
      !torch.Read(object, layout, dimensions_, /*allow_hidden=*/takes_any)) {
    return false;
  }
  span = SpanBytes(layout);
  return takes_any || torch.HasMemory(object, layout, span);
}

bool Frame::ReadIntegers(int index) {
  PyObject* tuple = objects[index];
  const int64_t size = PyTuple_GET_SIZE(tuple);
  if (size == 0 || !PyLong_CheckExact(PyTuple_GET_ITEM(tuple, 0))) return false;
  const bool fits = integers_used_ + size <= kFewIntegers;
  int64_t* numbers = fits ? integers_ + integers_used_
                          : dimensions_.emplace_back(new int64_t[size]).get();
  if (fits) integers_used_ += size;
  for (int64_t i = 0; i < size; ++i) {
    PyObject* item = PyTuple_GET_ITEM(tuple, i);
    if (!PyLong_CheckExact(item)) return false;
    int overflow;
    numbers[i] = PyLong_AsLongLongAndOverflow(item, &overflow);
    if (overflow) numbers[i] = overflow * INT64_MAX;
  }
  values[index].as.integers = numbers;
  spans[index] = size;
  return true;
}

bool Frame::ReadAt(int index, Admit admit) {
  PyObject* object = objects[index];
  InfiniOpsValue& value = values[index];
  const auto set = [&](Kind kind, int32_t c_kind, int32_t tensors = 0) {
    kinds[index] = kind;
    value.kind = c_kind;
    value.count = tensors;
    if (tensors > 0) with_tensors_ |= 1u << index;
  };
  value.as.integer = 0;
  if (object == Py_None) {
    set(Kind::kNone, INFINI_OPS_VALUE_NONE);
  } else if (PyLong_Check(object)) {
    int overflow;
    value.as.integer = PyLong_AsLongLongAndOverflow(object, &overflow);
    set(overflow               ? Kind::kHugeInteger
        : PyBool_Check(object) ? Kind::kBool
                               : Kind::kInteger,
        INFINI_OPS_VALUE_INTEGER);
  } else if (PyFloat_CheckExact(object)) {
    value.as.real = PyFloat_AS_DOUBLE(object);
    set(Kind::kReal, INFINI_OPS_VALUE_REAL);
  } else if (TorchBridge::Get().IsTensor(object)) {
    value.as.tensor = &layouts_[index];
    set(Kind::kTensor, INFINI_OPS_VALUE_TENSOR, 1);
    return ReadTensor(object, layouts_[index], spans[index], admit);
  } else if (PyList_Check(object) || PyTuple_Check(object)) {
    // A snapshot: another thread may change the list.
    if (!PyTuple_Check(object)) {
      object = objects[index] = Own(Checked(PySequence_Tuple(object)));
    }
    if (ReadIntegers(index)) {
      set(Kind::kIntegers, INFINI_OPS_VALUE_INTEGER_LIST);
      return true;
    }
    const int size = static_cast<int>(PyTuple_GET_SIZE(object));
    InfiniOpsTensor* layouts =
        list_layouts_.emplace_back(new InfiniOpsTensor[size]).get();
    value.as.tensor = layouts;
    set(Kind::kTensorList, INFINI_OPS_VALUE_TENSOR_LIST, size);
    for (int i = 0; i < size; ++i) {
      if (!ReadTensor(PyTuple_GET_ITEM(object, i), layouts[i], spans[index],
                      admit)) {
        return false;
      }
    }
  } else if (PyUnicode_Check(object)) {
    value.as.string = PyUnicode_AsUTF8(object);
    if (value.as.string == nullptr) throw py::error_already_set();
    set(Kind::kString, INFINI_OPS_VALUE_STRING);
  } else if (PyComplex_Check(object)) {
    set(Kind::kComplex, INFINI_OPS_VALUE_NONE);
  } else {
    value.as.integer = reinterpret_cast<intptr_t>(object);
    set(Kind::kSingleton, INFINI_OPS_VALUE_NONE);
  }
  return true;
}

py::tuple Frame::AsTuple() const {
  py::tuple tuple(count);
  for (int i = 0; i < count; ++i) tuple[i] = py::handle(objects[i]);
  return tuple;
}

}  // namespace infini_ops
