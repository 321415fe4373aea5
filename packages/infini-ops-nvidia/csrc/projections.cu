// A decoder's fused products, for few rows. They only stream the weights
// through once, so a block takes a few pairs of their rows over all of K.

#include "activation_formulas.cuh"
#include "driver.h"
#include "instructions.cuh"
#include "pack.cuh"
#include "projections.h"
#include "row_team.cuh"
#include "weight_stream.cuh"

namespace infini_ops {
namespace {

constexpr int kMaxRows = 32;
constexpr int kInFlight = 4;
constexpr int kMaxVectorThreads = 256;
constexpr int64_t kPrefetchedBytes = 32 << 10;  // For each multiprocessor.
constexpr int64_t kPrefetchedOfLongRow = 4096;

const Knob kVectorWarps{"warps", {1, 2, 4, 8}};
const Knob kMatrixWarps{"warps", {8, 16}};

struct ProjectionArguments : Projections {
  int prefetched_pairs, prefetched_bytes;
};

__device__ char* At(const Strided& tensor, int row, int column) {
  return tensor.data + row * tensor.row_step + column * tensor.column_step;
}

template <typename T>
__device__ T LoadIfPresent(const Strided& tensor, int row, int column) {
  return tensor.data ? *reinterpret_cast<const T*>(At(tensor, row, column))
                     : T(0.0f);
}

// Past the end it repeats the last, so that loads need no bounds.
class Pair {
 public:
  __device__ Pair(const Projections& p, int index) : exists_(index < p.pairs) {
    index = min(index, p.pairs - 1);
    if (p.gate != GateKind::kNone) {
      parts_[0] = 0, parts_[1] = 1;
      columns_[0] = columns_[1] = index;
      return;
    }
    parts_[0] = parts_[1] =
        (index >= p.parts[1].first_pair) + (index >= p.parts[2].first_pair);
    const Projection& part = p.parts[parts_[0]];
    columns_[0] = 2 * (index - part.first_pair);
    columns_[1] = min(columns_[0] + 1, part.width - 1);
  }

  __device__ bool exists() const { return exists_; }

  __device__ const char* Weights(const Projections& p, int half) const {
    return At(p.parts[parts_[half]].weight, columns_[half], 0);
  }

  // As they are stored, so that nothing waits for them before `Store`.
  template <typename T>
  struct Addends {
    T biases[2], residuals[2];
  };

  template <typename T>
  __device__ Addends<T> Load(const Projections& p, int row) const {
    Addends<T> addends;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      addends.biases[i] =
          LoadIfPresent<T>(p.parts[parts_[i]].bias, 0, columns_[i]);
      addends.residuals[i] = LoadIfPresent<T>(p.residual, row, columns_[i]);
    }
    return addends;
  }

  template <typename T>
  __device__ void Store(const Projections& p, int row, float first,
                        float second, const Addends<T>& addends) const {
    first += float(addends.biases[0]) + float(addends.residuals[0]);
    second += float(addends.biases[1]) + float(addends.residuals[1]);
    const Strided& out = p.parts[parts_[0]].out;
    if (p.gate == GateKind::kNone) {
      *reinterpret_cast<T*>(At(out, row, columns_[1])) = T(second);
    } else {
      first = second * (p.gate == GateKind::kSilu   ? Silu<T>(first)
                        : p.gate == GateKind::kGelu ? Gelu<T>(first)
                                                    : GeluTanh<T>(first));
    }
    *reinterpret_cast<T*>(At(out, row, columns_[0])) = T(first);
  }

 private:
  bool exists_;
  int parts_[2], columns_[2];
};

struct Sums {
  float first, second, squares;

  __device__ Sums operator()(Sums a, Sums b) const {
    return {a.first + b.first, a.second + b.second, a.squares + b.squares};
  }
};

// Sums a thread's packs: of the two weights, the input, and the norm's weight.
template <typename T, bool kNorms>
class ScalarDots {
 public:
  __device__ void Add(const uint4 (&words)[4], float weight_offset) {
    Pack<T, 16 / sizeof(T)> values[4];
    memcpy(values, words, sizeof(values));
#pragma unroll
    for (int j = 0; j < 16 / sizeof(T); ++j) {
      float x = float(values[2].Get(j));
      if (kNorms) {
        sums_.squares += x * x;
        x *= float(values[3].Get(j)) + weight_offset;
      }
      sums_.first += x * float(values[0].Get(j));
      sums_.second += x * float(values[1].Get(j));
    }
  }

  __device__ Sums sums() const { return sums_; }

