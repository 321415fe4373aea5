// Attention for decoding. A block takes 8 rows, each a query and a head that
// share keys, over a stretch of the sequence; a second kernel joins stretches.
//
// Each warp streams its own keys through shared memory. They are the tensor
// cores' wide operand, so the products are the transposed ones: keys by rows,
// then depth by rows.

#include <algorithm>

#include "attention.h"
#include "row_copy.cuh"

namespace infini_ops {
namespace {

constexpr int kRows = 8;
constexpr int kWarpKeys = 16;
constexpr int kStages = 2;
constexpr int kMaxSplits = 128;
constexpr int kMinSplitKeys = 128;

// So that a block fits the 99 KiB of shared memory that the smallest GPUs have.
__host__ __device__ constexpr int WarpsFor(int depth) {
  return depth > 128 ? 2 : 4;
}
__host__ __device__ constexpr int StageBytes(int depth) {
  return 2 * kWarpKeys * depth * 2;
}

// Weights are `exp2(score - peak)`, with scores in base 2.
struct Mass {
  float peak, sum;
};

struct SplitArguments {
  AttentionProblem problem;
  int splits, row_tiles;
  bool leaves_room;  // For its neighbours on the stream to overlap it.
  float* sums;       // `[batch, queries, heads, splits, depth]`
  Mass* masses;      // `[batch, queries, heads, splits]`
};

// A block's share of the problem.
struct Part {
  int first_row, rows, kv_head, split, sequence, group;

  __device__ explicit Part(const SplitArguments& a) : group(a.problem.group) {
    uint32_t rest = blockIdx.x;
    const auto take = [&](uint32_t count) {
      const int part = rest % count;
      rest /= count;
      return part;
    };
    first_row = take(a.row_tiles) * kRows;
    kv_head = take(a.problem.heads / group);
    split = take(a.splits);
    sequence = rest;
    rows = min(kRows, a.problem.queries * group - first_row);
  }

  __device__ int query(int row) const { return (first_row + row) / group; }
  __device__ int head(int row) const {
    return kv_head * group + (first_row + row) % group;
  }
};

__device__ uint32_t Transpose8x8(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

template <typename T>
__device__ void Finish(const AttentionProblem& p, int sequence, int query,
                       int head, int dim, float sum, Mass mass) {
  const bool is_empty = mass.sum == 0;
  reinterpret_cast<T*>(p.out.At(sequence, query, head))[dim] =
      T(is_empty ? 0 : sum / mass.sum);
  if (dim == 0 && p.lse.data != nullptr) {
    *reinterpret_cast<float*>(p.lse.At(sequence, query, head)) =
        is_empty ? INFINITY : (mass.peak + log2f(mass.sum)) * kLn2;
  }
}

// What a warp leaves in its shared memory.
template <int kDepth>
struct WarpResult {
  float sums[kRows][kDepth + 4];
  Mass masses[kRows];
  char unused[kStages * StageBytes(kDepth) - sizeof(sums) - sizeof(masses)];
};

template <typename T, int kDepth>
__device__ void JoinWarps(const SplitArguments& a, const Part& part,
                          const WarpResult<kDepth>* results) {
  constexpr int kWarps = WarpsFor(kDepth);
  const AttentionProblem& p = a.problem;
  const int lane = threadIdx.x % kWarpSize;
  for (int row = threadIdx.x / kWarpSize; row < part.rows; row += kWarps) {
    Mass total{kLowest, 0};
    float shares[kWarps];
#pragma unroll
    for (int w = 0; w < kWarps; ++w)
      total.peak = fmaxf(total.peak, results[w].masses[row].peak);
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      shares[w] = Exp2(results[w].masses[row].peak - total.peak);
      total.sum += shares[w] * results[w].masses[row].sum;
    }
    const int query = part.query(row), head = part.head(row);
    const int64_t index =
        ((int64_t{part.sequence} * p.queries + query) * p.heads + head) *
            a.splits +
        part.split;
    if (a.splits > 1 && lane == 0) a.masses[index] = total;
#pragma unroll
    for (int first = 0; first < kDepth; first += kWarpSize) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w)
        sum += shares[w] * results[w].sums[row][first + lane];
      if (a.splits > 1) {
        a.sums[index * kDepth + first + lane] = sum;
      } else {
        Finish<T>(p, part.sequence, query, head, first + lane, sum, total);
      }
    }
  }
}

