// A decoder's fused products, for a few tokens.

#include "projections.h"

#include <algorithm>
#include <cmath>

#include "activations.h"
#include "dots.h"
#include "exponential.h"
#include "rows.h"
#include "threads.h"

namespace infini_ops {
namespace {

constexpr int kMaxProjectedRows = 16;
constexpr int kTilePairs = 2;

template <typename T>
T* ElementAt(const Strided& tensor, int64_t row, int64_t column) {
  return reinterpret_cast<T*>(tensor.data + row * tensor.row_step +
                              column * tensor.column_step);
}

template <typename T>
float ValueOrZero(const Strided& tensor, int64_t row, int64_t column) {
  return tensor.data ? Load(ElementAt<T>(tensor, row, column), 1)[0] : 0;
}

// A row of a weight. Past the end it repeats the last.
struct WeightRow {
  WeightRow(const Projections& p, int64_t number) {
    const int64_t pair = std::min<int64_t>(number / 2, p.pairs - 1);
    const bool is_gated = p.gate != GateKind::kNone;
    part = p.parts + (is_gated ? number % 2
                               : (pair >= p.parts[1].first_pair) +
                                     (pair >= p.parts[2].first_pair));
    column = is_gated ? pair : 2 * (pair - part->first_pair) + number % 2;
    is_stored = number / 2 < p.pairs && column < part->width &&
                !(is_gated && number % 2);
    column = std::min<int64_t>(column, part->width - 1);
  }

  const Projection* part;
  int64_t column;
  bool is_stored;
};

template <typename T>
void WidenInput(const Projections& p, int row, float* x) {
  const T *input = ElementAt<T>(p.input, row, 0),
          *weight = ElementAt<T>(p.norm_weight, 0, 0);
  const float squares =
      SumOverVectors(p.depth, [=](int64_t i, int count, Floats sums) {
        const Floats values = Load(input + i, count);
        Store(x + i, values);
        return MultiplyAdd(values, values, sums);
      });
  if (!weight) return;
  const float scale = 1 / std::sqrt(squares / p.depth + p.eps);
  ForEachVector(p.depth, [&](int64_t i, int count) {
    const Floats by = Load(weight + i, count) + p.weight_offset;
    Store(x + i, Load(x + i) * scale * by, count);
  });
}

template <typename T>
void StoreTile(const Projections& p, int row, const WeightRow* places,
               float* sums) {
  constexpr int kCount = 2 * kTilePairs;
  for (int n = 0; n < kCount; ++n) {
    if (p.gate == GateKind::kNone && !places[n].is_stored) continue;
    sums[n] += ValueOrZero<T>(places[n].part->bias, 0, places[n].column) +
               ValueOrZero<T>(p.residual, row, places[n].column);
  }
  Floats results = Load(sums, kCount);
  if (p.gate != GateKind::kNone) {
    const auto activate = p.gate == GateKind::kSilu   ? Silu
                          : p.gate == GateKind::kGelu ? Gelu
                                                      : GeluTanh;
    results = activate(results, results, results) * Load(sums + 1, kCount - 1);
  }
  T rounded[kLanes];
  Store(rounded, results);
  for (int n = 0; n < kCount; ++n) {
    if (places[n].is_stored)
      *ElementAt<T>(places[n].part->out, row, places[n].column) = rounded[n];
  }
}

template <typename T>
void ProjectTiles(const Projections& p, int64_t begin, int64_t end) {
  constexpr int kCount = 2 * kTilePairs;
  const int64_t x_stride = WholeVectors(p.depth);
  Scratch<float> scratch(p.rows * x_stride);
  float* x = scratch.data();
  for (int row = 0; row < p.rows; ++row)
    WidenInput<T>(p, row, x + row * x_stride);

  for (int64_t first = begin * kCount; first < end * kCount; first += kCount) {
    const WeightRow places[kCount] = {
        {p, first}, {p, first + 1}, {p, first + 2}, {p, first + 3}};
    const T* weights[2 * kCount];
    for (int n = 0; n < 2 * kCount; ++n) {
      const WeightRow place(p, first + n);
      weights[n] = ElementAt<T>(place.part->weight, place.column, 0);
    }
    const auto multiply = [&](auto height, int row) {
      float sums[decltype(height)::value][kCount];
      Dots(x + row * x_stride, x_stride, weights, weights + kCount, p.depth,
           sums);
      for (int m = 0; m < height; ++m)
        StoreTile<T>(p, row + m, places, sums[m]);
    };
    int row = 0;
    for (; row + 3 <= p.rows; row += 3)
      multiply(std::integral_constant<int, 3>(), row);
    for (; row < p.rows; ++row) multiply(std::integral_constant<int, 1>(), row);
  }
}

KernelPtr PrepareProjections(const Request& request) {
  const ProjectionReader reader(request, kMaxProjectedRows);
  const auto project = VisitFloat(reader.type(), [](auto element) {
    return ProjectTiles<decltype(element)>;
  });
  return KernelOf([=](const InfiniOpsCall& call) {
    const Projections p = reader.With(call);
    ParallelFor(CeilDiv(p.pairs, kTilePairs),
                int64_t{2} * p.pairs * p.depth * (2 + p.rows),
                [&](int64_t begin, int64_t end) { project(p, begin, end); });
  });
}

const Serves kProjectionEntries{
    {op::fused_linear::kOperator, op::gated_linear::kOperator,
     op::qkv_linear::kOperator},
    PrepareProjections};

}  // namespace
}  // namespace infini_ops
