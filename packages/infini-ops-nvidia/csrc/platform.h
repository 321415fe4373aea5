// What the portable kernels need to know of CUDA.

#ifndef INFINI_OPS_NVIDIA_PLATFORM_H_
#define INFINI_OPS_NVIDIA_PLATFORM_H_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "driver.h"

#ifdef __CUDACC__
#define INFINI_OPS_COMPILES_KERNELS
#endif
#if __CUDA_ARCH__ >= 900
#define INFINI_OPS_HAS_CLUSTERS
#endif

namespace infini_ops {

using Half = __half;
using Bfloat16 = __nv_bfloat16;

inline constexpr int kWarpSize = 32;
inline constexpr int kMaxThreads = 1024;

#ifdef INFINI_OPS_COMPILES_KERNELS
// Within 2 units in the last place; subnormal results are 0.
__device__ inline float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline uint32_t ShuffleXor(uint32_t word, int mask) {
  return __shfl_xor_sync(~0u, word, mask);
}

__device__ inline uint32_t FromFirstLane(uint32_t word) {
  return __shfl_sync(~0u, word, 0);
}

// See `LaunchOptions::starts_early`.
__device__ inline void WaitForPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void LetNextKernelStart() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// In the other order, a graph's kernels would all start at once, crowd onto the
// few multiprocessors that had room, and take up to twice as long.
__device__ inline void FollowPreviousKernel() {
  WaitForPreviousKernel();
  LetNextKernelStart();
}

// Keeps the work on `value` from sinking below such a wait.
__device__ inline int64_t Settled(int64_t value) {
  asm volatile("" : "+l"(value));
  return value;
}
#endif

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_PLATFORM_H_
