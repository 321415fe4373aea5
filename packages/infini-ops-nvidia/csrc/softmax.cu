// The three softmaxes. A row's exponentials stay in registers, across a cluster
// if it is wide; only what does not fit is read again.

#include "kernel.h"
#include "pack.cuh"
#include "partition.h"
#include "row_team.cuh"
#include "walk.h"

namespace infini_ops {
namespace {

const Knob kBlockThreads{"threads", {256, 512, kMaxThreads}};
constexpr int kPlainThreads = 256;
constexpr int kBatchedThreads = 256;

__host__ __device__ constexpr int HeldPacks(int count) {
  return count == 1 ? 16 : 4;
}

struct SoftmaxArguments {
  char* out;
  const char* input;
  int64_t out_step;  // Bytes from one pack of a row to the next.
  int64_t input_step;
  int64_t seen_by_first;  // Columns that query 0 keeps.
  int packs;
  float scale;
  RowTeam team;
  Walk rows;  // Its third offset is the row's query, if it is causal.
};

__device__ float Exp(float x) { return Exp2(x * kLog2E); }

// The sum of `exp(x - peak)`.
struct Mass {
  float peak, sum;
};

struct Join {
  __device__ Mass operator()(Mass a, Mass b) const {
    const float peak = fmaxf(a.peak, b.peak);
    return {peak, a.sum * Exp(a.peak - peak) + b.sum * Exp(b.peak - peak)};
  }
};

template <int kCount>
__device__ float PeakOf(const float (&values)[kCount], float peak) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) peak = fmaxf(peak, values[i]);
  return peak;
}

// Replaces each value by its exponential, and returns their sum.
template <int kCount>
__device__ float Exponentiate(float (&values)[kCount], float peak) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) sum += values[i] = Exp(values[i] - peak);
  return sum;
}

// A row that the team cannot hold is taken in batches, and all but the last
// twice.
template <typename T, int kCount, bool kBatched>
__global__ void __launch_bounds__(kBatched ? kBatchedThreads : kMaxThreads,
                                  kBatched ? 3 : 1)
    SoftmaxKernel(const __grid_constant__ SoftmaxArguments a) {
  using Values = Pack<T, kCount>;
  constexpr int kHeld = HeldPacks(kCount);
  const uint64_t row = a.team.row();
  const Position at = a.rows.At(row);
  const int member = a.team.member(), members = a.team.size();
  // Threads past the last row still take part in the barriers.
  const int packs = row < a.rows.count ? a.packs : 0;
  const int seen = max(int64_t{0}, min(a.seen_by_first + at.offsets[2],
                                       int64_t{packs * kCount}));
  const char* input = a.input + at.offsets[1];
  char* out = a.out + at.offsets[0];

  const auto load = [&](int index) {
    return index * kCount < seen
               ? *reinterpret_cast<const Values*>(input + index * a.input_step)
               : Values{};
  };
  const auto hide = [&](int index, float* values, float filler) {
    if ((index + 1) * kCount <= seen) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (index * kCount + i >= seen) values[i] = filler;
    }
  };
  const auto widen = [&](int index, Values pack, float* values) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values[i] = __fmul_rn(float(pack.Get(i)), a.scale);
    hide(index, values, -INFINITY);
  };
  const auto store = [&](int index, float* values, float factor) {
    Values pack{};
    if (index * kCount < seen) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] *= factor;
      hide(index, values, 0);
#pragma unroll
      for (int i = 0; i < kCount; ++i) pack.Set(i, T(values[i]));
    }
    *reinterpret_cast<Values*>(out + index * a.out_step) = pack;
  };
  const auto index_of = [&](int p) { return member + p * members; };

  float held[kHeld][kCount];
  Values loaded[kHeld];
  const auto prefetch = [&](int first) {
#pragma unroll
    for (int p = 0; p < kHeld; ++p) {
      const int index = index_of(first + p);
      if (index * kCount < seen)
        asm volatile(
            "prefetch.global.L2 [%0];" ::"l"(input + index * a.input_step));
    }
  };
  const auto take = [&](int first, bool prefetches) {
#pragma unroll
    for (int p = 0; p < kHeld; ++p) loaded[p] = load(index_of(first + p));
    if (prefetches && threadIdx.x % 8 == 0) prefetch(first + kHeld);
    Mass mass{kLowest, 0};
#pragma unroll
    for (int p = 0; p < kHeld; ++p) {
      if (index_of(first + p) * kCount >= seen) continue;
      widen(index_of(first + p), loaded[p], held[p]);
      mass.peak = PeakOf(held[p], mass.peak);
    }
#pragma unroll
    for (int p = 0; p < kHeld; ++p) {
      if (index_of(first + p) * kCount < seen)
        mass.sum += Exponentiate(held[p], mass.peak);
    }
    return mass;
  };
  Mass mass{kLowest, 0}, own = mass;
  int first = 0;
