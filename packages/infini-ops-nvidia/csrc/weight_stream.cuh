// Multiplies a few rows of weights by up to 32 rows of input, as a block
// streams both once through a ring in shared memory.
//
// The weights are two parts of `8 * kTiles` rows, and are the tensor cores'
// wide operand. Four warps share out the K of each tile.

#ifndef INFINI_OPS_NVIDIA_WEIGHT_STREAM_CUH_
#define INFINI_OPS_NVIDIA_WEIGHT_STREAM_CUH_

#include "row_copy.cuh"

namespace infini_ops {

// With `kIsTransposed`, the weights are dense across their rows, not along
// them.
template <typename T, int kTiles, int kRows, bool kIsTransposed = false>
class WeightStream {
  static_assert(!kIsTransposed || kTiles == 4);
  static constexpr int kStages = 4, kPacks = 16;  // Of each row, in a stage.

 public:
  static constexpr int kThreads = 4 * kTiles * kWarpSize, kPart = 8 * kTiles;
  static constexpr int kStageBytes = (2 * kPart + kRows) * kPacks * 16;
  static constexpr int kBytes = kStages * kStageBytes;

  // `weight_at(part, row)` and `input_at(row)` give a row's start, or null for
  // zeros. `ready()` is called between the first loads of the two.
  template <typename WeightAt, typename InputAt, typename Ready>
  __device__ WeightStream(char* ring, int depth, int64_t term_step,
                          WeightAt weight_at, InputAt input_at, Ready ready)
      : partial_(reinterpret_cast<Partial*>(ring)) {
    constexpr int kInputCopies = (kRows + kPart - 1) / kPart;
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    const int tile = warp / 4, quarter = warp % 4, g = lane / 4, t = lane % 4;
    const int own_row = threadIdx.x / kPacks, own_pack = threadIdx.x % kPacks;
    const auto stage = [&](unsigned step) {
      return SharedAddress(ring) + step % kStages * kStageBytes;
    };
    const char *weights[2], *inputs[kInputCopies];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      weights[i] = kIsTransposed ? weight_at(lane % 8 / 4, lane % 4 * 8)
                                 : weight_at(i, own_row);
    }
#pragma unroll
    for (int i = 0; i < kInputCopies; ++i) {
      const int row = own_row + i * kPart;
      inputs[i] = row < kRows ? input_at(row) : nullptr;
    }
    const auto copy = [&](auto reuse, unsigned step, int part,
                          const char* row) {
      const int pack = step * kPacks + own_pack;
      CopyPack<decltype(reuse)::value>(
          stage(step) + InRows(part * kPart, 0) + InRows(own_row, own_pack),
          8 * pack < depth ? reinterpret_cast<uint64_t>(row) : 0, 16 * pack);
    };
    const auto fetch_weights = [&](unsigned step) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (kIsTransposed) {
          const int own = threadIdx.x / 8 + 64 * i, term = step * 128 + own;
          const bool exists = weights[i] != nullptr && term < depth;
          CopyPack<Reuse::kNone>(
              stage(step) + InTerms(own, lane % 8),
              exists ? reinterpret_cast<uint64_t>(weights[i]) + term * term_step
                     : 0,
              0);
        } else {
          copy(std::integral_constant<Reuse, Reuse::kNone>(), step, i,
               weights[i]);
        }
      }
    };
    const auto fetch_input = [&](unsigned step) {
#pragma unroll
      for (int i = 0; i < kInputCopies; ++i) {
        if (own_row + i * kPart < kRows)
          copy(std::integral_constant<Reuse, Reuse::kLikely>(), step, 2 + i,
               inputs[i]);
      }
      asm volatile("cp.async.commit_group;" ::: "memory");
    };

#pragma unroll
    for (int step = 0; step < kStages - 1; ++step) fetch_weights(step);
    ready();
#pragma unroll
    for (int step = 0; step < kStages - 1; ++step) fetch_input(step);
    float sums[kRows / 8][4] = {};
#pragma unroll 1
    for (unsigned step = 0; step * kPacks * 8 < depth; ++step) {
      asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
      __syncthreads();
      fetch_weights(step + kStages - 1);
      fetch_input(step + kStages - 1);
      const auto packs = [&](int row) {
        return *reinterpret_cast<const uint4*>(
            ring + step % kStages * kStageBytes + InRows(row, 0) +
            InRows(g, 4 * quarter + t));
      };
      const auto part = [&](int index) {
        if (!kIsTransposed) return packs(index * kPart + 8 * tile);
        // These terms give each lane the 8 neighbours that it has of the input.
        const int term =
            32 * quarter + lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2;
        return LoadTile<true>(stage(step) + InTerms(term, 4 * index + tile));
      };
      const uint4 upper = part(0), lower = part(1);
#pragma unroll
      for (int r = 0; r < kRows / 8; ++r)
        MultiplyAddPacks<T>(sums[r], upper, lower, packs(2 * kPart + 8 * r));
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      partial_[quarter][i / 4 * 8 + 2 * t + i % 2]
              [i % 4 / 2 * kPart + 8 * tile + g] = sums[i / 4][i % 4];
    }
    __syncthreads();
  }

  // Of that row of the input, and that of the two parts' rows. The ring may be
  // used again after a barrier.
  __device__ float Sum(int row, int column) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) sum += partial_[i][row][column];
    return sum;
  }

 private:
  using Partial = float[kRows][2 * kPart + 4];

  // Both orders swap packs so that a load's lanes meet in no bank.
  __device__ static int InRows(int row, int pack) {
    return (row * kPacks + (pack ^ row % 2 * 4)) * 16;
  }
  __device__ static int InTerms(int term, int pack) {
    return (term * 8 + (pack ^ (term / 8 % 4 * 2 + term % 2))) * 16;
  }

  Partial* partial_;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_WEIGHT_STREAM_CUH_
