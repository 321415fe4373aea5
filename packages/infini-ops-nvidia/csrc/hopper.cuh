// Hopper's asynchronous matrix products and copies, as the PTX manual gives
// them.

#ifndef INFINI_OPS_NVIDIA_HOPPER_CUH_
#define INFINI_OPS_NVIDIA_HOPPER_CUH_

#include "barrier.cuh"
#include "driver.h"

namespace infini_ops {

// `panel_bytes` counts only for an operand whose terms run down the rows.
__device__ inline uint64_t Describe(uint32_t address,
                                    uint32_t panel_bytes = 16) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return kSwizzle128 | uint64_t{kSwizzleBytes >> 4} << 32 |
         (panel_bytes >> 4) << 16 | (address & 0x3FFFF) >> 4;
}

__device__ inline uint64_t Advance(uint64_t descriptor, uint32_t bytes) {
  return (descriptor >> 32 << 32) | (uint32_t(descriptor) + (bytes >> 4));
}

// The box of `DescribeBoxes` that starts `at` these indices.
__device__ inline void CopyBox(uint32_t target, const CUtensorMap& boxes,
                               int4 at, Barrier& landed, Reuse reuse) {
  uint64_t policy;
  if (reuse == Reuse::kNone) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::"
      "bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(target),
      "l"(reinterpret_cast<uint64_t>(&boxes)), "r"(at.x), "r"(at.y), "r"(at.z),
      "r"(at.w), "r"(SharedAddress(&landed)), "l"(policy)
      : "memory");
}

// Brings such a box into L2.
__device__ inline void PrefetchBox(const CUtensorMap& boxes, int4 at) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::
          "l"(reinterpret_cast<uint64_t>(&boxes)),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w));
}

// Between ordinary writes to shared memory and the products that read them.
__device__ inline void FenceForProducts() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void BeginProducts() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ inline void CommitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Until at most `kPending` committed groups remain.
template <int kPending>
__device__ void WaitForProducts() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of these across this point.
template <int kCount>
__device__ void Pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

// clang-format off
#define INFINI_OPS_4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define INFINI_OPS_16(d, i) INFINI_OPS_4(d, i), INFINI_OPS_4(d, i + 4), INFINI_OPS_4(d, i + 8), INFINI_OPS_4(d, i + 12)
#define INFINI_OPS_SUMS_16(d) INFINI_OPS_4(d, 0), INFINI_OPS_4(d, 4)
#define INFINI_OPS_SUMS_32(d) INFINI_OPS_16(d, 0)
#define INFINI_OPS_SUMS_64(d) INFINI_OPS_16(d, 0), INFINI_OPS_16(d, 16)
#define INFINI_OPS_SUMS_128(d) INFINI_OPS_SUMS_64(d), INFINI_OPS_16(d, 32), INFINI_OPS_16(d, 48)
#define INFINI_OPS_LIST_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define INFINI_OPS_LIST_32 INFINI_OPS_LIST_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define INFINI_OPS_LIST_64 INFINI_OPS_LIST_32 ", " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define INFINI_OPS_LIST_128 INFINI_OPS_LIST_64 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define INFINI_OPS_WGMMA_AS(type, n, operands, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
               " {" INFINI_OPS_LIST_##n "}, " operands ";" : INFINI_OPS_SUMS_##n(sums) : __VA_ARGS__)
#define INFINI_OPS_WGMMA(...) \
  if constexpr (std::is_same_v<T, __half>) { INFINI_OPS_WGMMA_AS("f16", __VA_ARGS__); } \
  else { INFINI_OPS_WGMMA_AS("bf16", __VA_ARGS__); }
// clang-format on

// `sums[64, kColumns] (+)= a[64, 16] @ b[kColumns, 16].T` over a warpgroup.
// Each warp has 16 rows, as a run of the tiles of `MultiplyAdd`.
template <typename T, int kColumns, bool kAdds>
__device__ void MultiplyTransposedAsync(float* sums, uint64_t a, uint64_t b) {
  if constexpr (kColumns == 32) {
    INFINI_OPS_WGMMA(32, "%16, %17, %18, 1, 1, 0, 0", "l"(a), "l"(b),
                     "n"(int{kAdds}))
  } else if constexpr (kColumns == 64) {
    INFINI_OPS_WGMMA(64, "%32, %33, %34, 1, 1, 0, 0", "l"(a), "l"(b),
                     "n"(int{kAdds}))
  } else {
    INFINI_OPS_WGMMA(128, "%64, %65, %66, 1, 1, 0, 0", "l"(a), "l"(b),
                     "n"(int{kAdds}))
  }
}

// The same, with `a` in registers.
template <typename T, int kColumns, bool kAdds>
__device__ void MultiplyTransposedAsync(float* sums, const uint32_t* a,
                                        uint64_t b) {
#define INFINI_OPS_FACTORS \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdds})
  if constexpr (kColumns == 16) {
    INFINI_OPS_WGMMA(16, "{%8, %9, %10, %11}, %12, %13, 1, 1, 0",
                     INFINI_OPS_FACTORS)
  } else if constexpr (kColumns == 32) {
    INFINI_OPS_WGMMA(32, "{%16, %17, %18, %19}, %20, %21, 1, 1, 0",
                     INFINI_OPS_FACTORS)
  } else {
    INFINI_OPS_WGMMA(64, "{%32, %33, %34, %35}, %36, %37, 1, 1, 0",
                     INFINI_OPS_FACTORS)
  }
#undef INFINI_OPS_FACTORS
}

// `sums[64, kColumns] += a[64, 16] @ b[16, kColumns]`, with `a` in registers.
template <typename T, int kColumns>
__device__ void MultiplyAddAsync(float* sums, const uint32_t* a, uint64_t b) {
  if constexpr (kColumns == 64) {
    INFINI_OPS_WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", "r"(a[0]),
                     "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
  } else {
    INFINI_OPS_WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", "r"(a[0]),
                     "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
  }
}

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_HOPPER_CUH_
