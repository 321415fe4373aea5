// CUDA's built-ins for a host compiler. Each thread of a block is a fiber, and
// blocks run one after another.

#ifndef INFINI_OPS_EMULATOR_DEVICE_H_
#define INFINI_OPS_EMULATOR_DEVICE_H_

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <math.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <numeric>
#include <vector>

// `build.py` rewrites the last two.
#undef __launch_bounds__
#undef __shared__
#undef __grid_constant__
#define __launch_bounds__(...)
#define __CUDACC__
#define __CUDA_ARCH__ EMULATED_ARCH

inline uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

// What has been started and has not yet been waited for.
struct Pending {
  std::deque<std::vector<std::function<void()>>> groups{1};

  void Add(std::function<void()> work) { groups.back().push_back(work); }
  void Commit() { groups.emplace_back(); }
  void Wait(size_t left) {
    for (; groups.size() > left + 1; groups.pop_front()) {
      for (const auto& work : groups.front()) work();
    }
  }
};

struct Thread {
  int lane;
  Pending copies, products;
};

extern Thread* self;
extern char* const dynamic_memory;

void Require(bool condition, const char* problem);
void Trace(const char* event, int detail = 0);
char* Shared(uint32_t address, int bytes);
void WaitWhile(const uint32_t& word, uint32_t value);
void Meet(int barrier, int threads);  // 0 threads are all that remain.
void Pass(int barrier, int threads);

// Every lane's, valid until this warp's next exchange.
inline constexpr int kLaneBytes = 32;
const char* ExchangeBytes(const void* own, int bytes);

template <typename T>
struct Lanes {
  const char* all;
  explicit Lanes(const T& own) : all(ExchangeBytes(&own, sizeof(T))) {
    static_assert(sizeof(T) <= kLaneBytes);
  }
  T operator[](int lane) const {
    T value;
    memcpy(&value, all + (lane & 31) * kLaneBytes, sizeof(T));
    return value;
  }
  template <typename Combine>
  T Fold(Combine combine) const {
    T total = (*this)[0];
    for (int i = 1; i < 32; ++i) total = combine(total, (*this)[i], i);
    return total;
  }
};

template <typename To, typename From>
To BitsAs(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

}  // namespace emulator

inline void __syncthreads() { emulator::Meet(0, 0); }
inline void __syncwarp() { emulator::Lanes{0}; }
inline void __nanosleep(unsigned) {}

template <typename T>
T __shfl_sync(unsigned, T value, int lane) {
  return emulator::Lanes(value)[lane];
}
template <typename T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  return __shfl_sync(~0u, value, emulator::self->lane ^ mask);
}
template <typename T>
T __shfl_up_sync(unsigned, T value, int distance) {
  const int lane = emulator::self->lane;
  return __shfl_sync(~0u, value, lane >= distance ? lane - distance : lane);
}
inline uint32_t __ballot_sync(unsigned, bool vote) {
  return emulator::Lanes<uint32_t>(vote).Fold(
      [](auto all, auto one, int lane) { return all | one << lane; });
}
inline bool __any_sync(unsigned, bool vote) { return __ballot_sync(~0u, vote); }
inline uint32_t __reduce_add_sync(unsigned, uint32_t value) {
  emulator::Trace("sum");
  return emulator::Lanes(value).Fold([](auto a, auto b, int) { return a + b; });
}
inline uint32_t __reduce_max_sync(unsigned, uint32_t value) {
  return emulator::Lanes(value).Fold(
      [](auto a, auto b, int) { return std::max(a, b); });
}

template <typename T, typename U>
T atomicAdd(T* total, U value) {
  emulator::Trace("atomic");
  return (*total += value) - value;
}

template <typename T, typename U>
std::common_type_t<T, U> min(T a, U b) {
  return std::min<std::common_type_t<T, U>>(a, b);
}
template <typename T, typename U>
std::common_type_t<T, U> max(T a, U b) {
  return std::max<std::common_type_t<T, U>>(a, b);
}

inline size_t __cvta_generic_to_shared(const void* pointer) {
  // Only as aligned as CUDA promises.
  return static_cast<const char*>(pointer) - emulator::dynamic_memory + 128;
}
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t picks) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) {
    word |= uint8_t((uint64_t{high} << 32 | low) >> (picks >> 4 * i & 7) * 8)
            << 8 * i;
  }
  return word;
}
inline uint64_t __umul64hi(uint64_t a, uint64_t b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}
inline int __ffs(int word) { return __builtin_ffs(word); }
inline int __popc(uint32_t word) { return __builtin_popcount(word); }
inline int __clz(uint32_t word) { return word ? __builtin_clz(word) : 32; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __expf expf
#define logf(x) (emulator::Trace("log"), logf(x))
#define __float_as_uint emulator::BitsAs<uint32_t, float>
#define __uint_as_float emulator::BitsAs<float, uint32_t>

#include "ptx.h"

#endif  // INFINI_OPS_EMULATOR_DEVICE_H_
