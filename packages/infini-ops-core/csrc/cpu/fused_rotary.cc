// `fused_rotary`, a token at a time.

#include <cmath>

#include "exponential.h"
#include "kernel.h"
#include "rows.h"
#include "threads.h"

namespace infini_ops {
namespace {

namespace fused = op::fused_rotary;

struct FusedRotary {
  Rows tensors[fused::kKeyOut + 1];  // By position; no width if it is absent.
  IndexTensor slots;
  int64_t tokens, heads[2];
  bool is_interleaved;
  float weight_offset;
};

template <typename T>
[[gnu::flatten]] void TurnTokens(const FusedRotary& f,
                                 const InfiniOpsCall& call, int64_t begin,
                                 int64_t end) {
  const auto rows = [&](int position) {
    return DenseRows<T>(f.tensors[position], DataOrNull(call.values[position]));
  };
  DenseRows<T> cosines = rows(fused::kCos), sines = rows(fused::kSin),
               values = rows(fused::kValue);
  DenseRows<T> inputs[2] = {rows(fused::kQuery), rows(fused::kKey)},
               weights[2] = {rows(fused::kQueryWeight),
                             rows(fused::kKeyWeight)},
               outs[2] = {rows(fused::kQueryOut), rows(fused::kKeyOut)},
               caches[2] = {rows(fused::kKeyCache), rows(fused::kValueCache)};
  const int64_t depth = f.tensors[fused::kQuery].width,
                turned = f.tensors[fused::kCos].width, half = turned / 2;
  const float eps = NumberOf(call.values[fused::kEps]);
  Scratch<float> scratch(2 * depth);
  float *x = scratch.data(), *partners = x + depth;

  const auto turn = [&](const T* input, const T* weight, const T* cos,
                        const T* sin) {
    const float squares =
        SumOverVectors(depth, [=](int64_t i, int count, Floats sums) {
          const Floats own = Load(input + i, count);
          Store(x + i, own, count);
          return MultiplyAdd(own, own, sums);
        });
    const float scale = 1 / std::sqrt(squares / depth + eps);
    ForEachVector(weight ? depth : 0, [&](int64_t i, int count) {
      const Floats by = Load(weight + i, count) + f.weight_offset;
      Store(x + i, Load(x + i, count) * scale * by, count);
    });
    if (f.is_interleaved) {
      for (int64_t i = 0; i < turned; i += 2)
        partners[i] = -x[i + 1], partners[i + 1] = x[i];
    } else {
      for (int64_t i = 0; i < half; ++i)
        partners[i] = -x[half + i], partners[half + i] = x[i];
    }
    ForEachVector(turned, [=](int64_t i, int count) {
      Store(x + i,
            Load(x + i, count) * Load(cos + i, count) +
                Load(partners + i, count) * Load(sin + i, count),
            count);
    });
  };
  const auto narrow = [=](T* out) {
    ForEachVector(depth, [=](int64_t i, int count) {
      Store(out + i, Load(x + i, count), count);
    });
  };
  for (int64_t token = begin; token < end; ++token) {
    const int64_t angles = token % f.tensors[fused::kCos].starts.count();
    const T *cos = cosines.Read(angles), *sin = sines.Read(angles);
    const int64_t slot =
        IsTensor(call.values[fused::kValue])
            ? f.slots.At(call.values[fused::kSlotMapping], token)
            : -1;
    for (int which = 0; which < 2; ++which) {
      const T* weight = f.tensors[fused::kQueryWeight + which].width
                            ? weights[which].Read(0)
                            : nullptr;
      for (int64_t head = 0; head < f.heads[which]; ++head) {
        const int64_t row = token * f.heads[which] + head,
                      place = slot * f.heads[which] + head;
        turn(inputs[which].Read(row), weight, cos, sin);
        outs[which].Write(row, narrow);
        if (which == 0 || slot < 0) continue;
        caches[0].Write(place, narrow);
        caches[1].Write(place, [&](T* out) {
          std::memcpy(out, values.Read(row), depth * sizeof(T));
        });
      }
    }
  }
}

KernelPtr PrepareFusedRotary(const Request& request) {
  const InfiniOpsValue* values = request.call.values;
  const View query = View::Of(values[fused::kQuery]);
  if (query.elements() == 0) Decline("takes no empty `query`");
  FusedRotary f{{},
                IndexTensor(values[fused::kSlotMapping]),
                query.shape[0] * query.shape[1],
                {query.shape[2], values[fused::kKey].as.tensor->shape[2]},
                values[fused::kInterleaved].as.integer != 0,
                float(NumberOf(values[fused::kWeightOffset]))};
  for (int position = 0; position <= fused::kKeyOut; ++position) {
    if (IsTensor(values[position]))
      f.tensors[position] = Rows(View::Of(values[position]));
  }
  const auto turn = VisitFloat(query.float_type(), [](auto element) {
    return TurnTokens<decltype(element)>;
  });
  return KernelOf([=, cost = 24 * query.elements()](const InfiniOpsCall& call) {
    if (IsTensor(call.values[fused::kValue])) {
      const int64_t* shape = call.values[fused::kKeyCache].as.tensor->shape;
      f.slots.RequireUnder(call.values[fused::kSlotMapping],
                           shape[0] * shape[1], "slot_mapping",
                           /*skips_negative=*/true);
    }
    ParallelFor(f.tokens, cost,
                [&](int64_t begin, int64_t end) { turn(f, call, begin, end); });
  });
}

const Serves kFusedRotaryEntries{{fused::kOperator}, PrepareFusedRotary};

}  // namespace
}  // namespace infini_ops
