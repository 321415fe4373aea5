// Stands in for MUSA's runtime, on CUDA's.

#pragma once

#include <cuda_runtime.h>

using musaError_t = cudaError_t;
using musaStream_t = cudaStream_t;

#define musaSuccess cudaSuccess
#define musaGetDevice cudaGetDevice
#define musaSetDevice cudaSetDevice
#define musaGetErrorString cudaGetErrorString
#define musaGetLastError cudaGetLastError
#define musaLaunchKernel cudaLaunchKernel