template <typename T, int kDepth>
__global__ void __launch_bounds__(WarpsFor(kDepth) * kWarpSize, 1)
    SplitKernel(const __grid_constant__ SplitArguments a) {
  constexpr int kStride = WarpsFor(kDepth) * kWarpKeys,
                kStageBytes = StageBytes(kDepth);
  extern __shared__ __align__(128) char memory[];
  auto* results = reinterpret_cast<WarpResult<kDepth>*>(memory);
  const AttentionProblem& p = a.problem;
  const Part part(a);
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int g = lane / 4, t = lane % 4;
  const uint32_t ring = SharedAddress(results + warp);

  WaitForPreviousKernel();
  if (a.leaves_room) LetNextKernelStart();
  const KeyRange keys = p.KeysOf(part.sequence);
  const int diagonal = p.Diagonal(p.queries, keys);
  const int first_seen = max(0, diagonal + part.query(0) - p.left);
  const int end_seen = min(min(keys.length, p.capacity),
                           diagonal + part.query(part.rows - 1) + p.right + 1);
  const int pieces =
      (max(0, end_seen - first_seen) + kWarpKeys - 1) / kWarpKeys;
  const auto start_of = [&](int split) {
    return first_seen +
           (pieces / a.splits * split + min(split, pieces % a.splits)) *
               kWarpKeys;
  };
  const int end = min(end_seen, start_of(part.split + 1));
  const auto locate = [&](int base) {
    const int key = base + lane % kWarpKeys;
    return p.Locate(part.sequence, key, key < end);
  };
  const auto fetch = [&](int base, int stage, CacheSlot slot) {
    if (base < end) {
      const uint32_t target = ring + stage * kStageBytes;
      CopyRows<kWarpKeys, kWarpKeys, kDepth, Reuse::kNone>(
          target, p.Address(p.k, slot, part.kv_head));
      CopyRows<kWarpKeys, kWarpKeys, kDepth, Reuse::kNone>(
          target + kStageBytes / 2, p.Address(p.v, slot, part.kv_head));
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };

  int base = start_of(part.split) + warp * kWarpKeys;
  CacheSlot slots[kStages + 1];
#pragma unroll
  for (int i = 0; i <= kStages; ++i) slots[i] = locate(base + i * kStride);
  uint2 q[kDepth / 16] = {};
  const auto* own_q = reinterpret_cast<const uint32_t*>(
                          p.q.At(part.sequence, part.query(g), part.head(g))) +
                      t;
#pragma unroll
  for (int j = 0; j < kDepth / 16; ++j) {
    if (g < part.rows) q[j] = {own_q[8 * j], own_q[8 * j + 4]};
  }
#pragma unroll
  for (int i = 0; i < kStages; ++i) fetch(base + i * kStride, i, slots[i]);

  // This lane's two rows are `2 * t` and the next.
  const int own_keys[2] = {diagonal + part.query(2 * t),
                           diagonal + part.query(2 * t + 1)};
  Mass mass[2] = {{kLowest, 0}, {kLowest, 0}};
  float sums[kDepth / 16][4] = {};
  CacheSlot next = slots[kStages];
#pragma unroll 1
  for (int stage = 0; base < end;
       base += kStride, stage = (stage + 1) % kStages) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
    __syncwarp();
    const uint32_t k = ring + stage * kStageBytes, v = k + kStageBytes / 2;
    float halves[2][4] = {}, scores[4];
#pragma unroll
    for (int j = 0; j < kDepth / 16; ++j) {
      MultiplyAdd<T>(halves[j % 2],
                     LoadTile<false>(k + PackOffset<kWarpKeys>(
                                             lane % 16, 2 * j + lane / 16)),
                     q[j]);
    }
    uint4 values[kDepth / 16];
#pragma unroll
    for (int j = 0; j < kDepth / 16; ++j) {
      values[j] =
          LoadTile<true>(v + PackOffset<kWarpKeys>(lane % 8 + lane / 16 * 8,
                                                   2 * j + lane / 8 % 2));
    }
    __syncwarp();
    fetch(base + kStages * kStride, stage, next);
    next = locate(base + (kStages + 1) * kStride);

#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = halves[0][i] + halves[1][i];
    p.Score(scores);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = base + g + i / 2 * 8, ahead = key - own_keys[i % 2];
      const bool is_seen = key < end && ahead >= -p.left && ahead <= p.right;
      scores[i] = is_seen ? __fmul_rn(scores[i], kLog2E) : -INFINITY;
    }
    float decay[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float peak = fmaxf(mass[r].peak, fmaxf(scores[r], scores[r + 2]));
#pragma unroll
      for (int mask = 4; mask < kWarpSize; mask *= 2)
        peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, mask));
      decay[r] = Exp2(mass[r].peak - peak);
      scores[r] = Exp2(scores[r] - peak);
      scores[r + 2] = Exp2(scores[r + 2] - peak);
      mass[r] = {peak, mass[r].sum * decay[r] + scores[r] + scores[r + 2]};
    }
    const uint2 weights{Transpose8x8(RoundPair<T>(scores[0], scores[1])),
                        Transpose8x8(RoundPair<T>(scores[2], scores[3]))};
