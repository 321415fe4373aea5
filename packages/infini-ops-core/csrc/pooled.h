// Allocation from Python's small-object pools, for what a plan keeps. In
// `malloc`'s heap those long-lived scraps settle between freed CPU tensors and
// stop them merging, which costs far more memory than the plans. Needs the GIL.

#ifndef INFINI_OPS_POOLED_H_
#define INFINI_OPS_POOLED_H_

#include <new>
#include <vector>

#include "python.h"

namespace infini_ops {

template <typename T>
struct Pooled {
  using value_type = T;

  Pooled() = default;
  template <typename U>
  Pooled(const Pooled<U>&) {}

  T* allocate(size_t count) {
    void* memory = PyObject_Malloc(count * sizeof(T));
    if (memory == nullptr) throw std::bad_alloc();
    return static_cast<T*>(memory);
  }
  void deallocate(T* memory, size_t) { PyObject_Free(memory); }

  friend bool operator==(Pooled, Pooled) { return true; }
  friend bool operator!=(Pooled, Pooled) { return false; }
};

template <typename T>
using PooledVector = std::vector<T, Pooled<T>>;

}  // namespace infini_ops

#endif  // INFINI_OPS_POOLED_H_
