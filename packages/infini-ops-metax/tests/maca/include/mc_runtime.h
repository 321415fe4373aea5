// Stands in for MACA's runtime, on CUDA's, with warps of 64 threads.

#pragma once

#include <cuda_runtime.h>

#include <cstdint>

using mcError_t = cudaError_t;
using mcStream_t = cudaStream_t;

#define mcSuccess cudaSuccess
#define mcGetDevice cudaGetDevice
#define mcSetDevice cudaSetDevice
#define mcGetErrorString cudaGetErrorString
#define mcGetLastError cudaGetLastError
#define mcLaunchKernel cudaLaunchKernel

// Through shared memory, so the whole block must call it.
__device__ inline uint32_t __shfl_sync(uint64_t, uint32_t word, int lane) {
  __shared__ uint32_t words[1024];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  __syncthreads();
  words[thread] = word;
  __syncthreads();
  return words[thread / 64 * 64 + lane % 64];
}