 private:
  Sums sums_{};
};

// The same in a tenth of the instructions, as the diagonal of a warp's matrix
// product. With a norm it is for bf16 alone: fp16 could overflow.
template <typename T, bool kNorms>
class DiagonalDots {
 public:
  __device__ void Add(const uint4 (&words)[4], float weight_offset) {
    uint4 x = words[2];
    if constexpr (kNorms) {
      MultiplyAddPacks<T>(squares_, x, x, x);
      __nv_bfloat162 pairs[2][4], offset = __float2bfloat162_rn(weight_offset);
      memcpy(pairs, words + 2, sizeof(pairs));
#pragma unroll
      for (int j = 0; j < 4; ++j)
        pairs[0][j] = __hfma2(pairs[0][j], pairs[1][j], pairs[0][j] * offset);
      memcpy(&x, pairs[0], sizeof(x));
    }
    MultiplyAddPacks<T>(products_, words[0], words[1], x);
  }

  __device__ Sums sums() const {
    const int g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
    if (g / 2 != t) return {};
    return g % 2 ? Sums{products_[1], products_[3], squares_[1]}
                 : Sums{products_[0], products_[2], squares_[0]};
  }

 private:
  float products_[4] = {}, squares_[4] = {};
};

// One row, and a block to each pair. The norm's scale is applied last, so it
// needs no pass of its own.
template <typename T, bool kNorms>
__global__ void __launch_bounds__(kMaxVectorThreads, 3)
    PairKernel(const __grid_constant__ ProjectionArguments p) {
  constexpr bool kIsDiagonal =
      kNorms ? std::is_same_v<T, Bfloat16> : sizeof(T) == 2;
  const Pair pair(p, blockIdx.x);
  const char* rows[2] = {pair.Weights(p, 0), pair.Weights(p, 1)};
  const int packs = p.depth / int(16 / sizeof(T));
  LetNextKernelStart();
  // Keeps the memory busy while the small kernels before this one run.
  if (threadIdx.x == 0 && blockIdx.x < p.prefetched_pairs) {
    PrefetchToL2(rows[0], p.prefetched_bytes);
    PrefetchToL2(rows[1], p.prefetched_bytes);
  }
  if (kNorms && threadIdx.x == 0 && blockIdx.x == 0)
    PrefetchToL2(p.norm_weight.data, 16 * packs);
  uint4 words[kInFlight][4] = {};
  const auto load_weights = [&](int first) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int index = first + threadIdx.x + i * blockDim.x;
      words[i][0] = LoadOnce(rows[0] + 16 * index, index < packs);
      words[i][1] = LoadOnce(rows[1] + 16 * index, index < packs);
    }
  };
  if (!p.has_constant_weights) WaitForPreviousKernel();
  load_weights(0);
  WaitForPreviousKernel();
  Pair::Addends<T> addends;
  if (threadIdx.x == 0) addends = pair.Load<T>(p, 0);
  std::conditional_t<kIsDiagonal, DiagonalDots<T, kNorms>,
                     ScalarDots<T, kNorms>>
      dots;
  for (int first = 0;;) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int index = first + threadIdx.x + i * blockDim.x;
      words[i][2] = LoadCached(p.input.data + 16 * index, index < packs);
      words[i][3] =
          LoadCached(p.norm_weight.data + 16 * index, kNorms && index < packs);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) dots.Add(words[i], p.weight_offset);
    first += kInFlight * blockDim.x;
    if (first >= packs) break;
    load_weights(first);
  }
  const Sums sums = ReduceInBlock(dots.sums(), Sums{});
  if (threadIdx.x != 0) return;
  const float scale = kNorms ? rsqrtf(sums.squares / p.depth + p.eps) : 1;
  pair.Store(p, 0, sums.first * scale, sums.second * scale, addends);
}

// Several rows, and a block to `8 * kTiles` pairs.
template <typename T, int kTiles, int kRows>
__global__ void __launch_bounds__(4 * kTiles * kWarpSize)
    TileKernel(const __grid_constant__ ProjectionArguments p) {
  using Stream = WeightStream<T, kTiles, kRows>;
  constexpr int kPairs = Stream::kPart;
  extern __shared__ __align__(128) char ring[];
  const int first = blockIdx.x * kPairs;
  if (!p.has_constant_weights) WaitForPreviousKernel();
  const Stream stream(
      ring, p.depth, sizeof(T),
      [&](int half, int index) {
        return Pair(p, first + index).Weights(p, half);
      },
      [&](int row) -> const char* {
        return row < p.rows ? At(p.input, row, 0) : nullptr;
      },
      FollowPreviousKernel);
  const int index = threadIdx.x % kPairs;
  const Pair pair(p, first + index);
  if (!pair.exists()) return;
  for (int row = threadIdx.x / kPairs; row < p.rows;
       row += Stream::kThreads / kPairs) {
    pair.Store(p, row, stream.Sum(row, index), stream.Sum(row, kPairs + index),
               pair.Load<T>(p, row));
  }
}

