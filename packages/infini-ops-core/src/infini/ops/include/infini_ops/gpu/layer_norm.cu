// `layer_norm`. A row stays in registers for its mean, its variance and its
// scaling; only what does not fit is read again.

#include "kernel.h"
#include "norm_roles.h"
#include "pack.cuh"
#include "row_team.cuh"
#include "walk.h"

namespace infini_ops {
namespace {

using namespace op::layer_norm;

constexpr int kHeldPacks = 4;

const Knob kPacksPerThread{"packs", {1, 2, kHeldPacks}};

struct LayerNormArguments {
  Line out, input, weight, bias;
  int64_t packs;
  float inverse_width;
  float eps;
  Walk rows;  // Of `out` and `input`.
};

// Another type gives the second sum shared memory of its own.
struct SecondSum : Sum {};

template <typename T, typename W, int kCount>
__global__ void __launch_bounds__(kMaxThreads)
    LayerNormKernel(const __grid_constant__ LayerNormArguments a) {
  using Values = Pack<T, kCount>;
  using Weights = Pack<W, kCount>;
  const uint64_t row = uint64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  // Threads past the last row still take part in the block's barriers.
  const int64_t packs = row < a.rows.count ? a.packs : 0;
  const Position at = a.rows.At(row);
  const int64_t out = Settled(at.offsets[0]), input = Settled(at.offsets[1]);
  FollowPreviousKernel();

  Values held[kHeldPacks] = {};
#pragma unroll
  for (int p = 0; p < kHeldPacks; ++p) {
    const int index = threadIdx.x + p * blockDim.x;
    if (index < packs) held[p] = a.input.At<Values>(input, index);
  }
  const auto for_each_pack = [&](auto visit) {
#pragma unroll
    for (int p = 0; p < kHeldPacks; ++p) {
      const int index = threadIdx.x + p * blockDim.x;
      if (index < packs) visit(index, held[p]);
    }
#pragma unroll 1
    for (int64_t index = threadIdx.x + kHeldPacks * blockDim.x; index < packs;
         index += blockDim.x) {
      visit(index, a.input.At<Values>(input, index));
    }
  };

  float sum = 0, squares = 0;
  for_each_pack([&](int64_t, Values values) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum += float(values.Get(i));
  });
  const float mean = ReduceInBlock(sum, Sum{}) * a.inverse_width;
  for_each_pack([&](int64_t, Values values) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float centred = float(values.Get(i)) - mean;
      squares += centred * centred;
    }
  });
  const float scale =
      rsqrtf(ReduceInBlock(squares, SecondSum{}) * a.inverse_width + a.eps);

  const bool has_weight = a.weight.data != nullptr,
             has_bias = a.bias.data != nullptr;
  for_each_pack([&](int64_t index, Values values) {
    const Weights weights =
        has_weight ? a.weight.At<Weights>(0, index) : Weights{};
    const Weights biases = has_bias ? a.bias.At<Weights>(0, index) : Weights{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float normal = (float(values.Get(i)) - mean) * scale;
      values.Set(i, T(normal * (has_weight ? float(weights.Get(i)) : 1) +
                      float(biases.Get(i))));
    }
    a.out.At<Values>(out, index) = values;
  });
}

template <typename T, typename W>
const void* KernelSymbol(bool packed) {
  return Symbol(packed ? LayerNormKernel<T, W, 16 / sizeof(T)>
                       : LayerNormKernel<T, W, 1>);
}

KernelPtr PrepareLayerNorm(const Request& request) {
  const InfiniOpsValue* values = request.call.values;
  const View input = View::Of(values[kInput]), out = View::Of(values[kOut]);
  const FloatType type = input.float_type();
  const AffineViews affine(input, values[kNormalizedShape], values[kWeight],
                           values[kBias]);
  bool packed = true;
  for (const View* view : {&input, &out, &affine.weight, &affine.bias})
    packed &= view->HasPackedRows();
  const int pack = packed ? 16 / input.element_bytes() : 1;
  const int last = input.rank() - 1;
  const LayerNormArguments planned{
      Line::Of(out, pack),
      Line::Of(input, pack),
      Line::Of(affine.weight, pack),
      Line::Of(affine.bias, pack),
      input.shape[last] / pack,
      static_cast<float>(1.0 / input.shape[last]),
      0,
      Walk::Over(Coalesce({out.Select(last), input.Select(last)}))};
  const void* symbol = VisitFloat(type, [&](auto element) {
    using T = decltype(element);
    return affine.is_wide ? KernelSymbol<T, float>(packed)
                          : KernelSymbol<T, T>(packed);
  });
  // Few rows cannot fill the GPU, so each is spread over more threads.
  const int64_t rows = planned.rows.count;
  const int packs = kPacksPerThread.Read(request, rows < 256 ? 1 : kHeldPacks);
  const Launcher launcher =
      RowTeam::Of(CeilDiv(planned.packs, packs), kMaxThreads, 1)
          .Launch(symbol, rows, /*starts_early=*/true);
  return KernelOf([=](const InfiniOpsCall& call) {
    LayerNormArguments arguments = planned;
    arguments.out.data = DataOf(call.values[kOut]);
    arguments.input.data = DataOf(call.values[kInput]);
    arguments.weight.data = DataOrNull(call.values[kWeight]);
    arguments.bias.data = DataOrNull(call.values[kBias]);
    arguments.eps = static_cast<float>(NumberOf(call.values[kEps]));
    launcher(&arguments, call.stream);
  });
}

Variants LayerNormVariants(const Request&) { return {"packs2"}; }

const Serves kLayerNormEntries{
    {kOperator}, PrepareLayerNorm, LayerNormVariants};

}  // namespace
}  // namespace infini_ops
