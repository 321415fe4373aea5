// The three RMS norms. While a row is scaled from the cache, the next is
// fetched.

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "kernel.h"
#include "norm_roles.h"
#include "rows.h"
#include "threads.h"

namespace infini_ops {
namespace {

struct Norm {
  NormRoles roles;
  Rows input, residual, weight, out, total;
};

template <typename T>
float SumOfSquares(const T* x, int64_t width) {
  if constexpr (std::is_same_v<T, Bfloat16>) {
    if (width % 2 == 0) {
      return SumOverVectors(width / 2, [=](int64_t i, int count, Floats sums) {
        const auto [low, high] = LoadPairs(x + 2 * i, count);
        return MultiplyAdd(high, high, MultiplyAdd(low, low, sums));
      });
    }
  }
  return SumOverVectors(width, [=](int64_t i, int count, Floats sums) {
    const Floats values = Load(x + i, count);
    return MultiplyAdd(values, values, sums);
  });
}

// `ForEachVector`, which fetches as far into `next` at `kBytes` for each lane.
template <int kBytes, typename Step>
void FetchingAhead(const char* next, int64_t size, Step step) {
  constexpr int kLine = 64 / kBytes;
  int64_t line = 0;
  for (; line + kLine <= size; line += kLine) {
    __builtin_prefetch(next + line * kBytes, 0, 2);
#pragma GCC unroll 8
    for (int i = 0; i < kLine; i += kLanes) step(line + i, kLanes);
  }
  ForEachVector(size - line,
                [=](int64_t i, int count) { step(line + i, count); });
}

template <typename T, typename W>
void Scale(const T* x, float scale, const W* weight, float offset, T* out,
           int64_t width, const char* next) {
  if (!weight) {
    return FetchingAhead<sizeof(T)>(next, width, [=](int64_t i, int count) {
      Store(out + i, Load(x + i, count) * scale, count);
    });
  }
  if constexpr (std::is_same_v<W, Bfloat16>) {
    if (width % 2 == 0) {
      return FetchingAhead<2 * sizeof(T)>(
          next, width / 2, [=](int64_t i, int count) {
            const auto [low, high] = LoadPairs(x + 2 * i, count);
            const Pairs by = LoadPairs(weight + 2 * i, count);
            StorePairs(out + 2 * i,
                       {low * scale * (by.low + offset),
                        high * scale * (by.high + offset)},
                       count);
          });
    }
  }
  FetchingAhead<sizeof(T)>(next, width, [=](int64_t i, int count) {
    const Floats by = Load(weight + i, count) + offset;
    Store(out + i, Load(x + i, count) * scale * by, count);
  });
}

template <typename T, typename W>
[[gnu::flatten]] void NormalizeRows(const Norm& norm, const InfiniOpsCall& call,
                                    int64_t begin, int64_t end) {
  const NormRoles& roles = norm.roles;
  const int64_t width = norm.input.width;
  DenseRows<T> inputs(norm.input, DataOf(call.values[roles.input])),
      outs(norm.out, DataOf(call.values[roles.out])),
      residuals(norm.residual, DataOf(call.values[roles.residual])),
      totals(norm.total, DataOf(call.values[roles.total]));
  DenseRows<W> weights(norm.weight, DataOrNull(call.values[roles.weight]));
  const W* weight =
      IsTensor(call.values[roles.weight]) ? weights.Read(0) : nullptr;
  const float eps = NumberOf(call.values[roles.eps]),
              offset = roles.WeightOffset(call);

  for (int64_t row = begin; row < end; ++row) {
    const T* x = inputs.Read(row);
    if (roles.adds()) {
      const T* residual = residuals.Read(row);
      totals.Write(row, [&](T* total) {
        ForEachVector(width, [=](int64_t i, int count) {
          Store(total + i, Load(x + i, count) + Load(residual + i, count),
                count);
        });
        x = total;
      });
    }
    const float scale = 1 / std::sqrt(SumOfSquares(x, width) / width + eps);
    const char* next = inputs.Start(std::min(row + 1, end - 1));
    outs.Write(row, [&](T* out) {
      Scale(x, scale, weight, offset, out, width, next);
    });
  }
}

KernelPtr PrepareRmsNorm(const Request& request) {
  const NormRoles roles = NormRoles::Of(request.operator_name);
  const InfiniOpsValue* values = request.call.values;
  const View input = View::Of(values[roles.input]);
  const View weight =
      IsTensor(values[roles.weight]) ? View::Of(values[roles.weight]) : input;
  const auto rows = [&](int position) {
    return Rows(View::Of(values[position]));
  };
  const bool is_weight_wide = IsWeightWide(weight, input);
  const auto normalize = VisitFloat(input.float_type(), [&](auto element) {
    using T = decltype(element);
    return is_weight_wide ? NormalizeRows<T, float> : NormalizeRows<T, T>;
  });
  const Norm norm{roles,        rows(roles.input), rows(roles.residual),
                  Rows(weight), rows(roles.out),   rows(roles.total)};
  const int64_t cost = input.elements() * (roles.adds() ? 24 : 12);
  return KernelOf([=](const InfiniOpsCall& call) {
    ParallelFor(
        norm.input.starts.count(), cost,
        [&](int64_t begin, int64_t end) { normalize(norm, call, begin, end); });
  });
}

const Serves kRmsNormEntries{{{op::rms_norm::kOperator, 3},
                              {op::add_rms_norm::kOperator, 2},
                              op::fused_add_rms_norm::kOperator},
                             PrepareRmsNorm};

}  // namespace
}  // namespace infini_ops
