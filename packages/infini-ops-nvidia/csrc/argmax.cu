#include "kernel.h"
#include "pack.cuh"
#include "partition.h"
#include "row_team.cuh"
#include "walk.h"

namespace infini_ops {
namespace {

constexpr int kThreads = 512;
constexpr int kPacksInFlight = 4;

struct ArgmaxArguments {
  char* out;
  const char* input;
  int64_t step;  // Bytes from one pack of a row to the next.
  int packs;
  RowTeam team;
  Walk rows;
};

template <typename T, int kCount>
__global__ void __launch_bounds__(kThreads)
    ArgmaxKernel(const __grid_constant__ ArgmaxArguments a) {
  const uint64_t row = a.team.row();
  const Position at = a.rows.At(row);
  const int packs = row < a.rows.count ? a.packs : 0;
  Ranked best{};
#pragma unroll kPacksInFlight
  for (int index = a.team.member(); index < packs; index += a.team.size()) {
    const auto pack = *reinterpret_cast<const Pack<T, kCount>*>(
        a.input + at.offsets[1] + index * a.step);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      best =
          Highest{}(best, Ranked::Of(float(pack.Get(i)), index * kCount + i));
    }
  }
  best = Reduce(a.team, best, Highest{});
  if (packs > 0 && a.team.member() == 0) {
    *reinterpret_cast<int64_t*>(a.out + at.offsets[0]) = best.index();
  }
}

class Argmax : public Kernel {
 public:
  explicit Argmax(const InfiniOpsCall& call) {
    View input = View::Of(call.values[op::argmax::kInput]),
         out = View::Of(OutputOf(call));
    const FloatType type = input.float_type();
    if (IsNone(call.values[op::argmax::kDim])) {
      const std::optional<int64_t> stride = input.FlatStride(input.rank());
      if (!stride)
        Decline("with no `dim`, `input` must flatten without a copy");
      input = {input.dtype, {input.elements()}, {*stride}, input.alignment};
      out.shape = out.strides = {};
    } else {
      const int64_t dim = call.values[op::argmax::kDim].as.integer;
      input = input.MovedLast(dim);
      if (out.rank() == input.rank())
        out = out.MovedLast(dim).Select(out.rank() - 1);
    }
    const int last = input.rank() - 1;
    if (input.shape[last] > kMaxWidth) Decline("a row is too wide");
    const bool packed = input.HasPackedRows();
    const int pack = packed ? 16 / input.element_bytes() : 1;
    arguments_.step = input.step(last) * pack;
    arguments_.packs = input.shape[last] / pack;
    arguments_.rows = Walk::Over(Coalesce({out, input.Select(last)}));
    const int64_t rows = arguments_.rows.count;
    arguments_.team = RowTeam::Of(
        CeilDiv(arguments_.packs, kPacksInFlight), kThreads,
        RowTeam::BlocksToFill(DeviceFacts::Of(call.device_id), rows));
    const void* symbol = VisitFloat(type, [&](auto element) {
      using T = decltype(element);
      return Symbol(packed ? ArgmaxKernel<T, 16 / sizeof(T)>
                           : ArgmaxKernel<T, 1>);
    });
    launcher_ = arguments_.team.Launch(symbol, rows);
  }

  void Run(const InfiniOpsCall& call) const override {
    ArgmaxArguments arguments = arguments_;
    arguments.out = DataOf(OutputOf(call));
    arguments.input = DataOf(call.values[op::argmax::kInput]);
    launcher_(&arguments, call.stream);
  }

 private:
  ArgmaxArguments arguments_{};
  Launcher launcher_;
};

KernelPtr PrepareArgmax(const Request& request) {
  return std::make_unique<Argmax>(request.call);
}

const Serves kArgmaxEntries{{op::argmax::kOperator},
                            InAnyPartition<PrepareArgmax>};

}  // namespace
}  // namespace infini_ops