#pragma unroll
    for (int j = 0; j < kDepth / 16; ++j) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[j][i] *= decay[i % 2];
      MultiplyAdd<T>(sums[j], values[j], weights);
    }
  }
  LetNextKernelStart();

#pragma unroll
  for (int r = 0; r < 2; ++r) {
#pragma unroll
    for (int mask = 4; mask < kWarpSize; mask *= 2)
      mass[r].sum += __shfl_xor_sync(~0u, mass[r].sum, mask);
    if (g == 0) results[warp].masses[2 * t + r] = mass[r];
  }
#pragma unroll
  for (int j = 0; j < kDepth / 16; ++j) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      results[warp].sums[2 * t + i % 2][16 * j + g + i / 2 * 8] = sums[j][i];
  }
  __syncthreads();
  JoinWarps<T>(a, part, results);
}

// A block to a query and head, and a thread to each of its elements.
template <typename T>
__global__ void __launch_bounds__(256, 1)
    JoinKernel(const __grid_constant__ SplitArguments a) {
  constexpr int kInFlight = 16;
  const AttentionProblem& p = a.problem;
  const int64_t first = int64_t{blockIdx.x} * a.splits;
  const int token = blockIdx.x / p.heads;
  LetNextKernelStart();  // A product can then load its weights meanwhile.
  WaitForPreviousKernel();
  Mass total{kLowest, 0};
  float sum = 0;
  for (int split = 0; split < a.splits; split += kInFlight) {
    Mass masses[kInFlight];
    float sums[kInFlight], peak = total.peak;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const bool exists = split + i < a.splits;
      masses[i] = exists ? a.masses[first + split + i] : Mass{kLowest, 0};
      sums[i] =
          exists ? a.sums[(first + split + i) * p.depth + threadIdx.x] : 0;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) peak = fmaxf(peak, masses[i].peak);
    const float decay = Exp2(total.peak - peak);
    total = {peak, total.sum * decay};
    sum *= decay;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float share = Exp2(masses[i].peak - peak);
      total.sum += share * masses[i].sum;
      sum += share * sums[i];
    }
  }
  Finish<T>(p, token / p.queries, token % p.queries, blockIdx.x % p.heads,
            threadIdx.x, sum, total);
}

class SplitAttention : public AttentionMethod {
 public:
  template <typename T>
  SplitAttention(T, const AttentionProblem& p, const DeviceFacts& device,
                 int load) {
    row_tiles_ = CeilDiv(int64_t{p.queries} * p.group, kRows);
    const int64_t units = int64_t{p.batch} * (p.heads / p.group) * row_tiles_;
    const int64_t longest =
        std::min<int64_t>(p.capacity, int64_t{p.left} + p.queries);
    splits_ =
        std::clamp<int64_t>(std::min(load * device.multiprocessors / units,
                                     longest / kMinSplitKeys),
                            1, kMaxSplits);
    leaves_room_ = units * splits_ <= device.multiprocessors / 2;
    const int warps = WarpsFor(p.depth);
    split_ = Launcher(Symbol(p.depth == 64    ? SplitKernel<T, 64>
                             : p.depth == 128 ? SplitKernel<T, 128>
                                              : SplitKernel<T, 256>),
                      units * splits_, warps * kWarpSize, 1,
                      {warps * kStages * StageBytes(p.depth), 1, leaves_room_});
    if (splits_ == 1) return;
    const int64_t rows = int64_t{p.batch} * p.queries * p.heads;
    sums_bytes_ = rows * splits_ * p.depth * sizeof(float);
    masses_bytes_ = rows * splits_ * sizeof(Mass);
    join_ = Launcher(Symbol(JoinKernel<T>), rows, p.depth, 1, kStartsEarly);
  }

  uint64_t WorkspaceBytes() const override {
    return sums_bytes_ + masses_bytes_;
  }

  void Run(const AttentionProblem& problem, void* workspace,
           void* stream) const override {
    SplitArguments arguments{
        problem,
        splits_,
        row_tiles_,
        leaves_room_,
        static_cast<float*>(workspace),
        reinterpret_cast<Mass*>(static_cast<char*>(workspace) + sums_bytes_)};
    split_(&arguments, stream);
    join_(&arguments, stream);
  }

 private:
  int splits_, row_tiles_;
  bool leaves_room_;
  uint64_t sums_bytes_ = 0, masses_bytes_ = 0;
  Launcher split_, join_;
};

}  // namespace

AttentionMethodPtr MakeSplitAttention(const AttentionProblem& problem,
                                      FloatType type, const DeviceFacts& device,
                                      int load) {
  if (type == FloatType::kFloat16)
    return std::make_unique<SplitAttention>(__half{}, problem, device, load);
  return std::make_unique<SplitAttention>(__nv_bfloat16{}, problem, device,
                                          load);
}

}  // namespace infini_ops
