// Attention for decoding. A block takes 8 rows, each a query and a head that
// share keys, over a piece of the sequence.
//
// Each warp streams its own keys through shared memory. They are the tensor
// cores' wide operand, so the products are the transposed ones: keys by rows,
// then depth by rows.

#include <algorithm>

#include "attention_schedule.cuh"
#include "parameters.cuh"
#include "row_copy.cuh"

namespace infini_ops {
namespace {

constexpr int kRows = 8;
constexpr int kWarpKeys = 16;
constexpr int kStages = 2;
constexpr Pace kPace{kRows, kWarpKeys, 8, 128};

struct SplitArguments {
  AttentionProblem problem;
  Schedule schedule;
};

// Heads of up to `kDepthValue` elements, in a cache of that format.
template <typename Element, int kDepthValue, CacheFormat kFormat>
struct Heads {
  using T = Element;
  static constexpr int kDepth = kDepthValue;
  static constexpr bool kIsFp8 = kFormat != CacheFormat::kLikeQueries;
  // Fp8 becomes fp16 in one instruction, and bf16 in four.
  using Factor = std::conditional_t<kIsFp8, Half, T>;
  static constexpr int kBytes = kIsFp8 ? 1 : 2, kRowBytes = kDepth * kBytes;
  static constexpr int kStageBytes =
      2 * kWarpKeys * PanelsOf(kRowBytes) * kPanelRowBytes;
  // So that a block fits the 99 KiB of shared memory of the smallest GPUs.
  static constexpr int kWarps = kRowBytes > 256 ? 2 : 4;

  // What a warp leaves in its shared memory.
  struct Result {
    float sums[kRows][kDepth + 4];
    Mass masses[kRows];
    char unused[kStages * kStageBytes - sizeof(sums) - sizeof(masses)];
  };

  // The `j`th 16 elements of 16 keys. In fp8 a lane has four neighbours, and so
  // it must of the query.
  __device__ static uint4 Keys(const uint4* loaded, int j) {
    if constexpr (!kIsFp8) return loaded[j];
    const uint4& both = loaded[j / 2];
    const uint2 upper = Wide(j % 2 ? both.z : both.x),
                lower = Wide(j % 2 ? both.w : both.y);
    return {upper.x, lower.x, upper.y, lower.y};
  }
  __device__ static int QueryWord(int t, int half) {
    return kIsFp8 ? 2 * t + half : t + 4 * half;
  }

  // Likewise of the values, transposed. In fp8, rows `g` and `g + 8` stand for
  // neighbouring elements.
  __device__ static uint4 Values(const uint4* loaded, int j) {
    if constexpr (!kIsFp8) return loaded[j];
    const uint4& both = loaded[j / 2];
    const uint2 early = Wide(__byte_perm(j % 2 ? both.y : both.x, 0, 0x3120)),
                late = Wide(__byte_perm(j % 2 ? both.w : both.z, 0, 0x3120));
    return {early.x, early.y, late.x, late.y};
  }
  __device__ static int Column(int g, int half) {
    return kIsFp8 ? 2 * g + half : g + 8 * half;
  }

