// Rotary embedding, in place.

#include "elementwise.h"
#include "kernel.h"
#include "rotary_axes.h"
#include "threads.h"

namespace infini_ops {
namespace {

using namespace op::rotary_embedding;

struct Rotary {
  IndexTensor positions;
  RotaryAxes axes;
  int64_t cache_step, pairs, first;
  Elementwise widen_angles;
  bool is_neox, is_inverse;
  Rows heads[2];  // Of the query and the key; no width if there is none.

  int64_t tokens() const { return positions.count() / axes.count; }
};

Floats SwapNeighbours(Floats x) {
  Floats swapped;
#pragma GCC unroll 8
  for (int lane = 0; lane < kLanes; ++lane) swapped[lane] = x[lane ^ 1];
  return swapped;
}

template <typename T>
[[gnu::flatten]] void RotateTokens(const Rotary& rotary,
                                   const InfiniOpsCall& call, int64_t begin,
                                   int64_t end) {
  const int64_t pairs = rotary.pairs;
  Scratch<float> scratch(6 * pairs);
  // For interleaved pairs, each element's own cosine and signed sine follow.
  float *cos = scratch.data(), *sin = cos + pairs, *own_cos = sin + pairs,
        *own_sin = own_cos + 2 * pairs;
  DenseRows<T> tensors[2] = {{rotary.heads[0], DataOf(call.values[kQuery])},
                             {rotary.heads[1], DataOrNull(call.values[kKey])}};

  const auto turn = [=, &rotary](T* x) {
    if (!rotary.is_neox) {
      return ForEachVector(2 * pairs, [=](int64_t i, int count) {
        const Floats own = Load(x + i, count);
        Store(x + i,
              own * Load(own_cos + i, count) +
                  SwapNeighbours(own) * Load(own_sin + i, count),
              count);
      });
    }
    ForEachVector(pairs, [=](int64_t i, int count) {
      const Floats a = Load(x + i, count), b = Load(x + pairs + i, count),
                   c = Load(cos + i, count), s = Load(sin + i, count);
      Store(x + i, a * c - b * s, count);
      Store(x + pairs + i, b * c + a * s, count);
    });
  };
  for (int64_t token = begin; token < end; ++token) {
    for (int axis = 0; axis < rotary.axes.count; ++axis) {
      const int64_t position = rotary.positions.At(
          call.values[kPositions], axis * rotary.tokens() + token);
      float* angles = axis ? own_cos : cos;  // The first is not yet in use.
      rotary.widen_angles.Run(
          {reinterpret_cast<char*>(angles),
           DataOf(call.values[kCosSinCache]) + position * rotary.cache_step});
      for (int64_t i = 0; i < pairs && axis; ++i) {
        if (rotary.axes.At(i) == axis)
          cos[i] = angles[i], sin[i] = angles[pairs + i];
      }
    }
    for (int64_t i = 0; i < pairs && rotary.is_inverse; ++i) sin[i] = -sin[i];
    for (int64_t i = 0; i < 2 * pairs && !rotary.is_neox; ++i) {
      own_cos[i] = cos[i / 2];
      own_sin[i] = i % 2 ? sin[i / 2] : -sin[i / 2];
    }
    for (int which = 0; which < 2 && rotary.heads[which].width != 0; ++which) {
      const int64_t heads =
          rotary.heads[which].starts.count() / rotary.tokens();
      for (int64_t head = token * heads; head < (token + 1) * heads; ++head) {
        tensors[which].Read(head);
        tensors[which].Write(head, [&](T* x) { turn(x + rotary.first); });
      }
    }
  }
}

// With the last dimension split into heads, if it is not yet.
Rows HeadsOf(const InfiniOpsValue& value, int64_t head_size) {
  if (!IsTensor(value)) return {};
  View view = View::Of(value);
  view.shape.back() /= head_size;
  view.shape.push_back(head_size);
  view.strides.push_back(view.strides.back());
  view.strides.end()[-2] *= head_size;
  return Rows(view);
}

KernelPtr PrepareRotary(const Request& request) {
  const InfiniOpsValue* values = request.call.values;
  const View cache = View::Of(values[kCosSinCache]),
             query = View::Of(values[kQuery]);
  const int64_t head_size = values[kHeadSize].as.integer;
  const Rotary rotary{
      IndexTensor(values[kPositions]),
      RotaryAxes::Of(request.call),
      cache.step(0),
      cache.shape[1] / 2,
      values[kRopeDimOffset].as.integer,
      Elementwise::Copy(
          View::Contiguous({INFINI_OPS_FLOAT, 32, 1}, {cache.shape[1]}),
          cache.Select(0)),
      values[kIsNeox].as.integer != 0,
      values[kInverse].as.integer != 0,
      {HeadsOf(values[kQuery], head_size), HeadsOf(values[kKey], head_size)}};
  const auto rotate = VisitFloat(query.float_type(), [](auto element) {
    return RotateTokens<decltype(element)>;
  });
  return KernelOf([=, rows = cache.shape[0],
                   cost = 16 * query.elements()](const InfiniOpsCall& call) {
    rotary.positions.RequireUnder(call.values[kPositions], rows, "positions");
    ParallelFor(rotary.tokens(), cost, [&](int64_t begin, int64_t end) {
      rotate(rotary, call, begin, end);
    });
  });
}

const Serves kRotaryEntries{{{op::rotary_embedding::kOperator, 2}},
                            PrepareRotary};

}  // namespace
}  // namespace infini_ops
