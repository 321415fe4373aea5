// Products of at most 16 rows, which only stream `b` through once. A block
// takes a few columns of the result over all of K, so no partial sum leaves it.

#include "driver.h"
#include "instructions.cuh"
#include "matrix_terms.h"
#include "pack.cuh"
#include "row_team.cuh"

namespace infini_ops {
namespace {

constexpr int kMaxRows = 16;
constexpr int kInFlight = 4;
// For each multiprocessor. Twice as many bytes lose the gain.
constexpr int kPrefetchedColumns = 16;
constexpr int64_t kPrefetchedBytes = 4096;  // Of each.

const Knob kWarps{"warps", {2, 4, 8, 16}};

struct Matrix {
  char* data;
  int64_t row_step, column_step;

  static Matrix Of(const View& view) {
    return {nullptr, view.step(0), view.step(1)};
  }

  __device__ char* At(int row, int column) const {
    return data + row * row_step + column * column_step;
  }
};

struct FlatArguments {
  Matrix a, b, c, d;
  int m, n, k;
  int prefetched_columns, prefetched_bytes;
  float alpha, beta;
};

template <typename T>
__device__ void StoreResult(const FlatArguments& p, int row, int column,
                            float sum) {
  if (row >= p.m || column >= p.n) return;
  sum *= p.alpha;
  if (p.beta != 0)
    sum += p.beta * float(*reinterpret_cast<const T*>(p.c.At(row, column)));
  *reinterpret_cast<T*>(p.d.At(row, column)) = T(sum);
}

// One row, and a block to each column of `b`, which is dense along K.
template <typename T>
__global__ void __launch_bounds__(kMaxThreads / 2, 2)
    VectorKernel(const __grid_constant__ FlatArguments p) {
  constexpr int kCount = 16 / sizeof(T);
  const char* column = p.b.At(0, blockIdx.x);
  const int packs = p.k / kCount;
  LetNextKernelStart();
  // Keeps the memory busy while the small kernels before this one run.
  if (threadIdx.x == 0 && blockIdx.x < p.prefetched_columns)
    PrefetchToL2(column, p.prefetched_bytes);
  WaitForPreviousKernel();
  float sum = 0;
  for (int first = threadIdx.x; first < packs;
       first += kInFlight * blockDim.x) {
    uint4 weights[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int index = first + i * blockDim.x;
      weights[i] = LoadOnce(column + 16 * index, index < packs);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int index = first + i * blockDim.x;
      const uint4 words[2] = {weights[i],
                              LoadCached(p.a.data + 16 * index, index < packs)};
      Pack<T, kCount> values[2];
      memcpy(values, words, sizeof(words));
#pragma unroll
      for (int j = 0; j < kCount; ++j)
        sum += float(values[0].Get(j)) * float(values[1].Get(j));
    }
  }
  sum = ReduceInBlock(sum, Sum{});
  if (threadIdx.x == 0) StoreResult<T>(p, 0, blockIdx.x, sum);
}

// Columns of `b` as the tensor cores' wide operand, 32 terms at a time. A lane
// has the 8 terms from `term` on, of the columns that `Column` names.
struct DenseAlongK {
  static constexpr int kTiles = 1;
  uint4 packs[2 * kTiles];

  __device__ static int Column(int g, int index) { return 8 * index + g; }

  template <typename Visit>
  __device__ static void ForEachLoad(const FlatArguments& p, int first_column,
                                     int g, int term, Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int column = first_column + Column(g, i);
      visit(i, p.b.At(0, column) + 2 * term, column < p.n && term < p.k);
    }
  }

  __device__ void Load(int i, const char* address, bool wanted) {
    packs[i] = LoadOnce(address, wanted);
  }

  template <typename T>
  __device__ void MultiplyInto(float (&sums)[4], int tile, uint4 row) const {
    MultiplyAddPacks<T>(sums, packs[2 * tile], packs[2 * tile + 1], row);
  }
};

struct DenseAlongN {
  static constexpr int kTiles = 2;
  uint2 terms[8];

  __device__ static int Column(int g, int index) { return 4 * g + index; }

  template <typename Visit>
  __device__ static void ForEachLoad(const FlatArguments& p, int first_column,
                                     int g, int term, Visit visit) {
    const int column = first_column + Column(g, 0);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      visit(i, p.b.At(term + i, 0) + 2 * column, column < p.n && term < p.k);
  }

  __device__ void Load(int i, const char* address, bool wanted) {
    terms[i] = {};
    if (wanted) {
      asm volatile(
          "ld.global.nc.L1::no_allocate.L2::256B.v2.b32 {%0, %1}, [%2];"
          : "=r"(terms[i].x), "=r"(terms[i].y)
          : "l"(address));
    }
  }

