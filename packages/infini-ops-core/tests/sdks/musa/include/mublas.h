// Stands in for muBLAS.

#pragma once

#include <musa_bf16.h>
#include <musa_fp16.h>
#include <musa_runtime.h>
#include <plain_blas.h>

enum musaDataType_t { MUSA_R_32F, MUSA_R_16F, MUSA_R_16BF };
enum mublasComputeType_t { MUBLAS_COMPUTE_32F };
enum mublasGemmAlgo_t { MUBLAS_GEMM_DEFAULT };

PLAIN_BLAS(mublas, MUBLAS, musa, musaDataType_t, MUSA_R_32F, MUSA_R_16F,
           __mt_bfloat16, mublasComputeType_t, MUBLAS_COMPUTE_32F)
