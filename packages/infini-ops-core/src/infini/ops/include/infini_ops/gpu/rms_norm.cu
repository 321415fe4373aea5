// The three RMS norms. A row stays in registers between its sum and its
// scaling, so it is read once; only what does not fit is read again.

#include "kernel.h"
#include "norm_roles.h"
#include "pack.cuh"
#include "row_team.cuh"
#include "walk.h"

namespace infini_ops {
namespace {

constexpr int kHeldPacks = 4, kFewPacks = 2;

const Knob kPacksPerThread{"packs", {1, 2, kHeldPacks}};

struct RmsNormArguments {
  Line out, input, weight, residual, total;
  int64_t packs;
  float inverse_width;
  float eps, weight_offset;
  Walk rows;        // Of `out`, `input` and `residual`.
  Walk total_rows;  // Of `out` and `total`, in the same order.
};

template <typename T, int kCount>
__device__ float SumOfSquares(const Pack<T, kCount>& pack) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float value = float(pack.Get(i));
    sum += value * value;
  }
  return sum;
}

template <typename T, typename W, int kCount, bool kAdds>
__global__ void __launch_bounds__(kMaxThreads)
    RmsNormKernel(const __grid_constant__ RmsNormArguments a) {
  using Values = Pack<T, kCount>;
  const uint64_t row = uint64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  // Threads past the last row still take part in the block's barrier.
  const int64_t packs = row < a.rows.count ? a.packs : 0;
  Position at = a.rows.At(row);
#pragma unroll
  for (int64_t& offset : at.offsets) offset = Settled(offset);
  const int64_t total_offset =
      kAdds ? Settled(a.total_rows.At(row).offsets[1]) : 0;
  const auto input = [&](int64_t index) {
    return a.input.At<Values>(at.offsets[1], index);
  };
  const auto residual = [&](int64_t index) {
    return kAdds ? a.residual.At<Values>(at.offsets[2], index) : Values{};
  };
  const auto add = [&](int64_t index, Values values, Values others) {
    if constexpr (kAdds) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        values.Set(i, T(float(values.Get(i)) + float(others.Get(i))));
      }
      a.total.At<Values>(total_offset, index) = values;
    }
    return values;
  };
  const int64_t first_reread = threadIdx.x + kHeldPacks * blockDim.x;

  FollowPreviousKernel();
  // A lone row would otherwise wait for memory twice, before and after its sum.
  const bool has_weight = a.weight.data != nullptr;
  const auto weight = [&](int64_t index) {
    return has_weight ? a.weight.At<Pack<W, kCount>>(0, index)
                      : Pack<W, kCount>{};
  };
  Pack<W, kCount> first_weights{};
  if (threadIdx.x < packs) first_weights = weight(threadIdx.x);
  Values held[kHeldPacks] = {}, added[kHeldPacks] = {};
#pragma unroll
  for (int p = 0; p < kHeldPacks; ++p) {
    const int index = threadIdx.x + p * blockDim.x;
    if (index < packs) held[p] = input(index), added[p] = residual(index);
  }
#pragma unroll
  for (int p = 0; p < kHeldPacks; ++p) {
    const int index = threadIdx.x + p * blockDim.x;
    if (kAdds && index < packs) held[p] = add(index, held[p], added[p]);
  }
  float sum = 0;
#pragma unroll 2
  for (int64_t index = first_reread; index < packs; index += blockDim.x) {
    sum += SumOfSquares(add(index, input(index), residual(index)));
  }
#pragma unroll
  for (int p = 0; p < kHeldPacks; ++p) sum += SumOfSquares(held[p]);
  const float scale =
      rsqrtf(ReduceInBlock(sum, Sum{}) * a.inverse_width + a.eps);

  const auto store = [&](int64_t index, Values values,
                         Pack<W, kCount> weights) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values.Set(i,
                 T(float(values.Get(i)) * scale *
                   (has_weight ? float(weights.Get(i)) + a.weight_offset : 1)));
    }
    a.out.At<Values>(at.offsets[0], index) = values;
  };
#pragma unroll
  for (int p = 0; p < kHeldPacks; ++p) {
    const int index = threadIdx.x + p * blockDim.x;
    if (index < packs)
      store(index, held[p], p == 0 ? first_weights : weight(index));
  }
#pragma unroll 1
  for (int64_t index = first_reread; index < packs; index += blockDim.x) {
    store(index, kAdds ? a.total.At<Values>(total_offset, index) : input(index),
          weight(index));
  }
}