  template <typename T>
  __device__ void MultiplyInto(float (&sums)[4], int tile, uint4 row) const {
    const auto word = [&](int i) { return tile ? terms[i].y : terms[i].x; };
    MultiplyAdd<T>(sums, FromTerms(word(0), word(1), word(2), word(3)),
                   {row.x, row.y});
    MultiplyAdd<T>(sums, FromTerms(word(4), word(5), word(6), word(7)),
                   {row.z, row.w});
  }
};

// Warps share out K. `kRowTiles` counts rows of `a` in eights.
template <typename T, typename Columns, int kRowTiles>
__global__ void __launch_bounds__(kMaxThreads / 2, 1)
    MatrixKernel(const __grid_constant__ FlatArguments p) {
  constexpr int kTiles = Columns::kTiles, kSteps = kInFlight,
                kSums = kTiles * kRowTiles * 4;
  const int warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize,
            lane = threadIdx.x % kWarpSize;
  const int g = lane / 4, t = lane % 4, first_column = blockIdx.x * 16 * kTiles;
  const int first_term = warp * 32 * kSteps + 8 * t;

  float sums[kTiles][kRowTiles][4] = {};
  for (int first = first_term; first - 8 * t < p.k;
       first += warps * 32 * kSteps) {
    Columns columns[kSteps];
    uint4 rows[kSteps][kRowTiles];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Columns::ForEachLoad(p, first_column, g, first + 32 * step,
                           [&](int i, const char* address, bool wanted) {
                             columns[step].Load(i, address, wanted);
                           });
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int term = first + 32 * step;
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        rows[step][r] = LoadCached(p.a.At(8 * r + g, 0) + 2 * term,
                                   8 * r + g < p.m && term < p.k);
      }
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kTiles * kRowTiles; ++i) {
        const int tile = i / kRowTiles, r = i % kRowTiles;
        columns[step].template MultiplyInto<T>(sums[tile][r], tile,
                                               rows[step][r]);
      }
    }
  }

  extern __shared__ float partial[];  // `[warps, kSums, lanes]`
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    partial[(warp * kSums + i) * kWarpSize + lane] =
        sums[i / 4 / kRowTiles][i / 4 % kRowTiles][i % 4];
  }
  __syncthreads();
  for (int i = warp; i < kSums; i += warps) {
    float sum = 0;
    for (int w = 0; w < warps; ++w)
      sum += partial[(w * kSums + i) * kWarpSize + lane];
    StoreResult<T>(
        p, i / 4 % kRowTiles * 8 + 2 * t + i % 2,
        first_column + Columns::Column(g, i / 4 / kRowTiles * 2 + i % 4 / 2),
        sum);
  }
}

class FlatProduct : public Kernel {
 public:
  explicit FlatProduct(const Request& request) : roles_(RolesOf(request)) {
    Terms terms(request.call, roles_);
    terms.FoldBatchIntoRows();
    const FloatType type = terms.d.float_type();
    if (terms.d.rank() > 2 || terms.d.shape[0] > kMaxRows)
      Decline("takes one product of at most 16 rows");
    const int64_t m = terms.d.shape[0], n = terms.d.shape[1],
                  k = terms.a.shape[1];
    if (k == 0 || std::max(n, k) > 1 << 26)
      Decline("takes sizes from 1 to 2^26");
    const bool along_k = terms.b.Transposed().HasPackedRows();
    if (!terms.a.HasPackedRows() || !(along_k || terms.b.HasPackedRows(8))) {
      Decline("the factors must be dense and aligned along a dimension");
    }
    const bool is_vector = m == 1 && along_k;
    if (type == FloatType::kFloat32 && !is_vector)
      Decline("takes float32 for one row of `linear` only");
    arguments_ = {Matrix::Of(terms.a),
                  Matrix::Of(terms.b),
                  terms.c ? Matrix::Of(*terms.c) : Matrix{},
                  Matrix::Of(terms.d),
                  int(m),
                  int(n),
                  int(k)};
    arguments_.prefetched_columns =
        kPrefetchedColumns *
        DeviceFacts::Of(request.call.device_id).multiprocessors;
    arguments_.prefetched_bytes =
        std::min(kPrefetchedBytes, k * terms.b.element_bytes());
    plain_warps_ = is_vector ? 2 : 8;
    const int warps = kWarps.Read(request, plain_warps_);
    launcher_ = VisitFloat(type, [&](auto element) {
      using T = decltype(element);
      if constexpr (sizeof(T) == 2) {
        if (!along_k) return Launch<T, DenseAlongN>(warps);
        if (!is_vector) return Launch<T, DenseAlongK>(warps);
      }
      return Launcher(Symbol(VectorKernel<T>), n, warps * kWarpSize, 1,
                      kStartsEarly);
    });
  }

  Variants Alternatives() const { return kWarps.Besides(plain_warps_); }

  void Run(const InfiniOpsCall& call) const override {
    FlatArguments arguments = arguments_;
    arguments.a.data = DataOf(call.values[roles_.a]);
    arguments.b.data = DataOf(call.values[roles_.b]);
    arguments.d.data = DataOf(OutputOf(call));
    arguments.alpha = NumberOr(call, roles_.alpha, 1);
    if (roles_.c != kAbsent) {
      arguments.c.data = DataOf(call.values[roles_.c]);
      arguments.beta = NumberOr(call, roles_.beta, 1);
    }
    launcher_(&arguments, call.stream);
  }

 private:
  // With an early start, these larger blocks would land unevenly.
  template <typename T, typename Columns>
  Launcher Launch(int warps) const {
    const int row_tiles = CeilDiv(arguments_.m, 8), threads = warps * kWarpSize;
    return Launcher(
        Symbol(row_tiles == 1 ? MatrixKernel<T, Columns, 1>
                              : MatrixKernel<T, Columns, 2>),
        CeilDiv(arguments_.n, 16 * Columns::kTiles), threads, 1,
        {int(threads * Columns::kTiles * row_tiles * sizeof(float[4]))});
  }

  Roles roles_;
  int plain_warps_;
  FlatArguments arguments_;
  Launcher launcher_;
};

KernelPtr PrepareFlatProduct(const Request& request) {
  return std::make_unique<FlatProduct>(request);
}

Variants FlatProductVariants(const Request& request) {
  return FlatProduct(request).Alternatives();
}

const Serves kFlatProductEntries{
    {op::gemm::kOperator, op::matmul::kOperator, op::mm::kOperator,
     op::addmm::kOperator, op::linear::kOperator},
    PrepareFlatProduct,
    FlatProductVariants};

}  // namespace
}  // namespace infini_ops