#pragma unroll 1
  for (;; first += kHeld) {
    own = take(first, kBatched);
    mass = Join{}(mass, own);
    if (!kBatched || index_of(first + kHeld) >= packs) break;
  }
  mass = Reduce(a.team, mass, Join{});

  // Backwards, so that the first batches to be read again are the likeliest in
  // L2.
  const float inverse = 1 / mass.sum;
#pragma unroll 1
  for (;; own = take(first -= kHeld, false)) {
    const float factor = Exp(own.peak - mass.peak) * inverse;
#pragma unroll
    for (int p = 0; p < kHeld; ++p) {
      if (index_of(first + p) < packs)
        store(index_of(first + p), held[p], factor);
    }
    if (!kBatched || first == 0) break;
  }
}

class Softmax : public Kernel {
 public:
  explicit Softmax(const Request& request)
      : is_scaled_(request.operator_name == "scaled_softmax") {
    const InfiniOpsValue* values = request.call.values;
    const int64_t dim = request.operator_name == "softmax"
                            ? values[op::softmax::kDim].as.integer
                            : -1;
    const View input = View::Of(values[op::softmax::kInput]).MovedLast(dim);
    const View out = View::Of(OutputOf(request.call)).MovedLast(dim);
    const FloatType type = input.float_type();
    const int last = input.rank() - 1;
    const int64_t width = input.shape[last];
    if (width > kMaxWidth) Decline("a row is too wide");

    View queries{
        {INFINI_OPS_UINT, 8, 1}, input.Select(last).shape, Sizes(last, 0), 1};
    arguments_.seen_by_first = width;
    if (request.operator_name == "causal_softmax") {
      queries.strides.back() = 1;
      arguments_.seen_by_first = width - queries.shape.back() + 1;
    }
    const bool packed = input.HasPackedRows() && out.HasPackedRows();
    const int pack = packed ? 16 / input.element_bytes() : 1;
    arguments_.out_step = out.step(last) * pack;
    arguments_.input_step = input.step(last) * pack;
    arguments_.packs = width / pack;
    arguments_.rows =
        Walk::Over(Coalesce({out.Select(last), input.Select(last), queries}));
    wanted_threads_ = CeilDiv(arguments_.packs, HeldPacks(pack));
    arguments_.team = RowTeam::Of(
        wanted_threads_, kBlockThreads.Read(request, kPlainThreads),
        RowTeam::MaxBlocks(DeviceFacts::Of(request.call.device_id)));
    const bool batched =
        arguments_.team.threads * arguments_.team.blocks < wanted_threads_;
    if (batched)
      arguments_.team.threads =
          std::min(arguments_.team.threads, kBatchedThreads);
    const void* symbol = VisitFloat(type, [&](auto element) {
      using T = decltype(element);
      constexpr int kCount = 16 / sizeof(T);
      if (!packed)
        return Symbol(batched ? SoftmaxKernel<T, 1, true>
                              : SoftmaxKernel<T, 1, false>);
      return Symbol(batched ? SoftmaxKernel<T, kCount, true>
                            : SoftmaxKernel<T, kCount, false>);
    });
    launcher_ = arguments_.team.Launch(symbol, arguments_.rows.count);
  }

  Variants Alternatives() const {
    return wanted_threads_ > kPlainThreads
               ? kBlockThreads.Besides(kPlainThreads)
               : Variants{};
  }

  void Run(const InfiniOpsCall& call) const override {
    SoftmaxArguments arguments = arguments_;
    arguments.out = DataOf(OutputOf(call));
    arguments.input = DataOf(call.values[op::softmax::kInput]);
    arguments.scale =
        is_scaled_ ? NumberOf(call.values[op::scaled_softmax::kScale]) : 1;
    launcher_(&arguments, call.stream);
  }

 private:
  bool is_scaled_;
  int64_t wanted_threads_;
  SoftmaxArguments arguments_{};
  Launcher launcher_;
};

KernelPtr PrepareSoftmax(const Request& request) {
  return std::make_unique<Softmax>(request);
}

Variants SoftmaxVariants(const Request& request) {
  return Softmax(request).Alternatives();
}

const Serves kSoftmaxEntries{
    {op::softmax::kOperator, op::scaled_softmax::kOperator,
     op::causal_softmax::kOperator},
    InAnyPartition<PrepareSoftmax>,
    SoftmaxVariants};

}  // namespace
}  // namespace infini_ops