class FusedProjections : public Kernel {
 public:
  explicit FusedProjections(const Request& request)
      : reader_(request, kMaxRows) {
    const Projections& p = reader_.layout();
    const int multiprocessors =
        DeviceFacts::Of(request.call.device_id).multiprocessors;
    if (p.rows != 1 &&
        (reader_.has_norm() || reader_.type() == FloatType::kFloat32)) {
      Decline("takes `norm_weight` and float32 for one row only");
    }
    launcher_ = VisitFloat(reader_.type(), [&](auto element) {
      using T = decltype(element);
      if constexpr (sizeof(T) == 2) {
        if (p.rows != 1) return ForTiles<T>(request, multiprocessors);
      }
      return ForPairs<T>(request, multiprocessors);
    });
  }

  Variants Alternatives() const {
    return (reader_.layout().rows == 1 ? kVectorWarps : kMatrixWarps)
        .Besides(plain_warps_);
  }

  void Run(const InfiniOpsCall& call) const override {
    ProjectionArguments arguments{reader_.With(call), prefetched_pairs_,
                                  prefetched_bytes_};
    launcher_(&arguments, call.stream);
  }

 private:
  template <typename T>
  Launcher ForPairs(const Request& request, int multiprocessors) {
    const Projections& p = reader_.layout();
    const int64_t budget = kPrefetchedBytes * multiprocessors,
                  row_bytes = p.depth * sizeof(T);
    prefetched_bytes_ = 2 * p.pairs * row_bytes <= budget
                            ? row_bytes
                            : std::min(row_bytes, kPrefetchedOfLongRow);
    prefetched_pairs_ =
        p.has_constant_weights ? 0 : budget / (2 * prefetched_bytes_);
    // Enough for each thread to have all its loads in flight at once.
    const int64_t most = p.pairs < 32 * multiprocessors ? 8 : 2;
    plain_warps_ = 1;
    while (plain_warps_ < most &&
           plain_warps_ * kWarpSize * kInFlight * 16 < row_bytes)
      plain_warps_ *= 2;
    return Launcher(
        Symbol(reader_.has_norm() ? PairKernel<T, true> : PairKernel<T, false>),
        p.pairs, kVectorWarps.Read(request, plain_warps_) * kWarpSize, 1,
        kStartsEarly);
  }

  template <typename T>
  Launcher ForTiles(const Request& request, int multiprocessors) {
    const Projections& p = reader_.layout();
    // Fewer tiles read the input more often, but leave no multiprocessor idle.
    plain_warps_ = p.pairs < 20 * multiprocessors ? 8 : 16;
    return kMatrixWarps.Read(request, plain_warps_) == 8 ? ForTiles<T, 2>()
                                                         : ForTiles<T, 4>();
  }

  template <typename T, int kTiles>
  Launcher ForTiles() const {
    const Projections& p = reader_.layout();
    return p.rows <= 8    ? ForTiles<T, kTiles, 8>()
           : p.rows <= 16 ? ForTiles<T, kTiles, 16>()
                          : ForTiles<T, kTiles, 32>();
  }

  template <typename T, int kTiles, int kRows>
  Launcher ForTiles() const {
    using Stream = WeightStream<T, kTiles, kRows>;
    return Launcher(Symbol(TileKernel<T, kTiles, kRows>),
                    CeilDiv(reader_.layout().pairs, Stream::kPart),
                    Stream::kThreads, 1,
                    {Stream::kBytes, 1, /*starts_early=*/true});
  }

  ProjectionReader reader_;
  int plain_warps_, prefetched_pairs_ = 0, prefetched_bytes_ = 0;
  Launcher launcher_;
};

KernelPtr PrepareProjections(const Request& request) {
  return std::make_unique<FusedProjections>(request);
}

Variants ProjectionVariants(const Request& request) {
  return FusedProjections(request).Alternatives();
}

const Serves kProjectionEntries{
    {op::fused_linear::kOperator, op::gated_linear::kOperator,
     op::qkv_linear::kOperator},
    PrepareProjections,
    ProjectionVariants};

}  // namespace
}  // namespace infini_ops
