// Stands in for mcBLAS.

#pragma once

#include <maca_bfloat16.h>
#include <maca_fp16.h>
#include <mc_runtime.h>
#include <plain_blas.h>

enum macaDataType_t { MACA_R_32F, MACA_R_16F, MACA_R_16BF };
enum mcblasComputeType_t { MCBLAS_COMPUTE_32F };
enum mcblasGemmAlgo_t { MCBLAS_GEMM_DEFAULT };

PLAIN_BLAS(mcblas, MCBLAS, mc, macaDataType_t, MACA_R_32F, MACA_R_16F,
           __maca_bfloat16, mcblasComputeType_t, MCBLAS_COMPUTE_32F)
