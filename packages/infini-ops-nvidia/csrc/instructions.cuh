// Single instructions that several kernels use.

#ifndef INFINI_OPS_NVIDIA_INSTRUCTIONS_CUH_
#define INFINI_OPS_NVIDIA_INSTRUCTIONS_CUH_

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "formulas.cuh"

namespace infini_ops {

template <typename T>
__device__ uint32_t RoundPair(float low, float high) {
  uint32_t bits;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

// For data that is read once, and so should not evict any from L1. Zeros
// unless `wanted`.
__device__ inline uint4 LoadOnce(const char* address, bool wanted = true) {
  uint4 words{};
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0;\n"
      "@p ld.global.nc.L1::no_allocate.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
      : "l"(address), "r"(int{wanted}));
  return words;
}

__device__ inline uint4 LoadCached(const char* address, bool wanted) {
  return wanted ? *reinterpret_cast<const uint4*>(address) : uint4{};
}

// `sums[16, 8] += a[16, 16] @ b[16, 8]` over a warp. With `g = lane / 4` and
// `t = lane % 4 * 2`, a lane holds pairs that start at:
//   a: [g, t], [g + 8, t], [g, t + 8], [g + 8, t + 8]
//   b: [t, g], [t + 8, g]
//   sums: [g, t], [g + 8, t]
template <typename T>
__device__ void MultiplyAdd(float (&sums)[4], uint4 a, uint2 b) {
#define INFINI_OPS_MMA(type)                                            \
  asm volatile(                                                         \
      "mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (std::is_same_v<T, __half>) {
    INFINI_OPS_MMA("f16");
  } else {
    INFINI_OPS_MMA("bf16");
  }
#undef INFINI_OPS_MMA
}

// The same over 32 terms. Their order is free, so a lane takes 8 neighbours of
// rows `g` and `g + 8` and of column `g`, as it loaded them.
template <typename T>
__device__ void MultiplyAddPacks(float (&sums)[4], uint4 upper, uint4 lower,
                                 uint4 b) {
  MultiplyAdd<T>(sums, {upper.x, lower.x, upper.y, lower.y}, {b.x, b.y});
  MultiplyAdd<T>(sums, {upper.z, lower.z, upper.w, lower.w}, {b.z, b.w});
}

// Four 8 by 8 matrices in shared memory. Each lane gives the address of a row.
template <bool kTransposed>
__device__ uint4 LoadTile(uint32_t address) {
  uint4 tile;
#define INFINI_OPS_LOAD(suffix)                                         \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix                   \
               ".shared.b16 {%0, %1, %2, %3}, [%4];"                    \
               : "=r"(tile.x), "=r"(tile.y), "=r"(tile.z), "=r"(tile.w) \
               : "r"(address)                                           \
               : "memory")
  if constexpr (kTransposed) {
    INFINI_OPS_LOAD(".trans");
  } else {
    INFINI_OPS_LOAD("");
  }
#undef INFINI_OPS_LOAD
  return tile;
}

// An `a` from a matrix that is stored the other way. Each word is one term of
// two neighbouring rows, which stand for rows `g` and `g + 8`.
__device__ inline uint4 FromTerms(uint32_t first, uint32_t second,
                                  uint32_t third, uint32_t fourth) {
  return {
      __byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632),
      __byte_perm(third, fourth, 0x5410), __byte_perm(third, fourth, 0x7632)};
}

// Both are multiples of 16. L2 is coherent, so this may precede
// `WaitForPreviousKernel`.
__device__ inline void PrefetchToL2(const char* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address),
               "r"(bytes));
#endif
}

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_INSTRUCTIONS_CUH_
