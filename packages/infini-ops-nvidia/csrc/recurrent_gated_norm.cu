// `rms_norm_gated` for a decoding step's few short rows, with a thread to each
// element.

#include "pack.cuh"
#include "parameters.cuh"
#include "row_team.cuh"
#include "strided.cuh"
#include "walk.h"

namespace infini_ops {
namespace {

using namespace op::rms_norm_gated;

struct GatedNormArguments {
  Line out, x, g;
  Strided<1> weight, bias;
  Walk rows;  // Of the first three.
  int width;
  float eps;
};

template <typename T>
__global__ void __launch_bounds__(kMaxThreads)
    GatedNormKernel(const __grid_constant__ GatedNormArguments a) {
  const uint64_t row = uint64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int width = row < a.rows.count ? a.width : 0, first = threadIdx.x;
  Position at = a.rows.At(row);
#pragma unroll
  for (int64_t& offset : at.offsets) offset = Settled(offset);
  if (first < width) a.weight.Prefetch(first), a.bias.Prefetch(first);
  Touch(a);
  FollowPreviousKernel();

  T value(0), gate;
  uint32_t weight, bias;
  const auto load = [&](int i) {
    if (i >= width) return;
    value = a.x.At<T>(at.offsets[1], i), gate = a.g.At<T>(at.offsets[2], i);
    weight = a.weight.Bits(i), bias = a.bias.Bits(i);
  };
  load(first);
  float sum = float(value) * float(value);
#pragma unroll 1
  for (int i = first + blockDim.x; i < width; i += blockDim.x) {
    const float later = float(a.x.At<T>(at.offsets[1], i));
    sum += later * later;
  }
  const float scale =
      rsqrtf(__fdividef(ReduceInBlock(sum, Sum{}), width) + a.eps);
#pragma unroll 1
  for (int i = first; i < width; load(i += blockDim.x)) {
    const float norm =
        float(value) * scale * (a.weight.data ? a.weight.Value(weight) : 1) +
        a.bias.Value(bias);
    a.out.At<T>(at.offsets[0], i) =
        T(norm * TimesSigmoid<T>(float(gate), float(gate)));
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
  const Launcher launcher =
      RowTeam::Of(planned.width, kMaxThreads, 1)
          .Launch(symbol, planned.rows.count, /*starts_early=*/true);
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
