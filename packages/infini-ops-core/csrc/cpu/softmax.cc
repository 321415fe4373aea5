// The three softmaxes. A row is read once, into fp32; memory for the next row
// and for the result is fetched while the exponentials are computed.

#include <algorithm>

#include "exponential.h"
#include "kernel.h"
#include "rows.h"
#include "threads.h"

namespace infini_ops {
namespace {

struct Softmax {
  Rows input, out;
  bool is_scaled;
  int64_t queries;  // 0 unless it is causal.
};

// Returns the highest values.
template <typename T>
Floats Widen(const T* x, float scale, int64_t size, float* row) {
  Floats peaks[2] = {Splat(-INFINITY), Splat(-INFINITY)};
  int64_t i = 0;
  const auto step = [&](int count, Floats& peak) {
    Floats values = Load(x + i, count) * scale;
    for (int lane = count; lane < kLanes; ++lane) values[lane] = -INFINITY;
    Store(row + i, values);
    peak = Larger(values, peak);
    i += kLanes;
  };
  while (i + 2 * kLanes <= size) step(kLanes, peaks[0]), step(kLanes, peaks[1]);
  while (i < size) step(std::min<int64_t>(kLanes, size - i), peaks[0]);
  return Larger(peaks[0], peaks[1]);
}

template <typename T>
[[gnu::flatten]] void SoftmaxRows(const Softmax& softmax,
                                  const InfiniOpsCall& call, int64_t begin,
                                  int64_t end) {
  const int64_t width = softmax.input.width, queries = softmax.queries;
  const float scale =
      softmax.is_scaled ? NumberOf(call.values[op::scaled_softmax::kScale]) : 1;
  DenseRows<T> inputs(softmax.input,
                      DataOf(call.values[op::scaled_softmax::kInput])),
      outs(softmax.out, DataOf(OutputOf(call)));
  Scratch<float> scratch(WholeVectors(width));
  float* weights = scratch.data();

  for (int64_t row = begin; row < end; ++row) {
    const int64_t seen =
        queries ? std::max<int64_t>(row % queries + 1 + width - queries, 0)
                : width;
    const Floats peaks = Widen(inputs.Read(row), scale, seen, weights);
    const char *next = inputs.Start(std::min(row + 1, end - 1)),
               *target = outs.Start(row);
    const float inverse =
        1 / Exponentiate(weights, seen, peaks, [=](int64_t i) {
              if (i % (4 * kLanes) * sizeof(T) % 64 != 0) return;
              __builtin_prefetch(next + i * sizeof(T), 0, 2);
              __builtin_prefetch(target + i * sizeof(T), 0, 2);
            }).sum;
    outs.Write(row, [&](T* out) {
      ForEachVector(seen, [=](int64_t i, int count) {
        Store(out + i, Load(weights + i) * inverse, count);
      });
      std::memset(out + seen, 0, (width - seen) * sizeof(T));
    });
  }
}

KernelPtr PrepareSoftmax(const Request& request) {
  const std::string& name = request.operator_name;
  const int64_t dim = name == "softmax"
                          ? request.call.values[op::softmax::kDim].as.integer
                          : -1;
  const View input =
      View::Of(request.call.values[op::softmax::kInput]).MovedLast(dim);
  const Softmax softmax{
      Rows(input), Rows(View::Of(OutputOf(request.call)).MovedLast(dim)),
      name == "scaled_softmax",
      name == "causal_softmax" ? input.shape[input.rank() - 2] : 0};
  const auto run = VisitFloat(input.float_type(), [](auto element) {
    return SoftmaxRows<decltype(element)>;
  });
  return KernelOf([=, cost = 40 * input.elements()](const InfiniOpsCall& call) {
    ParallelFor(
        softmax.input.starts.count(), cost,
        [&](int64_t begin, int64_t end) { run(softmax, call, begin, end); });
  });
}

const Serves kSoftmaxEntries{
    {op::softmax::kOperator, op::scaled_softmax::kOperator,
     op::causal_softmax::kOperator},
    PrepareSoftmax};

}  // namespace
}  // namespace infini_ops
