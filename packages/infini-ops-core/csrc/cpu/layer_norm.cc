// `layer_norm`: three passes over a row, of which two read it from the cache.

#include <cmath>

#include "kernel.h"
#include "norm_roles.h"
#include "rows.h"
#include "threads.h"

namespace infini_ops {
namespace {

using namespace op::layer_norm;

struct Norm {
  Rows input, weight, bias, out;
};

template <typename T>
float SquaresAround(float mean, const T* x, int64_t width) {
  return SumOverVectors(width, [=](int64_t i, int count, Floats sums) {
    Floats centred = Load(x + i, count) - mean;
    for (int lane = count; lane < kLanes; ++lane) centred[lane] = 0;
    return MultiplyAdd(centred, centred, sums);
  });
}

template <typename T, typename W>
[[gnu::flatten]] void NormalizeRows(const Norm& norm, const InfiniOpsCall& call,
                                    int64_t begin, int64_t end) {
  const InfiniOpsValue* values = call.values;
  const int64_t width = norm.input.width;
  DenseRows<T> inputs(norm.input, DataOf(values[kInput])),
      outs(norm.out, DataOf(values[kOut]));
  DenseRows<W> weights(norm.weight, DataOrNull(values[kWeight])),
      biases(norm.bias, DataOrNull(values[kBias]));
  const W *weight = IsTensor(values[kWeight]) ? weights.Read(0) : nullptr,
          *bias = IsTensor(values[kBias]) ? biases.Read(0) : nullptr;
  const float eps = NumberOf(values[kEps]);
  for (int64_t row = begin; row < end; ++row) {
    const T* x = inputs.Read(row);
    const float mean = SumOverVectors(width,
                                      [=](int64_t i, int count, Floats sums) {
                                        return sums + Load(x + i, count);
                                      }) /
                       width;
    const float scale =
        1 / std::sqrt(SquaresAround(mean, x, width) / width + eps);
    outs.Write(row, [&](T* out) {
      ForEachVector(width, [=](int64_t i, int count) {
        Floats y = (Load(x + i, count) - mean) * scale;
        if (weight) y *= Load(weight + i, count);
        Store(out + i, bias ? y + Load(bias + i, count) : y, count);
      });
    });
  }
}

KernelPtr PrepareLayerNorm(const Request& request) {
  const InfiniOpsValue* values = request.call.values;
  const View input = View::Of(values[kInput]);
  const AffineViews affine(input, values[kNormalizedShape], values[kWeight],
                           values[kBias]);
  const auto normalize = VisitFloat(input.float_type(), [&](auto element) {
    using T = decltype(element);
    return affine.is_wide ? NormalizeRows<T, float> : NormalizeRows<T, T>;
  });
  const Norm norm{Rows(input), Rows(affine.weight), Rows(affine.bias),
                  Rows(View::Of(values[kOut]))};
  const int64_t cost = input.elements() * 16;
  return KernelOf([=](const InfiniOpsCall& call) {
    ParallelFor(
        norm.input.starts.count(), cost,
        [&](int64_t begin, int64_t end) { normalize(norm, call, begin, end); });
  });
}

const Serves kLayerNormEntries{{kOperator}, PrepareLayerNorm};

}  // namespace
}  // namespace infini_ops
