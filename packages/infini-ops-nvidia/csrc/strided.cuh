// A tensor of floats in any layout, as a kernel reads it an element at a time.

#ifndef INFINI_OPS_NVIDIA_STRIDED_CUH_
#define INFINI_OPS_NVIDIA_STRIDED_CUH_

#include "kernel.h"
#include "platform.h"
#include "view.h"

namespace infini_ops {

template <int kRank>
struct Strided {
  char* data;  // Set for each launch; null if the argument is no tensor.
  int64_t steps[kRank];
  FloatType type;

  static Strided Of(const InfiniOpsValue& value) {
    Strided tensor{};
    if (!IsTensor(value)) return tensor;
    const View view = View::Of(value);
    for (int i = 0; i < kRank; ++i) tensor.steps[i] = view.step(i);
    tensor.type = view.float_type();
    return tensor;
  }

  template <typename T, typename... Index>
  __device__ T& At(Index... indices) const {
    static_assert(sizeof...(Index) == kRank);
    char* address = data;
    int dim = 0;
    ((address += indices * steps[dim++]), ...);
    return *reinterpret_cast<T*>(address);
  }

  template <typename T>
  __device__ T& Beside(int index, int64_t bytes) const {
    return *reinterpret_cast<T*>(&At<char>(index) + bytes);
  }

  // The line from that element on. The compiler may not put the work of finding
  // it off, or repeat it.
  template <int kDim, typename... Index>
  __device__ Strided<1> Along(Index... indices) const {
    return {data + Settled(&At<char>(indices...) - data), {steps[kDim]}, type};
  }

  // For one of any float type. `Value` is apart, so that no load waits for the
  // one before it.
  template <typename... Index>
  __device__ uint32_t Bits(Index... indices) const {
    uint32_t bits = 0;
    const bool is_wide = type == FloatType::kFloat32;
    if (data && is_wide) bits = At<uint32_t>(indices...);
    if (data && !is_wide) bits = At<uint16_t>(indices...);
    return bits;
  }

  __device__ float Value(uint32_t bits) const {
    return type == FloatType::kFloat16
               ? __half2float(__half_raw{uint16_t(bits)})
               : __uint_as_float(type == FloatType::kFloat32 ? bits
                                                             : bits << 16);
  }

  // L2 is coherent, so this may precede `WaitForPreviousKernel`.
  template <typename... Index>
  __device__ void Prefetch(Index... indices) const {
    if (data)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(&At<char>(indices...)));
  }
};

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_STRIDED_CUH_
