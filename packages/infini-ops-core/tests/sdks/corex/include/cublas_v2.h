// Stands in for CoreX's BLAS, which takes a data type for its sums. The rest of
// its SDK has CUDA's names.

#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <library_types.h>
#include <plain_blas.h>

enum cublasGemmAlgo_t { CUBLAS_GEMM_DEFAULT_TENSOR_OP };

PLAIN_BLAS(cublas, CUBLAS, cuda, cudaDataType, CUDA_R_32F, CUDA_R_16F,
           __nv_bfloat16, cudaDataType, CUDA_R_32F)
