// `linear` for a few tokens, where reading the weight once is all the cost.

#include <algorithm>

#include "dots.h"
#include "exponential.h"
#include "kernel.h"
#include "rows.h"
#include "threads.h"

namespace infini_ops {
namespace {

constexpr int kMaxTokens = 16;
constexpr int kTile = 4;  // Rows of the weight.

struct Linear {
  Rows input, out;
  int64_t weight_stride, bias_stride;
};

template <typename T>
void MultiplyTiles(const Linear& linear, const InfiniOpsCall& call,
                   int64_t begin, int64_t end) {
  const int64_t tokens = linear.input.starts.count(),
                depth = linear.input.width, columns = linear.out.width;
  const int64_t x_stride = WholeVectors(depth);
  Scratch<float> scratch(tokens * x_stride);
  float* x = scratch.data();
  DenseRows<T> inputs(linear.input, DataOf(call.values[op::linear::kInput]));
  char* outs[kMaxTokens];
  for (int64_t token = 0; token < tokens; ++token) {
    const T* input = inputs.Read(token);
    ForEachVector(depth, [&](int64_t i, int count) {
      Store(x + token * x_stride + i, Load(input + i, count));
    });
    outs[token] = DataOf(OutputOf(call)) + linear.out.starts.At(token)[0];
  }
  const T *weight =
              reinterpret_cast<T*>(DataOf(call.values[op::linear::kWeight])),
          *bias =
              reinterpret_cast<T*>(DataOrNull(call.values[op::linear::kBias]));

  for (int64_t first = begin * kTile; first < end * kTile; first += kTile) {
    const int count = std::min<int64_t>(kTile, columns - first);
    const T* rows[2 * kTile];
    for (int n = 0; n < 2 * kTile; ++n)
      rows[n] =
          weight + std::min(first + n, columns - 1) * linear.weight_stride;
    T terms[kLanes] = {};
    for (int n = 0; bias && n < count; ++n)
      terms[n] = Read<T>(bias + (first + n) * linear.bias_stride);
    const auto multiply = [&](auto height, int64_t token) {
      float results[decltype(height)::value][kTile];
      Dots(x + token * x_stride, x_stride, rows, rows + kTile, depth, results);
      for (int m = 0; m < height; ++m) {
        T rounded[kLanes];
        Store(rounded, Load(results[m], kTile) + Load(terms));
        for (int n = 0; n < count; ++n)
          std::memcpy(outs[token + m] + (first + n) * linear.out.step,
                      rounded + n, sizeof(T));
      }
    };
    int64_t token = 0;
    for (; token + 3 <= tokens; token += 3)
      multiply(std::integral_constant<int, 3>(), token);
    for (; token < tokens; ++token)
      multiply(std::integral_constant<int, 1>(), token);
  }
}

KernelPtr PrepareLinear(const Request& request) {
  const InfiniOpsValue* values = request.call.values;
  const View weight = View::Of(values[op::linear::kWeight]);
  const FloatType type = weight.float_type();
  if (weight.rank() != 2 || weight.shape[1] == 0 ||
      (weight.shape[1] > 1 && weight.strides[1] != 1)) {
    Decline("takes a `weight` of dense rows only");
  }
  Linear linear{Rows(View::Of(values[op::linear::kInput])),
                Rows(View::Of(OutputOf(request.call))), weight.strides[0], 0};
  const int64_t tokens = linear.input.starts.count();
  if (tokens > kMaxTokens) Decline("takes up to 16 rows");
  if (IsTensor(values[op::linear::kBias])) {
    const View bias = View::Of(values[op::linear::kBias]);
    if (bias.rank() != 1) Decline("takes a `bias` of one dimension only");
    linear.bias_stride = bias.BroadcastTo({weight.shape[0]}).strides[0];
  }
  const auto multiply = VisitFloat(
      type, [](auto element) { return MultiplyTiles<decltype(element)>; });
  return KernelOf(
      [=, cost = weight.elements() * (2 + tokens)](const InfiniOpsCall& call) {
        ParallelFor(CeilDiv(linear.out.width, kTile), cost,
                    [&](int64_t begin, int64_t end) {
                      multiply(linear, call, begin, end);
                    });
      });
}

const Serves kLinearEntries{{op::linear::kOperator}, PrepareLinear};

}  // namespace
}  // namespace infini_ops