  __device__ static uint2 Wide(uint32_t bytes) {
    return Widen<Half, kFormat == CacheFormat::kE5m2>(bytes);
  }
};

__device__ uint32_t Transpose8x8(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Four lanes' row of bf16 as fp16, scaled so that its largest element nearly
// fills the range. Returns the power of two that undoes that.
template <int kWords>
__device__ float ToHalves(uint32_t (&row)[kWords]) {
  uint32_t exponent = 15;
#pragma unroll
  for (uint32_t word : row)
    exponent = max(exponent, max(word >> 23 & 0xFF, word >> 7 & 0xFF));
  exponent = max(exponent, ShuffleXor(exponent, 1));
  exponent = max(exponent, ShuffleXor(exponent, 2));
  const float factor = __uint_as_float((2 * 127 + 14 - exponent) << 23);
#pragma unroll
  for (uint32_t& word : row) {
    word = RoundPair<Half>(factor * __uint_as_float(word << 16),
                           factor * __uint_as_float(word & 0xFFFF0000));
  }
  return __uint_as_float((exponent - 14) << 23);
}

template <typename H>
__device__ void JoinWarps(const SplitArguments& a, const Piece& piece,
                          const typename H::Result* results) {
  const AttentionProblem& p = a.problem;
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
  for (int row = threadIdx.x / kWarpSize; row < piece.rows.count;
       row += H::kWarps) {
    Mass total{kLowest, 0};
    float shares[H::kWarps], factor = 0;
#pragma unroll
    for (int w = 0; w < H::kWarps; ++w)
      total.peak = fmaxf(total.peak, results[w].masses[row].peak);
#pragma unroll
    for (int w = 0; w < H::kWarps; ++w) {
      shares[w] = Exp2(results[w].masses[row].peak - total.peak);
      total.sum += shares[w] * results[w].masses[row].sum;
    }
    const int64_t place = piece.stash + row;
    if (piece.stash < 0) {
      factor = piece.rows.Conclude(p, piece.kv_head, row, total, lane == 0);
    } else if (lane == 0) {
      a.schedule.masses[place] = total;
    }
    auto* out = reinterpret_cast<typename H::T*>(
        piece.rows.In(p, p.out, piece.kv_head, row));
#pragma unroll
    for (int first = 0; first < H::kDepth; first += kWarpSize) {
      const int column = first + lane;
      float sum = 0;
#pragma unroll
      for (int w = 0; w < H::kWarps; ++w)
        sum += shares[w] * results[w].sums[row][column];
      if (column >= p.width) continue;
      if (piece.stash < 0) {
        out[column] = total.sum == 0 ? 0 : sum * factor;
      } else {
        a.schedule.sums[place * p.width + column] = sum;
      }
    }
  }
}

template <typename H>
__device__ void Attend(const AttentionProblem& p, const Piece& piece,
                       typename H::Result& result) {
  using T = typename H::Factor;
  constexpr int kStride = H::kWarps * kWarpKeys, kTerms = H::kDepth / 16,
                kLoads = H::kRowBytes / 32;
  const int lane = threadIdx.x % kWarpSize, g = lane / 4, t = lane % 4;
  const int sequence = piece.rows.sequence, end = piece.end_key;
  const uint32_t ring = SharedAddress(&result);
  const auto locate = [&](int base) {
    const int key = base + lane % kWarpKeys;
    return p.Locate(sequence, piece.key_start + key, key < end);
  };
  const auto fetch = [&](int base, int stage, CacheSlot slot) {
    if (base < end) {
      const uint32_t target = ring + stage * H::kStageBytes;
      CopyRows<kWarpKeys, kWarpKeys, H::kRowBytes, Reuse::kNone>(
          target, 0, p.Address(p.k, slot, piece.kv_head), p.depth * H::kBytes);
      CopyRows<kWarpKeys, kWarpKeys, H::kRowBytes, Reuse::kNone>(
          target + H::kStageBytes / 2, 0, p.Address(p.v, slot, piece.kv_head),
          p.width * H::kBytes);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };

  int base = piece.first_key + threadIdx.x / kWarpSize * kWarpKeys;
  CacheSlot slots[kStages + 1];
#pragma unroll
  for (int i = 0; i <= kStages; ++i) slots[i] = locate(base + i * kStride);
  uint32_t q[2 * kTerms];
  const auto* own_q = reinterpret_cast<const uint32_t*>(
      piece.rows.In(p, p.q, piece.kv_head, g));
#pragma unroll
  for (int i = 0; i < 2 * kTerms; ++i) {
    const int word = i / 2 * 8 + H::QueryWord(t, i % 2);
    q[i] = g < piece.rows.count && 2 * word < p.depth ? own_q[word] : 0;
  }
  const float scale = p.scale * p.k_scales.At(sequence, piece.kv_head);
#pragma unroll
  for (int i = 0; i < kStages; ++i) fetch(base + i * kStride, i, slots[i]);

  // This lane's two rows are `2 * t` and the next.
  const int queries[2] = {
      piece.rows.query(p, min(2 * t, piece.rows.count - 1)),
      piece.rows.query(p, min(2 * t + 1, piece.rows.count - 1))};
  float restore[2] = {1, 1};
  if constexpr (!std::is_same_v<T, typename H::T>) {
    const float own = ToHalves(q);
#pragma unroll
    for (int r = 0; r < 2; ++r)
      restore[r] = __shfl_sync(~0u, own, 4 * (2 * t + r));
  }
  Mass mass[2] = {{kLowest, 0}, {kLowest, 0}};
  float sums[kTerms][4] = {};
  CacheSlot next = slots[kStages];
#pragma unroll 1
  for (int stage = 0; base < end;
       base += kStride, stage = (stage + 1) % kStages) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
    __syncwarp();
    const uint32_t k = ring + stage * H::kStageBytes,
                   v = k + H::kStageBytes / 2;
    float halves[2][4] = {}, scores[4];
    uint4 loaded[kLoads];
#pragma unroll
    for (int j = 0; j < kLoads; ++j)
      loaded[j] = LoadTile<false>(
          k + PackOffset<kWarpKeys>(lane % 16, 2 * j + lane / 16));
#pragma unroll
    for (int j = 0; j < kTerms; ++j)
      MultiplyAdd<T>(halves[j % 2], H::Keys(loaded, j),
                     {q[2 * j], q[2 * j + 1]});
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      loaded[j] =
          LoadTile<true>(v + PackOffset<kWarpKeys>(lane % 8 + lane / 16 * 8,
                                                   2 * j + lane / 8 % 2));
    }
    __syncwarp();
    fetch(base + kStages * kStride, stage, next);
    next = locate(base + (kStages + 1) * kStride);

#pragma unroll
    for (int i = 0; i < 4; ++i)
      scores[i] = (halves[0][i] + halves[1][i]) * restore[i % 2];
    p.Score(scores, scale);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = base + g + i / 2 * 8,
                ahead = key - piece.diagonal - queries[i % 2];
      const bool is_seen = key < end && ahead >= -p.left && ahead <= p.right;
      scores[i] = is_seen ? __fmul_rn(scores[i], kLog2E) : -INFINITY;
    }
    if (__builtin_expect(p.mask.data && base + kWarpKeys > piece.diagonal,
                         false)) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = base + g + i / 2 * 8;
        if (key < end &&
            p.mask.Hides(sequence, queries[i % 2], key - piece.diagonal))
          scores[i] = -INFINITY;
      }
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
    for (int j = 0; j < kTerms; ++j) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[j][i] *= decay[i % 2];
      MultiplyAdd<T>(sums[j], H::Values(loaded, j), weights);
    }
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
#pragma unroll
    for (int mask = 4; mask < kWarpSize; mask *= 2)
      mass[r].sum += __shfl_xor_sync(~0u, mass[r].sum, mask);
    if (g == 0) result.masses[2 * t + r] = mass[r];
  }
