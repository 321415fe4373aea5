// The threads that share a row: part of a block, a block, or a cluster of them.

#ifndef INFINI_OPS_PORTABLE_ROW_TEAM_CUH_
#define INFINI_OPS_PORTABLE_ROW_TEAM_CUH_

#include <algorithm>

#include "formulas.cuh"
#include "platform.h"
#include "view.h"

#ifdef INFINI_OPS_HAS_CLUSTERS
#include <cooperative_groups.h>
#endif

namespace infini_ops {

inline constexpr int kMaxClusterBlocks = 8;

// Kernels count a row's elements in 32 bits.
inline constexpr int64_t kMaxWidth = 1 << 30;

// All three are powers of two.
struct RowTeam {
  int threads = 1;  // `blockDim.x`
  int rows_per_block = 1;
  int blocks = 1;

  // As near to `wanted` threads as the limits allow. A cluster has one row.
  static RowTeam Of(int64_t wanted, int max_threads, int max_blocks) {
    constexpr int kMinBlockThreads = 128;
    RowTeam team;
    while (team.threads < std::min<int64_t>(wanted, max_threads))
      team.threads *= 2;
    while (team.blocks < max_blocks && team.threads * team.blocks < wanted)
      team.blocks *= 2;
    if (team.blocks == 1)
      team.rows_per_block = std::max(1, kMinBlockThreads / team.threads);
    return team;
  }

  static int MaxBlocks(const DeviceFacts& device) {
    return device.has_clusters() ? kMaxClusterBlocks : 1;
  }

  // For a kernel that holds no row: clusters only while the GPU has room.
  static int BlocksToFill(const DeviceFacts& device, int64_t rows) {
    int blocks = MaxBlocks(device);
    while (blocks > 1 && rows * blocks > 2 * device.multiprocessors)
      blocks /= 2;
    return blocks;
  }

  Launcher Launch(const void* symbol, int64_t rows,
                  bool starts_early = false) const {
    return Launcher(symbol, CeilDiv(rows, rows_per_block) * blocks, threads,
                    rows_per_block, {0, blocks, starts_early});
  }

  __device__ uint64_t row() const {
    return uint64_t{blockIdx.x >> (__ffs(blocks) - 1)} * blockDim.y +
           threadIdx.y;
  }
  __device__ int member() const {
    return (blockIdx.x & (blocks - 1)) * blockDim.x + threadIdx.x;
  }
  __device__ int size() const { return blocks * blockDim.x; }

  // A barrier for the whole block, and its cluster.
  __device__ void Sync() const {
#ifdef INFINI_OPS_HAS_CLUSTERS
    if (blocks > 1) return cooperative_groups::this_cluster().sync();
#endif
    __syncthreads();
  }

  // A shared variable as another block of the team has it.
  template <typename T>
  __device__ const T& InBlock(T& shared, int block) const {
#ifdef INFINI_OPS_HAS_CLUSTERS
    if (blocks > 1)
      return *cooperative_groups::this_cluster().map_shared_rank(&shared,
                                                                 block);
#endif
    return shared;
  }
};

template <typename T, typename Combine>
__device__ T ReduceLanes(T value, int lanes, Combine combine) {
#pragma unroll
  for (int mask = kWarpSize / 2; mask > 0; mask /= 2) {
    if (mask >= lanes) continue;
    uint32_t words[sizeof(T) / 4];
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (uint32_t& word : words) word = ShuffleXor(word, mask);
    T other;
    memcpy(&other, words, sizeof(T));
    value = combine(value, other);
  }
  return value;
}

// Over the row's threads in this block, all of which get the result. A second
// call needs a barrier before it.
template <typename T, typename Combine>
__device__ T ReduceInBlock(T value, Combine combine) {
  __shared__ T partial[kMaxThreads / kWarpSize];
  value = ReduceLanes(value, min(blockDim.x, kWarpSize), combine);
  if (blockDim.x <= kWarpSize) return value;
  const int warps = blockDim.x / kWarpSize;
  T* row = partial + threadIdx.y * warps;
  if (threadIdx.x % kWarpSize == 0) row[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return ReduceLanes(row[threadIdx.x & (warps - 1)], warps, combine);
}

// The same over the whole team.
template <typename T, typename Combine>
__device__ T Reduce(const RowTeam& team, T value, Combine combine) {
  __shared__ T of_block;
  value = ReduceInBlock(value, combine);
  if (team.blocks == 1) return value;
  if (threadIdx.x == 0) of_block = value;
  team.Sync();
  const int lane = threadIdx.x % kWarpSize;
  if (lane < team.blocks) value = team.InBlock(of_block, lane);
  team.Sync();  // No block may exit while another reads from it.
  uint32_t words[sizeof(T) / 4];
  value = ReduceLanes(value, team.blocks, combine);
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (uint32_t& word : words) word = FromFirstLane(word);
  memcpy(&value, words, sizeof(T));
  return value;
}

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};

// A value and its index, as an integer that is highest for the first maximum.
// NaN is above everything, and 0 is below.
struct Ranked {
  uint64_t bits;

  // Unsigned integers that are ordered as the floats are.
  __device__ static uint32_t OrderOf(float value) {
    const uint32_t raw = __float_as_uint(value + 0.0f);  // No -0, and one NaN.
    return raw ^ (static_cast<int32_t>(raw) >> 31 | 0x80000000u);
  }

  __device__ static float ValueOf(uint32_t order) {
    return __uint_as_float(order >> 31 ? order ^ 0x80000000u : ~order);
  }

  __device__ static Ranked Of(float value, uint32_t index) {
    return {uint64_t{OrderOf(value)} << 32 | ~index};
  }

  __device__ float value() const { return ValueOf(bits >> 32); }
  __device__ uint32_t index() const { return ~static_cast<uint32_t>(bits); }
};

struct Highest {
  __device__ Ranked operator()(Ranked a, Ranked b) const {
    return a.bits > b.bits ? a : b;
  }
};

}  // namespace infini_ops

#endif  // INFINI_OPS_PORTABLE_ROW_TEAM_CUH_
