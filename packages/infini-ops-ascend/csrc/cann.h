// The part of CANN that this library calls. It is found at run time, so the
// build needs no SDK.

#ifndef INFINI_OPS_ASCEND_CANN_H_
#define INFINI_OPS_ASCEND_CANN_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "view.h"

namespace infini_ops::ascend {

// Declines if `libopapi` and the libraries that it links lack the name.
void* FindSymbol(const std::string& name);

// Throws `status`, with CANN's own message, unless `code` is success.
void Check(int code, const std::string& function, int32_t status);

// A function that returns one word, looked up on its first call.
template <typename Result, typename... Parameters>
class Function {
 public:
  explicit Function(std::string name) : name_(std::move(name)) {}

  const std::string& name() const { return name_; }

  Result operator()(Parameters... arguments) const {
    void* address = address_;
    if (address == nullptr) address_ = address = FindSymbol(name_);
    return reinterpret_cast<Result (*)(Parameters...)>(address)(arguments...);
  }

 private:
  std::string name_;
  mutable std::atomic<void*> address_ = nullptr;
};

enum class DataType : int { kFloat32 = 0, kFloat16 = 1, kBfloat16 = 27 };

// Declines any other dtype.
DataType DataTypeOf(const View& view);

// The other choices let a product round fp32 to fewer bits.
enum class CubeMath : int8_t { kKeepDtype = 0 };

struct Tensor {
  View view;
  void* data;
};

struct Scalar {
  double value;
};

// Owns an `aclTensor`, an `aclScalar` or an `aclTensorList`.
using Handle = std::unique_ptr<void, void (*)(void*)>;

Handle Describe(const Tensor& tensor);
Handle Describe(Scalar scalar);
Handle Describe(const std::vector<Tensor>& tensors);

// Anything else is passed by value.
template <typename Plain>
Plain Describe(Plain value) {
  return value;
}

inline void* Raw(const Handle& handle) { return handle.get(); }

template <typename Plain>
Plain Raw(const Plain& value) {
  return value;
}

// Its first function checks the arguments and makes an executor. Its second
// launches that and frees it.
template <typename... Parameters>
struct Operator {
  explicit Operator(const std::string& name)
      : plan(name + "GetWorkspaceSize"), launch(name) {}

  Function<int, decltype(Raw(Describe(std::declval<Parameters>())))...,
           uint64_t*, void**>
      plan;
  Function<int, void*, uint64_t, void*, void*> launch;
};

// Of one that was not launched. CANN destroys only those made repeatable, so
// one that it refuses to make so is left behind.
void DestroyExecutor(void* executor);

// Makes a device current on this thread.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int32_t previous_ = -1;  // None to restore.
};

}  // namespace infini_ops::ascend

#endif  // INFINI_OPS_ASCEND_CANN_H_