#pragma unroll
  for (int j = 0; j < kTerms; ++j) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      result.sums[2 * t + i % 2][16 * j + H::Column(g, i / 2)] = sums[j][i];
  }
}

// A small call spends its time fetching code, so a fixed schedule has a kernel
// of its own.
template <typename H, bool kIsFixed>
__global__ void __launch_bounds__(H::kWarps* kWarpSize, H::kDepth > 128 ? 1 : 3)
    SplitKernel(const __grid_constant__ SplitArguments a) {
  extern __shared__ __align__(128) char memory[];
  auto* results = reinterpret_cast<typename H::Result*>(memory);
  Touch(a);
  WaitForPreviousKernel();
  if (a.schedule.leaves_room) LetNextKernelStart();
  Worklist list(a.problem, a.schedule, kIsFixed || a.schedule.is_fixed);
  for (Piece piece; (piece = list.Next()).rows.count > 0;) {
    Attend<H>(a.problem, piece, results[threadIdx.x / kWarpSize]);
    if (list.is_done()) LetNextKernelStart();
    __syncthreads();
    JoinWarps<H>(a, piece, results);
    if (kIsFixed || list.is_done()) return;
    __syncthreads();
  }
}

class SplitAttention : public AttentionMethod {
 public:
  SplitAttention(const AttentionProblem& p, const DeviceFacts& device, int rows,
                 int load)
      : scheduler_(p, kPace, CeilDiv(rows, kRows), device, load, false) {
    launcher_ =
        p.type == FloatType::kFloat16 ? ForType<Half>(p) : ForType<Bfloat16>(p);
  }

  uint64_t WorkspaceBytes() const override {
    return scheduler_.WorkspaceBytes();
  }

  void Run(const AttentionProblem& problem, void* workspace,
           void* stream) const override {
    SplitArguments arguments{problem, scheduler_.Start(workspace, stream)};
    launcher_(&arguments, stream);
    scheduler_.Join(problem, arguments.schedule, stream);
  }

 private:
  template <typename T>
  Launcher ForType(const AttentionProblem& p) const {
    const int depth = std::max(p.depth, p.width);
    return p.format == CacheFormat::kE4m3
               ? ForFormat<T, CacheFormat::kE4m3>(depth)
           : p.format == CacheFormat::kE5m2
               ? ForFormat<T, CacheFormat::kE5m2>(depth)
               : ForFormat<T, CacheFormat::kLikeQueries>(depth);
  }

  template <typename T, CacheFormat kFormat>
  Launcher ForFormat(int depth) const {
    return depth <= 64    ? For<Heads<T, 64, kFormat>>()
           : depth <= 128 ? For<Heads<T, 128, kFormat>>()
                          : For<Heads<T, kMaxHead, kFormat>>();
  }

  template <typename H>
  Launcher For() const {
    const Schedule& s = scheduler_.schedule();
    return Launcher(
        Symbol(s.is_fixed ? SplitKernel<H, !H::kIsFp8> : SplitKernel<H, false>),
        s.blocks, H::kWarps * kWarpSize, 1,
        {H::kWarps * kStages * H::kStageBytes, 1, s.leaves_room});
  }

  Scheduler scheduler_;
  Launcher launcher_;
};

}  // namespace

AttentionMethodPtr MakeSplitAttention(const AttentionProblem& problem,
                                      const DeviceFacts& device, int rows,
                                      int load) {
  return std::make_unique<SplitAttention>(problem, device, rows, load);
}

}  // namespace infini_ops
