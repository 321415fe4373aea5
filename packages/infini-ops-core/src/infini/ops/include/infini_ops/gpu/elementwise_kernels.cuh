// The engine's two kernels. A formula is a struct with `kInputs` and `Apply`.

#ifndef INFINI_OPS_PORTABLE_ELEMENTWISE_KERNELS_CUH_
#define INFINI_OPS_PORTABLE_ELEMENTWISE_KERNELS_CUH_

#include <algorithm>

#include "elementwise.h"
#include "pack.cuh"

namespace infini_ops {

// An element type chosen at run time, by `Operand::type`.
struct AnyFloat {
  float value;
};

// Floats are computed in fp32; integer types stand for bits that are only
// moved.
template <typename T>
using Computed = std::conditional_t<std::is_integral_v<T>, T, float>;

template <typename T>
using Held = std::conditional_t<std::is_same_v<T, AnyFloat>, float, T>;

// Reads the first `valid` elements of a pack; the rest are unspecified.
template <typename T, int kCount>
__device__ Pack<Held<T>, kCount> Load(const Operand& operand, int64_t offset,
                                      int valid) {
  Pack<Held<T>, kCount> pack{};
  if constexpr (std::is_same_v<T, AnyFloat>) {
    const auto widen = [&](auto narrow) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) pack.Set(i, float(narrow.Get(i)));
    };
    if (operand.type == FloatType::kFloat16) {
      widen(Load<Half, kCount>(operand, offset, valid));
    } else if (operand.type == FloatType::kBfloat16) {
      widen(Load<Bfloat16, kCount>(operand, offset, valid));
    } else {
      pack = Load<float, kCount>(operand, offset, valid);
    }
  } else if constexpr (kCount == 1) {
    pack = *reinterpret_cast<const Pack<T, 1>*>(operand.data + offset);
  } else {
    const char* address = operand.data + offset;
    if (operand.vectorized && valid == kCount) {
      return *reinterpret_cast<const Pack<T, kCount>*>(address);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < valid) pack.Set(i, *reinterpret_cast<const T*>(address));
      address += operand.step;
    }
  }
  return pack;
}

// Kernels with `kCount > 1` are chosen only for a vectorized output.
template <typename T, int kCount>
__device__ void Store(const Operand& operand, int64_t offset, int valid,
                      const Computed<T> (&values)[kCount]) {
  if constexpr (std::is_same_v<T, AnyFloat>) {
    if (operand.type == FloatType::kFloat16) {
      Store<Half, kCount>(operand, offset, valid, values);
    } else if (operand.type == FloatType::kBfloat16) {
      Store<Bfloat16, kCount>(operand, offset, valid, values);
    } else {
      Store<float, kCount>(operand, offset, valid, values);
    }
  } else {
    char* address = operand.data + offset;
    if (valid == kCount) {
      Pack<T, kCount> pack;
#pragma unroll
      for (int i = 0; i < kCount; ++i) pack.Set(i, T(values[i]));
      *reinterpret_cast<Pack<T, kCount>*>(address) = pack;
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < valid) reinterpret_cast<T*>(address)[i] = T(values[i]);
    }
  }
}

template <int kCount>
__device__ int Remaining(int64_t size, int64_t start) {
  return size - start < kCount ? static_cast<int>(size - start) : kCount;
}

// Only a formula's last input can be the constant.
template <typename F>
__device__ bool HasData(const ElementwiseArguments& arguments, int input) {
  return input + 1 < F::kInputs || arguments.operands[input + 1].data;
}

template <typename F, typename Out, typename In, int kCount>
__device__ void ApplyAndStore(const ElementwiseArguments& arguments,
                              const Pack<Held<In>, kCount> (&packs)[F::kInputs],
                              int64_t offset, int valid) {
  Computed<In> constant;
  memcpy(&constant, &arguments.constant, sizeof(constant));
  Computed<Out> results[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    Computed<In> inputs[F::kInputs];
#pragma unroll
    for (int k = 0; k < F::kInputs; ++k) {
      inputs[k] =
          HasData<F>(arguments, k) ? Computed<In>(packs[k].Get(i)) : constant;
    }
    results[i] = F::Apply(inputs, arguments.alpha);
  }
  Store<Out, kCount>(arguments.operands[0], offset, valid, results);
}

