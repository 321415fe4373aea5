// The running softmax of the tiled attention, on scores as the tensor cores
// leave them.

#ifndef INFINI_OPS_NVIDIA_ATTENTION_SOFTMAX_CUH_
#define INFINI_OPS_NVIDIA_ATTENTION_SOFTMAX_CUH_

#include "attention_schedule.cuh"
#include "instructions.cuh"

namespace infini_ops {

// What the loader has found out about a piece.
struct Loaded : Piece {
  int first_masked;  // The mask hides no key before it.
  int end_boxed;     // The copy engine brings the keys before it.
};

// Of a lane's two rows: `row`, and the eighth after it.
struct RowMasses {
  float peak[2];   // In base 2.
  float sum[2];    // Of this lane's columns.
  float decay[2];  // What the last step asks of earlier sums.

  template <int kSums>
  __device__ void Rescale(float (&sums)[kSums]) const {
    if (!__any_sync(~0u, decay[0] != 1 || decay[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] *= decay[i / 2 % 2];
  }
};

template <int kScores>
struct RunningSoftmax : RowMasses {
  // How far a score may pass `peak`, which then rarely moves. Weights stay well
  // within fp16.
  static constexpr float kSlack = 6;

  float scale;
  int own[2];  // The keys that the rows are aligned with.

  __device__ RunningSoftmax(const AttentionProblem& p, const Piece& piece,
                            int row)
      : RowMasses{{kLowest, kLowest}},
        scale(p.scale * p.k_scales.At(piece.rows.sequence, piece.kv_head)) {
#pragma unroll
    for (int r = 0; r < 2; ++r)
      own[r] = piece.diagonal +
               piece.rows.query(p, min(row + 8 * r, piece.rows.count - 1));
  }

  __device__ void ApplyBounds(const AttentionProblem& p, int base, int end,
                              float (&scores)[kScores]) const {
    const int first_column = base + threadIdx.x % 4 * 2;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int least = own[r] - p.left - first_column,
                most = min(end - 1, own[r] + p.right) - first_column;
#pragma unroll
      for (int i = 0; i < kScores / 2; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if (column < least || column > most) scores[Index(r, i)] = -INFINITY;
      }
    }
  }

  // The warp reads a row of the mask together, a key to a lane.
  __device__ void ApplyMask(const AttentionProblem& p, const Piece& piece,
                            int base, float (&scores)[kScores]) const {
    constexpr int kWords = (2 * kScores + 31) / 32;
    const int lane = threadIdx.x % kWarpSize, rows = p.mask.query_step ? 16 : 1;
    uint32_t hidden[2][kWords] = {}, any = 0;
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      const int query =
          __shfl_sync(~0u, row < 8 ? own[0] : own[1], row % 8 * 4) -
          piece.diagonal;
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const int key = base + 32 * word + lane;
        const uint32_t bits = __ballot_sync(
            ~0u, key < piece.end_key && p.mask.Hides(piece.rows.sequence, query,
                                                     key - piece.diagonal));
        any |= bits;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          if (rows == 1 || row == lane / 4 + 8 * r)
            hidden[r][word] = bits >> lane % 4 * 2;
        }
      }
    }
    if (any == 0) return;
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      if (hidden[i / 2 % 2][i / 16] >> (i / 4 % 4 * 8 + i % 2) & 1)
        scores[i] = -INFINITY;
    }
  }

  // Turns dot products into weights.
  __device__ void Step(const AttentionProblem& p, const Loaded& piece, int base,
                       float (&scores)[kScores]) {
    // A plain scale keeps the order, so it can wait for the exponential's FMA.
    float factor = scale * kLog2E;
    if (__builtin_expect(p.softcap > 0 || !(scale > 0), false)) {
      factor = kLog2E;
      p.Score(scores, scale);
    }
    const int end = base + 2 * kScores;
    if (__builtin_expect(end > min(piece.end_key, own[0] + p.right + 1) ||
                             base < own[1] - p.left,
                         false))
      ApplyBounds(p, base, piece.end_key, scores);
    if (__builtin_expect(end > piece.first_masked, false))
      ApplyMask(p, piece, base, scores);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float highest = scores[Index(r, 0)];
#pragma unroll
      for (int i = 1; i < kScores / 2; ++i)
        highest = fmaxf(highest, scores[Index(r, i)]);
      highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 1));
      highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 2));
      highest = __fmul_rn(highest, factor);
      highest = highest > peak[r] + kSlack ? highest : peak[r];
      decay[r] = Exp2(peak[r] - highest);
      peak[r] = highest;
    }
    // The FMA keeps what `peak` lost to rounding, which for one this large
    // could overflow.
    if (__builtin_expect(fmaxf(fabsf(peak[0]), fabsf(peak[1])) > 0x1p20f,
                         false)) {
#pragma unroll
      for (int i = 0; i < kScores; ++i)
        scores[i] = __fmul_rn(scores[i], factor);
      factor = 1;
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      sum[r] *= decay[r];
#pragma unroll
      for (int i = 0; i < kScores / 2; ++i) {
        float& score = scores[Index(r, i)];
        sum[r] += score = Exp2(fmaf(score, factor, -peak[r]));
      }
    }
  }

  __device__ static constexpr int Index(int r, int i) {
    return i / 2 * 4 + 2 * r + i % 2;
  }
};

// The lane has `sums` from `first_column` on.
template <typename T, int kSums>
__device__ void StoreRows(const AttentionProblem& p, const Schedule& s,
                          const Piece& piece, int row, int first_column,
                          const RowMasses& masses, const float (&sums)[kSums]) {
  const int t = threadIdx.x % 4, columns = p.width - first_column;
#pragma unroll
  for (int r = 0; r < 2; ++r, row += 8) {
    Mass mass{masses.peak[r], masses.sum[r]};
    mass.sum += __shfl_xor_sync(~0u, mass.sum, 1);
    mass.sum += __shfl_xor_sync(~0u, mass.sum, 2);
    const bool exists = row < piece.rows.count,
               is_first = exists && first_column + t == 0;
    if (piece.stash >= 0) {
      const int64_t place = piece.stash + row;
      if (is_first) s.masses[place] = mass;
      auto* out =
          reinterpret_cast<float2*>(s.sums + place * p.width + first_column) +
          t;
#pragma unroll
      for (int i = 0; i < kSums / 4; ++i) {
        if (exists && 8 * i < columns)
          out[4 * i] = {sums[4 * i + 2 * r], sums[4 * i + 2 * r + 1]};
      }
      continue;
    }
    const float factor =
        piece.rows.Conclude(p, piece.kv_head, row, mass, is_first);
    const auto pair = [&](int i) {
      return mass.sum == 0 ? 0
                           : RoundPair<T>(sums[4 * i + 2 * r] * factor,
                                          sums[4 * i + 2 * r + 1] * factor);
    };
    char* out = piece.rows.In(p, p.out, piece.kv_head, row) + 2 * first_column +
                t % 2 * 16 + t / 2 * 8;
    // Neighbours trade, so that each store fills whole 32-byte sectors.
#pragma unroll
    for (int i = 0; i < kSums / 8; ++i) {
      const uint32_t first = pair(2 * i), second = pair(2 * i + 1);
      const uint32_t traded = __shfl_xor_sync(~0u, t % 2 ? first : second, 1);
      if (exists && 16 * i + t % 2 * 8 < columns) {
        *reinterpret_cast<uint2*>(out + 32 * i) =
            t % 2 ? uint2{traded, second} : uint2{first, traded};
      }
    }
  }
}

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_ATTENTION_SOFTMAX_CUH_
