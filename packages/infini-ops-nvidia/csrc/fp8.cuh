// Conversions from and to the two formats of an fp8 cache.

#ifndef INFINI_OPS_NVIDIA_FP8_CUH_
#define INFINI_OPS_NVIDIA_FP8_CUH_

#include <cuda_fp8.h>

#include "instructions.cuh"

namespace infini_ops {

// Four elements as two pairs of `T`, which holds each of them exactly.
template <typename T, bool kIsE5m2>
__device__ uint2 Widen(uint32_t bytes) {
  const auto pair = [](uint16_t two) {
    const __half2_raw halves =
        __nv_cvt_fp8x2_to_halfraw2(two, kIsE5m2 ? __NV_E5M2 : __NV_E4M3);
    if constexpr (std::is_same_v<T, __half>) {
      return halves.x | uint32_t{halves.y} << 16;
    } else {
      const float2 wide = __half22float2(halves);
      return RoundPair<T>(wide.x, wide.y);
    }
  };
  return {pair(bytes), pair(bytes >> 16)};
}

// Saturates.
__device__ inline uint8_t Quantize(float value, float scale, bool is_e5m2) {
  return __nv_cvt_float_to_fp8(value / scale, __NV_SATFINITE,
                               is_e5m2 ? __NV_E5M2 : __NV_E4M3);
}

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_FP8_CUH_