// Each thread issues all its loads before it uses the first.
template <typename F, typename Out, typename In, int kCount, int kPacks>
__global__ void __launch_bounds__(kElementwiseThreads)
    LinearKernel(const __grid_constant__ ElementwiseArguments arguments) {
  const uint64_t first =
      uint64_t{blockIdx.x} * (kElementwiseThreads * kPacks) + threadIdx.x;
  Pack<Held<In>, kCount> packs[kPacks][F::kInputs];
  int64_t offsets[kPacks][F::kInputs + 1];
  int valid[kPacks];
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    const uint64_t index = first + p * kElementwiseThreads;
    const Position at = arguments.walk.At(index);
#pragma unroll
    for (int k = 0; k <= F::kInputs; ++k)
      offsets[p][k] = Settled(at.offsets[k]);
    valid[p] = index >= arguments.walk.count ? 0
               : kCount == 1 ? 1
                             : Remaining<kCount>(arguments.x_size,
                                                 at.coordinates[0] * kCount);
  }
  FollowPreviousKernel();
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    if (valid[p] == 0) continue;
#pragma unroll
    for (int k = 0; k < F::kInputs; ++k) {
      if (!HasData<F>(arguments, k)) continue;
      packs[p][k] = Load<In, kCount>(arguments.operands[k + 1],
                                     offsets[p][k + 1], valid[p]);
    }
  }
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    if (valid[p] == 0) continue;
    ApplyAndStore<F, Out, In, kCount>(arguments, packs[p], offsets[p][0],
                                      valid[p]);
  }
}

// For inputs that are contiguous along another axis (y) than the output (x).
// They pass through shared memory, so that reads and writes both coalesce.
template <typename F, typename Out, typename In, int kCount, int kTileSize>
__global__ void __launch_bounds__(kElementwiseThreads)
    TiledKernel(const __grid_constant__ ElementwiseArguments arguments) {
  constexpr int kPacksPerLine = kTileSize / kCount;
  constexpr int kLinesPerPass = kElementwiseThreads / kPacksPerLine;
  constexpr int kPasses = kTileSize / kLinesPerPass;
  // One word of padding spreads a column over the banks.
  constexpr int kPitch = kTileSize + (sizeof(In) < 4 ? 4 / sizeof(In) : 1);
  __shared__ In tiles[F::kInputs][kTileSize][kPitch];

  const Position at = arguments.walk.At(blockIdx.x);
  const bool swapped = arguments.x_axis == 1;
  const int width = Remaining<kTileSize>(
      arguments.x_size,
      (swapped ? at.coordinates[1] : at.coordinates[0]) * kTileSize);
  const int height = Remaining<kTileSize>(
      arguments.y_size,
      (swapped ? at.coordinates[0] : at.coordinates[1]) * kTileSize);
  const int first_line = threadIdx.x / kPacksPerLine;
  const int start = threadIdx.x % kPacksPerLine * kCount;
  const auto offset = [&](int operand, int line) {
    return at.offsets[operand] + line * arguments.line_steps[operand] +
           start * arguments.operands[operand].step;
  };

  FollowPreviousKernel();
#pragma unroll
  for (int k = 0; k < F::kInputs; ++k) {
    if (!arguments.operands[k + 1].across || start >= height) continue;
    Pack<In, kCount> packs[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int x = first_line + pass * kLinesPerPass;
      if (x >= width) continue;
      packs[pass] =
          Load<In, kCount>(arguments.operands[k + 1], offset(k + 1, x),
                           Remaining<kCount>(height, start));
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int x = first_line + pass * kLinesPerPass;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        tiles[k][x][start + i] = packs[pass].Get(i);
      }
    }
  }
  __syncthreads();

  if (start >= width) return;
  const int valid = Remaining<kCount>(width, start);
#pragma unroll 2
  for (int y = first_line; y < height; y += kLinesPerPass) {
    Pack<In, kCount> packs[F::kInputs];
#pragma unroll
    for (int k = 0; k < F::kInputs; ++k) {
      // A sole input is always the transposed one.
      if (F::kInputs == 1 || arguments.operands[k + 1].across) {
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          packs[k].Set(i, tiles[k][start + i][y]);
      } else if (HasData<F>(arguments, k)) {
        packs[k] = Load<In, kCount>(arguments.operands[k + 1], offset(k + 1, y),
                                    valid);
      }
    }
    ApplyAndStore<F, Out, In, kCount>(arguments, packs, offset(0, y), valid);
  }
}

// With no tiles, a transposed input is right but slow.
template <typename F, typename Out, typename In,
          bool kTiled = !std::is_same_v<In, AnyFloat>>
ElementwiseKernels Instantiate() {
  constexpr int kCount = 16 / std::max(sizeof(Out), sizeof(In));
  constexpr int kPacks = 2;
  constexpr int kSingles = 4;
  ElementwiseKernels kernels{kCount,
                             {Symbol(LinearKernel<F, Out, In, 1, kSingles>),
                              Symbol(LinearKernel<F, Out, In, kCount, kPacks>)},
                             {kSingles, kPacks},
                             {}};
  if constexpr (kTiled) {
    // Lines of 256 bytes reach the memory limit, if shared memory has room.
    constexpr int kTile = sizeof(In) * F::kInputs <= 2 ? 128 : 64;
    kernels.tiled[0] = Symbol(TiledKernel<F, Out, In, 1, 64>);
    kernels.tiled[1] = Symbol(TiledKernel<F, Out, In, kCount, kTile>);
    kernels.tile_sizes[0] = 64;
    kernels.tile_sizes[1] = kTile;
  }
  return kernels;
}

}  // namespace infini_ops

#endif  // INFINI_OPS_PORTABLE_ELEMENTWISE_KERNELS_CUH_
