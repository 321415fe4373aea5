// Copies of rows, each from an address of its own, to shared memory.

#ifndef INFINI_OPS_NVIDIA_ROW_COPY_CUH_
#define INFINI_OPS_NVIDIA_ROW_COPY_CUH_

#include "fp8.cuh"
#include "instructions.cuh"

namespace infini_ops {

// A matrix in shared memory is panels 128 bytes wide. In a panel, the 16-byte
// pack `i` of row `r` is at place `i ^ (r % 8)`, which spreads columns over the
// banks.
inline constexpr int kPanelRowBytes = 128;

// Hopper's products read that layout, if panels start on multiples of this.
inline constexpr int kSwizzleBytes = 8 * kPanelRowBytes;

__host__ __device__ constexpr int PanelsOf(int row_bytes) {
  return (row_bytes + kPanelRowBytes - 1) / kPanelRowBytes;
}

template <int kRows>
__device__ uint32_t PackOffset(int row, int pack) {
  return (pack / 8 * kRows + row) * kPanelRowBytes + ((pack ^ row) & 7) * 16;
}

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Rows that no other block wants leave L2 first.
enum class Reuse { kNone, kLikely };

// Zeros if `wanted` is 0.
template <Reuse kReuse>
__device__ void CopyPackIf(uint64_t wanted, uint32_t target, uint64_t source) {
#define INFINI_OPS_COPY(setup, hint, policy)                                  \
  asm volatile("{.reg .pred is_zero; setp.eq.b64 is_zero, %2, 0;\n" setup     \
               "cp.async.cg.shared.global" hint                               \
               ".L2::128B [%0], [%1], 16, is_zero" policy ";}" ::"r"(target), \
               "l"(source), "l"(wanted)                                       \
               : "memory")
  if constexpr (kReuse == Reuse::kNone) {
    INFINI_OPS_COPY(
        ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, "
        "1.0;\n",
        ".L2::cache_hint", ", policy");
  } else {
    INFINI_OPS_COPY("", "", "");
  }
#undef INFINI_OPS_COPY
}

template <Reuse kReuse>
__device__ void CopyPack(uint32_t target, uint64_t row, int offset) {
  CopyPackIf<kReuse>(row, target, row + offset);
}

// A warp copies `kCount` rows of the matrix of `kRows` at `target`, from row
// `first` on. Lane `i` gives the address of its row `i`, or null for zeros.
// Zeros also follow the `bytes` of each.
template <int kCount, int kRows, int kRowBytes, Reuse kReuse>
__device__ void CopyRows(uint32_t target, int first, const char* own_row,
                         int bytes) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const uint64_t source =
        __shfl_sync(~0u, reinterpret_cast<uint64_t>(own_row), i + lane / 8);
#pragma unroll
    for (int panel = 0; panel < PanelsOf(kRowBytes); ++panel) {
      const int offset = lane % 8 * 16 + panel * kPanelRowBytes;
      CopyPackIf<kReuse>(source != 0 && offset < bytes,
                         target +
                             PackOffset<kRows>(first + i + lane / 8, lane % 8) +
                             panel * kRows * kPanelRowBytes,
                         source + offset);
    }
  }
}

// The same for rows of fp8, which pass through registers to become `T`.
template <int kCount, int kRows, int kRowBytes, typename T>
__device__ void WidenRows(uint32_t target, int first, const char* own_row,
                          int bytes, bool is_e5m2) {
  constexpr int kEach = kRowBytes / 32, kLoads = kCount * kEach, kInFlight = 4;
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
  for (int start = 0; start < kLoads; start += kInFlight * kWarpSize) {
    uint4 loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int load = start + i * kWarpSize + lane, offset = load % kEach * 16;
      const auto* source = reinterpret_cast<const char*>(
          __shfl_sync(~0u, reinterpret_cast<uint64_t>(own_row), load / kEach));
      loaded[i] = LoadCached(source + offset,
                             source && offset < bytes && load < kLoads);
    }
#pragma unroll
    for (int i = 0; i < 2 * kInFlight; ++i) {
      const int load = start + i / 2 * kWarpSize + lane;
      const auto widen = [&](uint32_t word) {
        return is_e5m2 ? Widen<T, true>(word) : Widen<T, false>(word);
      };
      const uint4& words = loaded[i / 2];
      const uint2 low = widen(i % 2 ? words.z : words.x),
                  high = widen(i % 2 ? words.w : words.y);
      const uint32_t place =
          target +
          PackOffset<kRows>(first + load / kEach, load % kEach * 2 + i % 2);
      if (load >= kLoads) continue;
      asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(place),
                   "r"(low.x), "r"(low.y), "r"(high.x), "r"(high.y)
                   : "memory");
    }
  }
}

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_ROW_COPY_CUH_
