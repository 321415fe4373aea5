// `libopapi`: the aclnn operators of slot 0, and torch_npu's copy and sleep.
// Like the real ones they want a workspace, round numbers to the tensors'
// dtype, and multiply in fewer bits if `cube_math` lets them.

#include <unistd.h>

#include <atomic>
#include <cfloat>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

#include "tensor.h"

struct aclScalar {
  double value;
};

struct aclIntArray {
  Sizes values;
};

struct aclTensorList {
  std::vector<const aclTensor*> members;
};

struct aclOpExecutor {
  uint64_t workspace_bytes;
  std::function<void()> work;
  bool is_repeatable = false;
};

extern "C" void SetLastError(const char* message);

namespace {

using Tensor = const aclTensor*;
using Scalar = const aclScalar*;

constexpr int kInvalidParameter = 161002;
constexpr uint64_t kWorkspaceBytes = 1024;

std::atomic<int> live_objects = 0;
std::atomic<bool> refuses_repeats = false;
std::mutex delay_mutex;
std::condition_variable delay_changed;
std::chrono::milliseconds delay{0};
std::thread::id prompt_thread;
std::mutex log_mutex;
std::string launch_log;

template <typename Object>
Object* Track(Object object) {
  ++live_objects;
  return new Object(std::move(object));
}

template <typename Object>
int Destroy(const Object* object) {
  live_objects -= object != nullptr;
  delete object;
  return 0;
}

template <typename Action>
int Report(Action action) {
  try {
    action();
    return 0;
  } catch (const std::invalid_argument& error) {
    SetLastError(error.what());
    return kInvalidParameter;
  }
}

void WaitOutDelay() {
  std::unique_lock lock(delay_mutex);
  if (std::this_thread::get_id() == prompt_thread) return;
  delay_changed.wait_for(lock, delay, [] { return delay.count() == 0; });
}

int Launch(const char* name, void* workspace, uint64_t bytes,
           aclOpExecutor* executor, aclrtStream stream) {
  WaitOutDelay();
  const int status = Report([&] {
    int32_t device;
    Require(aclrtGetDevice(&device) == ACL_SUCCESS && stream &&
                *static_cast<int*>(stream) == device,
            "the stream is not on the current device");
    Require(bytes >= executor->workspace_bytes, "the workspace is too small");
    std::memset(workspace, 0xff, executor->workspace_bytes);
    executor->work();
  });
  if (!executor->is_repeatable) Destroy(executor);
  const std::lock_guard lock(log_mutex);
  launch_log += name + (" " + std::to_string(uintptr_t(stream))) + "\n";
  return status;
}

void Check(std::initializer_list<Tensor> tensors) {
  for (Tensor tensor : tensors) tensor->Check();
}

// `other` is null where `number` stands for it.
aclOpExecutor Arithmetic(char sign, Tensor input, Tensor other, double number,
                         double alpha, Tensor out) {
  Check({input, other ? other : input, out});
  Require(Broadcast(input->shape, other ? other->shape : Sizes{}) == out->shape,
          "`out` has the wrong shape");
  if (input->is_float() && (!other || other->type == input->type)) {
    number = RoundedTo(input->type, number);
    alpha = RoundedTo(input->type, alpha);
  }
  return {kWorkspaceBytes * (alpha == 1 ? 1 : 2), [=] {
            Values a = input->Read(out->shape);
            const Values b =
                other ? other->Read(out->shape) : Values(a.size(), number);
            for (size_t i = 0; i < a.size(); ++i) {
              if (sign == '+') a[i] += alpha * b[i];
              if (sign == '-') a[i] -= alpha * b[i];
              if (sign == '*') a[i] *= b[i];
              if (sign == '/') a[i] /= b[i];
            }
            out->Write(a);
          }};
}

aclOpExecutor Copy(Tensor input, Tensor out) {
  Check({input, out});
  Require(Broadcast(input->shape, out->shape) == out->shape, "shapes differ");
  return {kWorkspaceBytes, [=] {
            if (input->type != out->type)
              return out->Write(input->Read(out->shape));
            const Sizes from = input->Offsets(out->shape);
            const Sizes to = out->Offsets(out->shape);
            WithElement(out->type, [&](auto* element) {
              using Pointer = decltype(element);
              for (size_t i = 0; i < to.size(); ++i) {
                Pointer(out->storage)[to[i]] = Pointer(input->storage)[from[i]];
              }
            });
          }};
}

aclOpExecutor Cast(Tensor input, aclDataType type, Tensor out) {
  Require(type == out->type && input->shape == out->shape, "`out` differs");
  return Copy(input, out);
}

aclOpExecutor Sleep(const aclIntArray* cycles) {
  return {kWorkspaceBytes, [=] { usleep(cycles->values.at(0) / 1000); }};
}

aclOpExecutor Cat(const aclTensorList* list, int64_t dim, Tensor out) {
  Require(list->members.size() <= 32, "more than 32 tensors");
  Require(dim >= 0 && dim < int64_t(out->shape.size()), "no such dimension");
  std::vector<aclTensor> targets;
  aclTensor target = *out;
  int64_t covered = 0;
  for (Tensor part : list->members) {
    Check({part, out});
    Require(part->shape.size() == out->shape.size(), "ranks differ");
    target.shape[dim] = part->shape[dim];
    target.offset = out->offset + covered * out->strides[dim];
    Require(part->shape == target.shape, "shapes differ");
    targets.push_back(target);
    covered += part->shape[dim];
  }
  Require(covered == out->shape[dim], "`out` has the wrong shape");
  return {kWorkspaceBytes, [=] {
            for (size_t i = 0; i < targets.size(); ++i) {
              targets[i].Write(list->members[i]->Read());
            }
          }};
}

Values Factor(Tensor tensor, Sizes batch, int8_t cube_math) {
  batch.insert(batch.end(), tensor->shape.end() - 2, tensor->shape.end());
  Values values = tensor->Read(batch);
  if (cube_math != 0 && tensor->type == ACL_FLOAT) {
    for (double& value : values) value = Shortened(value, 10);
  }
  return values;
}

// `c` may be null. A `rank` of 0 allows 2 to 6, and batches that broadcast.
aclOpExecutor Multiply(size_t rank, Tensor c, Tensor a, Tensor b, double beta,
                       double alpha, Tensor out, int8_t cube_math) {
  Require(cube_math >= 0 && cube_math <= 4, "no such `cube_math`");
  for (Tensor term : {a, b, out}) {
    const size_t own = term->shape.size();
    Require(rank ? own == rank : own >= 2 && own <= 6, "wrong rank");
  }
  for (Tensor term : {a, b, out, c ? c : out}) {
    term->Check();
    Require(term->is_float() && term->type == out->type, "dtypes differ");
  }
  const int64_t m = a->shape.end()[-2], k = a->shape.back();
  const int64_t n = b->shape.back();
  const Sizes batch = Broadcast({a->shape.begin(), a->shape.end() - 2},
                                {b->shape.begin(), b->shape.end() - 2});
  Sizes shape = batch;
  shape.insert(shape.end(), {m, n});
  Require(b->shape.end()[-2] == k && out->shape == shape &&
              (!c || Broadcast(c->shape, shape) == shape),
          "shapes differ");
  if (std::abs(alpha) <= FLT_EPSILON) alpha = 0;
  const bool reads_c = std::abs(beta) > FLT_EPSILON;
  const bool is_in_place = reads_c && c->storage == out->storage;
  return {kWorkspaceBytes * (1 + (alpha != 1) + is_in_place), [=] {
            const Values x = Factor(a, batch, cube_math);
            const Values y = Factor(b, batch, cube_math);
            Values d = reads_c ? c->Read(shape) : Values(Product(shape));
            for (int64_t row = 0; row < Product(batch) * m; ++row) {
              for (int64_t j = 0; j < n; ++j) {
                double sum = 0;
                const double* column = y.data() + row / m * k * n + j;
                for (int64_t i = 0; i < k; ++i) {
                  sum += x[row * k + i] * column[i * n];
                }
                d[row * n + j] = alpha * sum + beta * d[row * n + j];
              }
            }
            out->Write(d);
          }};
}

aclOpExecutor RmsNorm(Tensor input, Tensor weight, double eps, Tensor out,
                      Tensor inverse_rms) {
  Check({input, weight, out, inverse_rms});
  Require(input->is_float() && out->type == input->type &&
              (weight->type == input->type || weight->type == ACL_FLOAT) &&
              inverse_rms->type == ACL_FLOAT,
          "wrong dtypes");
  Require(out->is_dense() && inverse_rms->is_dense(), "an output is strided");
  Require(out->storage != input->storage, "in place, which is undocumented");
  Sizes rows = input->shape;
  const int64_t width = rows.back();
  rows.back() = 1;
  Require(width > 0 && weight->shape == Sizes{width} &&
              out->shape == input->shape && inverse_rms->shape == rows,
          "shapes differ");
  return {kWorkspaceBytes, [=] {
            Values x = input->Read(), scales;
            const Values gains = weight->Read();
            for (double* row = x.data(); row != x.data() + x.size();
                 row += width) {
              double sum = 0;
              for (int64_t i = 0; i < width; ++i) sum += row[i] * row[i];
              scales.push_back(1 / std::sqrt(sum / width + eps));
              for (int64_t i = 0; i < width; ++i) {
                row[i] *= scales.back() * gains[i];
              }
            }
            out->Write(x);
            inverse_rms->Write(scales);
          }};
}

}  // namespace

