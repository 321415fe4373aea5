#include "cann.h"

#include <dlfcn.h>

#include "kernel.h"

namespace infini_ops::ascend {
namespace {

constexpr int kMaxRank = 8;
constexpr int kFormatNd = 2;
constexpr int kDouble = 11;

const Function<const char*> kRecentError("aclGetRecentErrMsg");
const Function<int, int32_t*> kGetDevice("aclrtGetDevice");
const Function<int, int32_t> kSetDevice("aclrtSetDevice");
const Function<void*, const int64_t*, uint64_t, DataType, const int64_t*,
               int64_t, int, const int64_t*, uint64_t, void*>
    kCreateTensor("aclCreateTensor");
const Function<void*, void*, int> kCreateScalar("aclCreateScalar");
const Function<void*, void* const*, uint64_t> kCreateList(
    "aclCreateTensorList");
const Function<int, void*> kDestroyTensor("aclDestroyTensor");
const Function<int, void*> kDestroyScalar("aclDestroyScalar");
const Function<int, void*> kDestroyList("aclDestroyTensorList");
const Function<int, void*> kMakeRepeatable("aclSetAclOpExecutorRepeatable");
const Function<int, void*> kDestroyExecutor("aclDestroyAclOpExecutor");

template <const Function<int, void*>& kDestroy>
Handle Own(void* object) {
  if (object == nullptr) {
    throw Error(INFINI_OPS_FAILED, "CANN could not describe an argument");
  }
  return {object, [](void* owned) { kDestroy(owned); }};
}

}  // namespace

void* FindSymbol(const std::string& name) {
  static void* const library = dlopen("libopapi.so", RTLD_LAZY);
  void* address = library ? dlsym(library, name.c_str()) : nullptr;
  if (address == nullptr) Decline("this CANN has no `" + name + "`");
  return address;
}

void Check(int code, const std::string& function, int32_t status) {
  if (code == 0) return;
  const char* detail = kRecentError();
  throw Error(status, "`" + function + "` returned " + std::to_string(code) +
                          (detail ? std::string(": ") + detail : ""));
}

DataType DataTypeOf(const View& view) {
  const FloatType type = view.float_type();
  if (type == FloatType::kFloat32) return DataType::kFloat32;
  return type == FloatType::kFloat16 ? DataType::kFloat16 : DataType::kBfloat16;
}

Handle Describe(const Tensor& tensor) {
  const View& view = tensor.view;
  if (view.rank() > kMaxRank) Decline("takes at most 8 dimensions");
  // aclnn tells layouts apart by their strides, so those that are never
  // stepped along get a dense tensor's.
  Sizes strides = View::Contiguous(view.dtype, view.shape).strides;
  int64_t span = 1;
  for (int dim = 0; dim < view.rank(); ++dim) {
    if (view.shape[dim] > 1) strides[dim] = view.strides[dim];
    span += (view.shape[dim] - 1) * strides[dim];
  }
  return Own<kDestroyTensor>(kCreateTensor(view.shape.data(), view.rank(),
                                           DataTypeOf(view), strides.data(), 0,
                                           kFormatNd, &span, 1, tensor.data));
}

Handle Describe(Scalar scalar) {
  return Own<kDestroyScalar>(kCreateScalar(&scalar.value, kDouble));
}

Handle Describe(const std::vector<Tensor>& tensors) {
  std::vector<Handle> owned;
  std::vector<void*> members;
  for (const Tensor& tensor : tensors) {
    members.push_back(owned.emplace_back(Describe(tensor)).get());
  }
  Handle list = Own<kDestroyList>(kCreateList(members.data(), members.size()));
  for (Handle& member : owned) member.release();  // The list destroys them.
  return list;
}

void DestroyExecutor(void* executor) {
  if (kMakeRepeatable(executor) == 0) kDestroyExecutor(executor);
}

DeviceScope::DeviceScope(int device) {
  int32_t current = -1;
  if (kGetDevice(&current) != 0) current = -1;  // A new thread has none.
  if (current == device) return;
  Check(kSetDevice(device), kSetDevice.name(), INFINI_OPS_FAILED);
  previous_ = current;
}

DeviceScope::~DeviceScope() {
  if (previous_ >= 0) kSetDevice(previous_);
}

}  // namespace infini_ops::ascend
