// What the portable kernels need to know of MACA.

#ifndef INFINI_OPS_METAX_PLATFORM_H_
#define INFINI_OPS_METAX_PLATFORM_H_

#include <maca_bfloat16.h>
#include <maca_fp16.h>
#include <mc_runtime.h>

#include <cstdint>
#include <limits>
#include <string>

#include "kernel.h"

#define INFINI_OPS_COMPILES_KERNELS
#ifndef __grid_constant__
#define __grid_constant__
#endif

namespace infini_ops {

using Half = __half;
using Bfloat16 = __maca_bfloat16;

inline constexpr int kWarpSize = 64;
inline constexpr int kMaxThreads = 256;

__device__ inline float Exp2(float x) { return exp2f(x); }

__device__ inline uint32_t ShuffleXor(uint32_t word, int mask) {
  return __shfl_xor_sync(~uint64_t{0}, word, mask);
}

__device__ inline uint32_t FromFirstLane(uint32_t word) {
  return __shfl_sync(~uint64_t{0}, word, 0);
}

// No kernel starts before the last has ended.
__device__ inline void FollowPreviousKernel() {}
__device__ inline int64_t Settled(int64_t value) { return value; }

inline void Check(mcError_t result, const char* action) {
  if (result == mcSuccess) return;
  throw Error(INFINI_OPS_FAILED, std::string("MACA could not ") + action +
                                     ": " + mcGetErrorString(result));
}

struct DeviceFacts {
  int multiprocessors;

  bool has_clusters() const { return false; }
};

struct LaunchOptions {
  int shared_bytes = 0;
  int cluster_blocks = 1;
  bool starts_early = false;
};

inline constexpr LaunchOptions kStartsEarly{0, 1, true};

// A `__global__` function with one parameter.
class Launcher {
 public:
  Launcher() = default;
  Launcher(const void* symbol, int64_t blocks, int threads_x, int threads_y = 1,
           LaunchOptions options = {})
      : symbol_(symbol),
        blocks_(blocks),
        threads_(threads_x, threads_y),
        shared_bytes_(options.shared_bytes) {
    // No limit for MACA's grids was found, so their threads are kept to 32
    // bits.
    if (blocks >
        std::numeric_limits<uint32_t>::max() / (threads_x * threads_y)) {
      Decline("the tensor needs more threads than one launch can have");
    }
  }

  void operator()(void* parameter, void* stream) const {
    if (blocks_ == 0) return;
    Check(mcLaunchKernel(symbol_, dim3(blocks_), threads_, &parameter,
                         shared_bytes_, static_cast<mcStream_t>(stream)),
          "launch the kernel");
  }

 private:
  const void* symbol_ = nullptr;
  unsigned blocks_ = 0;
  dim3 threads_;
  int shared_bytes_ = 0;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_METAX_PLATFORM_H_