// Defines both functions of an operator, from its executor and its parameters.
#define OPERATOR(name, make, ...)                                      \
  int name##GetWorkspaceSize(__VA_ARGS__, uint64_t* bytes,             \
                             aclOpExecutor** executor) {               \
    return Report(                                                     \
        [&] { *bytes = (*executor = Track(make))->workspace_bytes; }); \
  }                                                                    \
  int name(void* workspace, uint64_t bytes, aclOpExecutor* executor,   \
           aclrtStream stream) {                                       \
    return Launch(#name, workspace, bytes, executor, stream);          \
  }

extern "C" {

OPERATOR(aclnnAdd, Arithmetic('+', a, b, 0, alpha->value, out), Tensor a,
         Tensor b, Scalar alpha, Tensor out)
OPERATOR(aclnnAdds, Arithmetic('+', a, nullptr, b->value, alpha->value, out),
         Tensor a, Scalar b, Scalar alpha, Tensor out)
OPERATOR(aclnnSub, Arithmetic('-', a, b, 0, alpha->value, out), Tensor a,
         Tensor b, Scalar alpha, Tensor out)
OPERATOR(aclnnSubs, Arithmetic('-', a, nullptr, b->value, alpha->value, out),
         Tensor a, Scalar b, Scalar alpha, Tensor out)
OPERATOR(aclnnMul, Arithmetic('*', a, b, 0, 1, out), Tensor a, Tensor b,
         Tensor out)
OPERATOR(aclnnMuls, Arithmetic('*', a, nullptr, b->value, 1, out), Tensor a,
         Scalar b, Tensor out)
OPERATOR(aclnnDiv, Arithmetic('/', a, b, 0, 1, out), Tensor a, Tensor b,
         Tensor out)
OPERATOR(aclnnDivs, Arithmetic('/', a, nullptr, b->value, 1, out), Tensor a,
         Scalar b, Tensor out)
OPERATOR(aclnnCast, Cast(input, type, out), Tensor input, aclDataType type,
         Tensor out)
OPERATOR(aclnnInplaceCopy, Copy(input, out), Tensor out, Tensor input)
OPERATOR(aclnnSleep, Sleep(cycles), const aclIntArray* cycles)
OPERATOR(aclnnCat, Cat(list, dim, out), const aclTensorList* list, int64_t dim,
         Tensor out)
OPERATOR(aclnnMatmul, Multiply(0, nullptr, a, b, 0, 1, out, cube_math),
         Tensor a, Tensor b, Tensor out, int8_t cube_math)
OPERATOR(aclnnAddmm,
         Multiply(2, c, a, b, beta->value, alpha->value, out, cube_math),
         Tensor c, Tensor a, Tensor b, Scalar beta, Scalar alpha, Tensor out,
         int8_t cube_math)
OPERATOR(aclnnBaddbmm,
         Multiply(3, c, a, b, beta->value, alpha->value, out, cube_math),
         Tensor c, Tensor a, Tensor b, Scalar beta, Scalar alpha, Tensor out,
         int8_t cube_math)
OPERATOR(aclnnRmsNorm, RmsNorm(input, weight, eps, out, inverse_rms),
         Tensor input, Tensor weight, double eps, Tensor out,
         Tensor inverse_rms)

aclTensor* aclCreateTensor(const int64_t* shape, uint64_t rank,
                           aclDataType type, const int64_t* strides,
                           int64_t offset, aclFormat format,
                           const int64_t* storage_shape, uint64_t storage_rank,
                           void* storage) {
  const int64_t size = Product({storage_shape, storage_shape + storage_rank});
  return Track(aclTensor{Sizes(shape, shape + rank),
                         Sizes(strides, strides + rank), type, format, storage,
                         offset, size});
}

aclScalar* aclCreateScalar(void* value, aclDataType type) {
  return Track(aclScalar{WithElement(type, [&](auto* element) -> double {
    return *static_cast<decltype(element)>(value);
  })});
}

aclIntArray* aclCreateIntArray(const int64_t* values, uint64_t count) {
  return Track(aclIntArray{Sizes(values, values + count)});
}

aclTensorList* aclCreateTensorList(const Tensor* members, uint64_t count) {
  return Track(aclTensorList{{members, members + count}});
}

int aclDestroyTensor(Tensor tensor) { return Destroy(tensor); }
int aclDestroyIntArray(const aclIntArray* array) { return Destroy(array); }
int aclDestroyScalar(Scalar scalar) { return Destroy(scalar); }
int aclSetAclOpExecutorRepeatable(aclOpExecutor* executor) {
  executor->is_repeatable = !refuses_repeats;
  return refuses_repeats ? kInvalidParameter : 0;
}
int aclDestroyAclOpExecutor(aclOpExecutor* executor) {
  if (!executor->is_repeatable) std::abort();  // It is not documented.
  return Destroy(executor);
}
int aclDestroyTensorList(const aclTensorList* list) {
  for (Tensor member : list->members) Destroy(member);
  return Destroy(list);
}

// For the tests.

int LiveObjects() { return live_objects; }

// As CANN does for an operator that copies between devices.
void RefuseRepeats(bool refuses) { refuses_repeats = refuses; }

// Of launches from any thread but the caller's. 0 ends a wait at once.
void SetLaunchDelay(int milliseconds) {
  const std::lock_guard lock(delay_mutex);
  prompt_thread = std::this_thread::get_id();
  delay = std::chrono::milliseconds(milliseconds);
  delay_changed.notify_all();
}

// A line of operator and stream for each launch since the last call.
const char* TakeLaunchLog() {
  static std::string taken;
  const std::lock_guard lock(log_mutex);
  taken = std::move(launch_log);
  launch_log.clear();
  return taken.c_str();
}

}  // extern "C"
