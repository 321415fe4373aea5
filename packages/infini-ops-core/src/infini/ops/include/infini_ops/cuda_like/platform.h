// What the portable kernels need to know of a runtime that follows CUDA's. The
// vendor's `sdk.h` has its names; `infini-ops new-backend --toolchain` writes
// one.

#ifndef INFINI_OPS_CUDA_LIKE_PLATFORM_H_
#define INFINI_OPS_CUDA_LIKE_PLATFORM_H_

#include <cstdint>
#include <limits>
#include <string>

#include "kernel.h"
#include "launch_options.h"
#include "sdk.h"

#define INFINI_OPS_COMPILES_KERNELS
#ifndef __grid_constant__
#define __grid_constant__
#endif

namespace infini_ops {

using Stream = INFINI_OPS_RUNTIME(Stream_t);

inline constexpr int kMaxThreads = 256;

__device__ inline float Exp2(float x) { return exp2f(x); }

__device__ inline int ThreadInBlock() {
  return threadIdx.y * blockDim.x + threadIdx.x;
}

#ifdef INFINI_OPS_HAS_SHUFFLE
using sdk::Shuffle;
#else
// Through shared memory, so the whole block must call it.
__device__ inline uint32_t Shuffle(uint32_t word, int lane) {
  __shared__ uint32_t words[kMaxThreads];
  const int thread = ThreadInBlock();
  __syncthreads();
  words[thread] = word;
  __syncthreads();
  return words[thread - thread % kWarpSize + lane];
}
#endif

__device__ inline uint32_t ShuffleXor(uint32_t word, int mask) {
  return Shuffle(word, (ThreadInBlock() % kWarpSize) ^ mask);
}

__device__ inline uint32_t FromFirstLane(uint32_t word) {
  return Shuffle(word, 0);
}

// No kernel starts before the last has ended.
__device__ inline void FollowPreviousKernel() {}
__device__ inline int64_t Settled(int64_t value) { return value; }

inline void Check(INFINI_OPS_RUNTIME(Error_t) result, const char* action) {
  if (result == INFINI_OPS_RUNTIME(Success)) return;
  throw Error(INFINI_OPS_FAILED,
              std::string(sdk::kRuntimeName) + " could not " + action + ": " +
                  INFINI_OPS_RUNTIME(GetErrorString)(result));
}

struct DeviceFacts {
  int multiprocessors;

  bool has_clusters() const { return false; }
};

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
    // HIP counts a grid's threads in 32 bits, and no other limit was found.
    if (blocks >
        std::numeric_limits<uint32_t>::max() / (threads_x * threads_y)) {
      Decline("the tensor needs more threads than one launch can have");
    }
  }

  void operator()(void* parameter, void* stream) const {
    if (blocks_ == 0) return;
    Check(INFINI_OPS_RUNTIME(LaunchKernel)(symbol_, dim3(blocks_), threads_,
                                           &parameter, shared_bytes_,
                                           static_cast<Stream>(stream)),
          "launch the kernel");
  }

 private:
  const void* symbol_ = nullptr;
  unsigned blocks_ = 0;
  dim3 threads_;
  int shared_bytes_ = 0;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_CUDA_LIKE_PLATFORM_H_
