// MACA's names for what the portable kernels use.

#pragma once

#include <maca_bfloat16.h>
#include <maca_fp16.h>
#include <mc_runtime.h>
#include <mcblas/mcblas.h>

#include <cstdint>

#define INFINI_OPS_RUNTIME(name) mc##name
#define INFINI_OPS_BLAS(name) mcblas##name

namespace infini_ops {

using Half = __half;
using Bfloat16 = __maca_bfloat16;

inline constexpr int kWarpSize = 64;

namespace sdk {

inline constexpr char kRuntimeName[] = "MACA", kBlasName[] = "mcBLAS";

#define INFINI_OPS_HAS_SHUFFLE
__device__ inline uint32_t Shuffle(uint32_t word, int lane) {
  return __shfl_sync(~uint64_t{0}, word, lane);
}

inline constexpr auto kBlasSuccess = MCBLAS_STATUS_SUCCESS;
inline constexpr auto kPlain = MCBLAS_OP_N;
inline constexpr auto kTransposed = MCBLAS_OP_T;
inline constexpr auto kFloat32 = MACA_R_32F;
inline constexpr auto kFloat16 = MACA_R_16F;
inline constexpr auto kBfloat16 = MACA_R_16BF;
inline constexpr auto kSumInFloat32 = MCBLAS_COMPUTE_32F;
inline constexpr auto kAlgorithm = MCBLAS_GEMM_DEFAULT;

}  // namespace sdk
}  // namespace infini_ops
