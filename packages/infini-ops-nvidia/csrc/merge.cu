// `merge_attn_states`.

#include "formulas.cuh"
#include "pack.cuh"
#include "reals.h"
#include "walk.h"

namespace infini_ops {
namespace {

constexpr int kThreads = 256;

using namespace op::merge_attn_states;

// `a`, `b` and `out`, each with its log-sum-exp.
constexpr int kStates[3][2] = {{kA, kALse}, {kB, kBLse}, {kOut, kLse}};

struct State {
  Line values;
  int64_t token_step, head_step;
  Reals logs;
};

struct MergeArguments {
  State states[3];
  uint64_t count;
  Divisor packs, heads;
};

// A thread to a pack.
template <typename T, int kCount>
__global__ void __launch_bounds__(kThreads)
    MergeKernel(const __grid_constant__ MergeArguments a) {
  using Values = Pack<T, kCount>;
  const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x,
                 row = a.packs.Divide(index),
                 pack = index - row * a.packs.value,
                 token = a.heads.Divide(row),
                 head = row - token * a.heads.value;
  const auto values_of = [&](const State& state) -> Values& {
    return state.values.At<Values>(
        token * state.token_step + head * state.head_step, pack);
  };
  FollowPreviousKernel();
  if (index >= a.count) return;
  Values parts[2], merged;
  float logs[2], shares[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    parts[i] = values_of(a.states[i]),
    logs[i] = a.states[i].logs.At(head, token);
    if (logs[i] == INFINITY) logs[i] = -INFINITY;
  }
  const float peak = fmaxf(kLowest, fmaxf(logs[0], logs[1]));
#pragma unroll
  for (int i = 0; i < 2; ++i) shares[i] = expf(logs[i] - peak);
  const float total = shares[0] + shares[1], inverse = 1 / total;
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (logs[i] != -INFINITY)
        sum += shares[i] * inverse * float(parts[i].Get(j));
    }
    merged.Set(j, T(sum));
  }
  values_of(a.states[2]) = merged;
  if (pack > 0) return;
  const Reals& out = a.states[2].logs;
  *reinterpret_cast<float*>(out.data + head * out.row_step +
                            token * out.column_step) =
      total == 0 ? INFINITY : peak + logf(total);
}

KernelPtr PrepareMerge(const Request& request) {
  const InfiniOpsValue* values = request.call.values;
  const View out = View::Of(values[kOut]);
  if (View::Of(values[kLse]).float_type() != FloatType::kFloat32 ||
      out.shape[2] == 0)
    Decline("takes no empty head, and logs in float32 only");
  bool is_packed = true;
  for (const auto& state : kStates)
    is_packed &= View::Of(values[state[0]]).HasPackedRows();
  const int pack = is_packed ? 16 / out.element_bytes() : 1;
  MergeArguments planned{{},
                         uint64_t(out.elements() / pack),
                         Divisor::Of(out.shape[2] / pack),
                         Divisor::Of(out.shape[1])};
  for (int i = 0; i < 3; ++i) {
    const View view = View::Of(values[kStates[i][0]]);
    planned.states[i] = {Line::Of(view, pack), view.step(0), view.step(1),
                         Reals::Of(values[kStates[i][1]])};
  }
  const void* symbol = VisitFloat(out.float_type(), [&](auto element) {
    using T = decltype(element);
    return Symbol(is_packed ? MergeKernel<T, 16 / sizeof(T)>
                            : MergeKernel<T, 1>);
  });
  const Launcher launcher(symbol, CeilDiv(planned.count, kThreads), kThreads, 1,
                          kStartsEarly);
  return KernelOf([=](const InfiniOpsCall& call) {
    MergeArguments arguments = planned;
    for (int i = 0; i < 3; ++i) {
      arguments.states[i].values.data = DataOf(call.values[kStates[i][0]]);
      arguments.states[i].logs.data = DataOf(call.values[kStates[i][1]]);
    }
    launcher(&arguments, call.stream);
  });
}

const Serves kMergeEntries{{kOperator}, PrepareMerge};

}  // namespace
}  // namespace infini_ops
