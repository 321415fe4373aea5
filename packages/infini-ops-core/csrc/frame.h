// The arguments of one call in canonical order, as objects and as C values.

#ifndef INFINI_OPS_FRAME_H_
#define INFINI_OPS_FRAME_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "infini_ops_abi.h"
#include "python.h"
#include "torch_bridge.h"

namespace infini_ops {

inline constexpr int kMaxParameters = 32;

// Finer than the C kinds, since each of these can change a call's validity.
enum class Kind : uint8_t {
  kNone,
  kTensor,
  kTensorList,
  kBool,
  kInteger,
  kReal,
  kString,
  kIntegers,
  // The rest have no C form.
  kHugeInteger,
  kComplex,
  kSingleton,  // A `torch.dtype`.
};

enum class Admit { kPlainTensors, kAnyTensor };

inline bool IsEmpty(const InfiniOpsTensor& tensor) {
  for (int i = 0; i < tensor.ndim; ++i) {
    if (tensor.shape[i] == 0) return true;
  }
  return false;
}

inline int64_t ElementBytes(const InfiniOpsTensor& tensor) {
  return (tensor.dtype.bits * tensor.dtype.lanes + 7) / 8;
}

// From the first byte to just past the last; 0 if there are no elements.
inline int64_t SpanBytes(const InfiniOpsTensor& tensor, int first_dim = 0) {
  int64_t last = 0;
  for (int i = first_dim; i < tensor.ndim; ++i) {
    if (tensor.shape[i] == 0) return 0;
    last += (tensor.shape[i] - 1) * tensor.strides[i];
  }
  return (last + 1) * ElementBytes(tensor);
}

// Fake and zero tensors, and devices that hide their memory.
inline bool LacksMemory(const InfiniOpsTensor& tensor) {
  return tensor.data == nullptr && !IsEmpty(tensor);
}

class Frame {
 public:
  Frame() {}  // Not defaulted, so that the arrays are never zeroed.
  explicit Frame(const py::tuple& arguments);
  Frame(const Frame&) = delete;

  // Keeps `object` alive for the call.
  PyObject* Own(py::object object) {
    return owned_.emplace_back(std::move(object)).ptr();
  }

  // Fills `kinds` and `values` from `objects`. False if a tensor is not
  // admitted or has no strided layout.
  bool Read(Admit admit);
  bool ReadAt(int index, Admit admit);

  py::tuple AsTuple() const;

  // Whether `predicate(parameter, object, layout)` holds for some tensor.
  template <typename Predicate>
  bool AnyTensor(Predicate predicate) const {
    for (uint32_t left = with_tensors_; left != 0; left &= left - 1) {
      const int i = __builtin_ctz(left);
      if (kinds[i] == Kind::kTensor) {
        if (predicate(i, objects[i], layouts_[i])) return true;
        continue;
      }
      for (int k = 0; k < values[i].count; ++k) {
        if (predicate(i, PyTuple_GET_ITEM(objects[i], k),
                      values[i].as.tensor[k]))
          return true;
      }
    }
    return false;
  }

  int count = 0;
  PyObject* objects[kMaxParameters];
  Kind kinds[kMaxParameters];
  InfiniOpsValue values[kMaxParameters];  // `count` is the number of tensors.
  // The bytes of each `kTensor`, and the length of each `kIntegers`.
  int64_t spans[kMaxParameters];

 private:
  bool ReadTensor(PyObject* object, InfiniOpsTensor& layout, int64_t& span,
                  Admit admit);
  bool ReadIntegers(int index);

  static constexpr int kFewIntegers = 32;
  int64_t integers_[kFewIntegers];
  int integers_used_ = 0;
  uint32_t with_tensors_ = 0;  // A bit for each parameter.
  InfiniOpsTensor layouts_[kMaxParameters];
  std::vector<std::unique_ptr<InfiniOpsTensor[]>> list_layouts_;
  DimensionStorage dimensions_;
  std::vector<py::object> owned_;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_FRAME_H_
