// Stands in for hipBLAS, which Debian lacks.

#pragma once

#include <hip/hip_bfloat16.h>
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>

#include "../../../common/plain_blas.h"

enum hipblasDatatype_t { HIPBLAS_R_32F, HIPBLAS_R_16F, HIPBLAS_R_16B };
enum hipblasGemmAlgo_t { HIPBLAS_GEMM_DEFAULT };

PLAIN_BLAS(hipblas, HIPBLAS, hip, hipblasDatatype_t, HIPBLAS_R_32F,
           HIPBLAS_R_16F, hip_bfloat16, hipblasDatatype_t, HIPBLAS_R_32F)