// A block to a row of at most `kFewPacks` for each thread. With few rows the
// time is that of the instructions after the wait, so all addresses are made
// before.
template <typename T, bool kAdds>
__global__ void __launch_bounds__(kMaxThreads)
    FewRowsKernel(const __grid_constant__ RmsNormArguments a) {
  constexpr int kCount = 16 / sizeof(T);
  using Values = Pack<T, kCount>;
  __shared__ float partial[kMaxThreads / kWarpSize];
  const auto own = [&](const Line& line, int64_t offset) {
    const auto* first = &line.At<Values>(offset, 0) + threadIdx.x;
    return reinterpret_cast<Values*>(Settled(reinterpret_cast<int64_t>(first)));
  };
  const Position at = a.rows.At(blockIdx.x);
  Values *out = own(a.out, at.offsets[0]), *input = own(a.input, at.offsets[1]),
         *residual = own(a.residual, at.offsets[2]), *weight = own(a.weight, 0),
         *total = own(a.total, a.total_rows.At(blockIdx.x).offsets[1]);
  const int left = a.packs - threadIdx.x, step = blockDim.x;

  FollowPreviousKernel();
  Values held[kFewPacks] = {}, added[kFewPacks] = {}, weights[kFewPacks];
#pragma unroll
  for (int p = 0; p < kFewPacks; ++p) {
    if (p * step >= left) continue;
    held[p] = input[p * step], weights[p] = weight[p * step];
    if (kAdds) added[p] = residual[p * step];
  }
  float values[kFewPacks][kCount], sums[2] = {};
#pragma unroll
  for (int p = 0; p < kFewPacks; ++p) {
#pragma unroll
    for (int i = 0; kAdds && i < kCount; ++i)
      held[p].Set(i, T(float(held[p].Get(i)) + float(added[p].Get(i))));
    if (kAdds && p * step < left) total[p * step] = held[p];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[p][i] = float(held[p].Get(i));
      sums[i % 2] += values[p][i] * values[p][i];
    }
  }
  float sum = ReduceLanes(sums[0] + sums[1], kWarpSize, Sum{});
  const int lane = threadIdx.x % kWarpSize;
  if (lane == 0) partial[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  sum = ReduceLanes(lane * kWarpSize < step ? partial[lane] : 0, kWarpSize,
                    Sum{});
  const float scale = rsqrtf(sum * a.inverse_width + a.eps);
#pragma unroll
  for (int p = 0; p < kFewPacks; ++p) {
    if (p * step >= left) continue;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      held[p].Set(i, T(values[p][i] * scale *
                       (float(weights[p].Get(i)) + a.weight_offset)));
    out[p * step] = held[p];
  }
}

template <typename T, typename W>
const void* KernelSymbol(bool packed, bool adds) {
  constexpr int kCount = 16 / sizeof(T);
  if (adds) {
    return Symbol(packed ? RmsNormKernel<T, W, kCount, true>
                         : RmsNormKernel<T, W, 1, true>);
  }
  return Symbol(packed ? RmsNormKernel<T, W, kCount, false>
                       : RmsNormKernel<T, W, 1, false>);
}

class RmsNorm : public Kernel {
 public:
  explicit RmsNorm(const Request& request)
      : roles_(NormRoles::Of(request.operator_name)) {
    const InfiniOpsValue* values = request.call.values;
    const View input = View::Of(values[roles_.input]),
               out = View::Of(values[roles_.out]);
    const View residual = View::Of(values[roles_.residual]);
    const View total = View::Of(values[roles_.total]);
    const View weight = IsTensor(values[roles_.weight])
                            ? View::Of(values[roles_.weight])
                            : input;
    const FloatType type = input.float_type();
    const bool wide_weight = IsWeightWide(weight, input);
    bool packed = true;
    for (const View* view : {&input, &out, &residual, &total, &weight}) {
      packed &= view->HasPackedRows();
    }
    const int pack = packed ? 16 / input.element_bytes() : 1;
    const auto line = [&](const View& view) { return Line::Of(view, pack); };
    const int last = input.rank() - 1;
    arguments_ = {line(out),
                  line(input),
                  line(weight),
                  line(residual),
                  line(total),
                  input.shape[last] / pack,
                  static_cast<float>(1.0 / input.shape[last]),
                  0,
                  roles_.WeightOffset(request.call),
                  Walk::Over(Coalesce({out.Select(last), input.Select(last),
                                       residual.Select(last)})),
                  Walk::Over(Coalesce({out.Select(last), total.Select(last)}))};

    // Few rows cannot fill the GPU, so each is spread over more threads.
    const int64_t rows = arguments_.rows.count;
    const int64_t threads =
        CeilDiv(arguments_.packs, kFewPacks * kWarpSize) * kWarpSize;
    if (rows < 256 && request.variant.empty() && packed && !wide_weight &&
        IsTensor(values[roles_.weight]) && threads > 0 &&
        threads <= kMaxThreads) {
      const void* symbol = VisitFloat(type, [&](auto element) {
        using T = decltype(element);
        return Symbol(roles_.adds() ? FewRowsKernel<T, true>
                                    : FewRowsKernel<T, false>);
      });
      launcher_ =
          Launcher(symbol, rows, threads, 1, {0, 1, /*starts_early=*/true});
      return;
    }
    const int packs =
        kPacksPerThread.Read(request, rows < 256 ? 1 : kHeldPacks);
    const RowTeam team =
        RowTeam::Of(CeilDiv(arguments_.packs, packs), kMaxThreads, 1);
    const void* symbol = VisitFloat(type, [&](auto element) {
      using T = decltype(element);
      const bool adds = roles_.adds();
      return wide_weight ? KernelSymbol<T, float>(packed, adds)
                         : KernelSymbol<T, T>(packed, adds);
    });
    launcher_ = team.Launch(symbol, rows, /*starts_early=*/true);
  }

  void Run(const InfiniOpsCall& call) const override {
    RmsNormArguments arguments = arguments_;
    arguments.out.data = DataOf(call.values[roles_.out]);
    arguments.input.data = DataOf(call.values[roles_.input]);
    arguments.weight.data = DataOrNull(call.values[roles_.weight]);
    arguments.residual.data = DataOf(call.values[roles_.residual]);
    arguments.total.data = DataOf(call.values[roles_.total]);
    arguments.eps = static_cast<float>(NumberOf(call.values[roles_.eps]));
    launcher_(&arguments, call.stream);
  }

 private:
  NormRoles roles_;
  RmsNormArguments arguments_;
  Launcher launcher_;
};

KernelPtr PrepareRmsNorm(const Request& request) {
  return std::make_unique<RmsNorm>(request);
}

Variants RmsNormVariants(const Request&) { return {"packs2"}; }

const Serves kRmsNormEntries{{{op::rms_norm::kOperator, 3},
                              {op::add_rms_norm::kOperator, 2},
                              op::fused_add_rms_norm::kOperator},
                             PrepareRmsNorm,
                             RmsNormVariants};

}  // namespace
}  // namespace infini_ops
