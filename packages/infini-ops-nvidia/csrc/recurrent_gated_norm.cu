// `rms_norm_gated` for a decoding step's few short rows, with a warp to each.

#include "pack.cuh"
#include "row_team.cuh"
#include "strided.cuh"
#include "walk.h"

namespace infini_ops {
namespace {

using namespace op::rms_norm_gated;

constexpr int kWarps = 4, kHeld = 4;

struct GatedNormArguments {
  Line out, x, g;
  Strided<1> weight, bias;
  Walk rows;  // Of the first three.
  int width;
  float eps;
};

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    GatedNormKernel(const __grid_constant__ GatedNormArguments a) {
  const uint64_t row = uint64_t{blockIdx.x} * kWarps + threadIdx.y;
  const int width = row < a.rows.count ? a.width : 0;
  Position at = a.rows.At(row);
#pragma unroll
  for (int64_t& offset : at.offsets) offset = Settled(offset);
  if (const int index = threadIdx.x * kHeld; index < width)
    a.weight.Prefetch(index), a.bias.Prefetch(index);
  FollowPreviousKernel();

  T values[kHeld] = {}, gates[kHeld];
  uint32_t weights[kHeld], biases[kHeld];
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int index = first + i * kWarpSize;
      if (index >= width) continue;
      values[i] = a.x.At<T>(at.offsets[1], index);
      gates[i] = a.g.At<T>(at.offsets[2], index);
      weights[i] = a.weight.Bits(index), biases[i] = a.bias.Bits(index);
    }
  };
  load(threadIdx.x);
  float sum = 0;
#pragma unroll 1
  for (int i = threadIdx.x + kHeld * kWarpSize; i < width; i += kWarpSize) {
    const float value = float(a.x.At<T>(at.offsets[1], i));
    sum += value * value;
  }
#pragma unroll
  for (const T value : values) sum += float(value) * float(value);
  const float scale =
      rsqrtf(__fdividef(ReduceLanes(sum, kWarpSize, Sum{}), width) + a.eps);
#pragma unroll 1
  for (int first = threadIdx.x; first < width;
       load(first += kHeld * kWarpSize)) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int index = first + i * kWarpSize;
      if (index >= width) continue;
      const float weight = a.weight.data ? a.weight.Value(weights[i]) : 1,
                  norm = float(values[i]) * scale * weight +
                         a.bias.Value(biases[i]),
                  gate = float(gates[i]);
      a.out.At<T>(at.offsets[0], index) = T(norm * TimesSigmoid<T>(gate, gate));
    }
  }
}

KernelPtr PrepareGatedNorm(const Request& request) {
  const InfiniOpsValue* values = request.call.values;
  const View out = View::Of(values[kOut]), x = View::Of(values[kX]),
             g = View::Of(values[kG]);
  const int last = x.rank() - 1;
  if (x.shape[last] > kMaxWidth) Decline("takes rows of up to 2^30");
  const GatedNormArguments planned{
      Line::Of(out, 1),
      Line::Of(x, 1),
      Line::Of(g, 1),
      Strided<1>::Of(values[kWeight]),
      Strided<1>::Of(values[kBias]),
      Walk::Over(Coalesce({out.Select(last), x.Select(last), g.Select(last)})),
      int(x.shape[last])};
  const void* symbol = VisitFloat(x.float_type(), [](auto element) {
    return Symbol(GatedNormKernel<decltype(element)>);
  });
  const Launcher launcher(symbol, CeilDiv(planned.rows.count, kWarps),
                          kWarpSize, kWarps, kStartsEarly);
  return KernelOf([=](const InfiniOpsCall& call) {
    GatedNormArguments a = planned;
    a.out.data = DataOf(call.values[kOut]), a.x.data = DataOf(call.values[kX]);
    a.g.data = DataOf(call.values[kG]);
    a.weight.data = DataOrNull(call.values[kWeight]);
    a.bias.data = DataOrNull(call.values[kBias]);
    a.eps = NumberOf(call.values[kEps]);
    launcher(&a, call.stream);
  });
}

const Serves kGatedNormEntries{{kOperator}, PrepareGatedNorm};

}  // namespace
}  // namespace infini_ops
