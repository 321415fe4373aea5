// `fused_rotary`. A few lanes share a head of the queries, keys or values, and
// each has one pack of it.

#include "driver.h"
#include "indices.h"
#include "instructions.cuh"
#include "kernel.h"
#include "pack.cuh"
#include "row_team.cuh"
#include "walk.h"

namespace infini_ops {
namespace {

constexpr int kThreads = 128;
constexpr int kCount = 8;

using namespace op::fused_rotary;

// `[batch or blocks, tokens, heads, depth]`, with steps in bytes.
struct HeadSteps {
  char* data;
  int64_t steps[3];

  template <typename T>
  __device__ Pack<T, kCount>* At(int64_t batch, int64_t token,
                                 int64_t head) const {
    return reinterpret_cast<Pack<T, kCount>*>(
        data + batch * steps[0] + token * steps[1] + head * steps[2]);
  }
};

// The queries, the keys or the values. What it lacks has no data.
struct Operand {
  HeadSteps in, weight, out, cache;
  int first_head;
};

struct FusedRotaryArguments {
  Operand operands[3];
  HeadSteps cos, sin;
  Indices slots;
  uint64_t count, cache_slots;
  Divisor heads, tokens, block_size;
  int packs, turned_packs;
  bool is_interleaved;
  float eps, weight_offset;
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    FusedRotaryKernel(const __grid_constant__ FusedRotaryArguments a) {
  using Values = Pack<T, kCount>;
  const uint64_t index = uint64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int64_t row = a.heads.Divide(index), batch = a.tokens.Divide(row),
                token = row - batch * a.tokens.value;
  int head = index - row * a.heads.value;
  const int which =
      (head >= a.operands[1].first_head) + (head >= a.operands[2].first_head);
  const Operand& operand = a.operands[which];
  head -= operand.first_head;
  const int pack = threadIdx.x, half = a.turned_packs / 2;
  const int partner = a.is_interleaved ? pack
                      : pack < half    ? pack + half
                                       : pack - half;
  const bool exists = index < a.count && pack < a.packs,
             turns = exists && which < 2 && pack < a.turned_packs,
             is_normed = operand.weight.data != nullptr;

  if (is_normed && exists && pack == 0)
    PrefetchToL2(operand.weight.data, a.packs * sizeof(Values));
  FollowPreviousKernel();
  Values own{}, other{}, own_weight{}, other_weight{}, cos{}, sin{};
  uint64_t slot = ~uint64_t{0};
  if (exists) {
    own = operand.in.At<T>(batch, token, head)[pack];
    if (is_normed) own_weight = operand.weight.At<T>(0, 0, 0)[pack];
    if (operand.cache.data) slot = a.slots[row];
  }
  if (turns) {
    other = operand.in.At<T>(batch, token, head)[partner];
    if (is_normed) other_weight = operand.weight.At<T>(0, 0, 0)[partner];
    cos = a.cos.At<T>(batch, token, 0)[pack];
    sin = a.sin.At<T>(batch, token, 0)[pack];
  }
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    squares += float(own.Get(i)) * float(own.Get(i));
  squares = ReduceLanes(squares, blockDim.x, Sum{});
  if (!exists) return;
  const float scale = rsqrtf(squares / (a.packs * kCount) + a.eps);
  const auto normed = [&](const Values& values, const Values& weights, int i) {
    const float value = float(values.Get(i));
    return is_normed ? value * scale * (float(weights.Get(i)) + a.weight_offset)
                     : value;
  };
  Values result = own;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    float value = normed(own, own_weight, i);
    if (turns) {
      const float beside = a.is_interleaved ? normed(other, other_weight, i ^ 1)
                                            : normed(other, other_weight, i);
      const bool is_first = a.is_interleaved ? i % 2 == 0 : pack < half;
      value = value * float(cos.Get(i)) +
              (is_first ? -beside : beside) * float(sin.Get(i));
    }
    if (which < 2) result.Set(i, T(value));
  }
  if (which < 2) operand.out.At<T>(batch, token, head)[pack] = result;
  if (slot < a.cache_slots) {
    const uint64_t block = a.block_size.Divide(slot);
    operand.cache.At<T>(block, slot - block * a.block_size.value, head)[pack] =
        result;
  }
}

HeadSteps StepsOf(const InfiniOpsValue& value) {
  if (!IsTensor(value)) return {};
  const View view = View::Of(value);
  if (!view.HasPackedRows())
    Decline("each head must be dense and aligned to 16 bytes");
  HeadSteps result{};
  for (int dim = 0; dim + 1 < view.rank(); ++dim)
    result.steps[dim] = view.shape[dim] > 1 ? view.step(dim) : 0;
  return result;
}

class FusedRotary : public Kernel {
 public:
  explicit FusedRotary(const InfiniOpsCall& call) {
    const InfiniOpsValue* values = call.values;
    const View query = View::Of(values[kQuery]);
    const int64_t depth = query.shape[3],
                  turned = values[kCos].as.tensor->shape[2],
                  key_heads = values[kKey].as.tensor->shape[2];
    FusedRotaryArguments& a = arguments_;
    a.is_interleaved = values[kInterleaved].as.integer != 0;
    if (depth % kCount || depth > kCount * kWarpSize ||
        turned % (a.is_interleaved ? kCount : 2 * kCount)) {
      Decline("takes heads of up to 256 that turn in whole packs of 8");
    }
    ForEachTensor(a, [&](HeadSteps& tensor, int position) {
      tensor = StepsOf(values[position]);
    });
    const bool caches = IsTensor(values[kValue]);
    const int64_t heads = query.shape[2] + (1 + caches) * key_heads;
    if (heads > 1 << 30) Decline("there are too many heads");
    a.operands[1].first_head = query.shape[2];
    a.operands[2].first_head = query.shape[2] + key_heads;
    a.slots = Indices::Of(values[kSlotMapping]);
    a.count = query.shape[0] * query.shape[1] * heads;
    a.heads = Divisor::Of(std::max<int64_t>(heads, 1));
    a.tokens = Divisor::Of(std::max<int64_t>(query.shape[1], 1));
    if (caches) {
      const int64_t* shape = values[kKeyCache].as.tensor->shape;
      a.cache_slots = shape[0] * shape[1];
      a.block_size = Divisor::Of(std::max<int64_t>(shape[1], 1));
    }
    a.packs = depth / kCount, a.turned_packs = turned / kCount;
    a.weight_offset = NumberOf(values[kWeightOffset]);
    const void* symbol = VisitFloat(query.float_type(), [](auto element) {
      return Symbol(FusedRotaryKernel<decltype(element)>);
    });
    launcher_ = RowTeam::Of(a.packs, kWarpSize, 1)
                    .Launch(symbol, a.count, /*starts_early=*/true);
  }

  void Run(const InfiniOpsCall& call) const override {
    FusedRotaryArguments arguments = arguments_;
    ForEachTensor(arguments, [&](HeadSteps& tensor, int position) {
      tensor.data = DataOrNull(call.values[position]);
    });
    arguments.slots.data = DataOrNull(call.values[kSlotMapping]);
    arguments.eps = NumberOf(call.values[kEps]);
    launcher_(&arguments, call.stream);
  }

 private:
  template <typename Visit>
  static void ForEachTensor(FusedRotaryArguments& a, Visit visit) {
    auto& [query, key, value] = a.operands;
    visit(a.cos, kCos), visit(a.sin, kSin);
    visit(query.in, kQuery), visit(key.in, kKey), visit(value.in, kValue);
    visit(query.weight, kQueryWeight), visit(key.weight, kKeyWeight);
    visit(query.out, kQueryOut), visit(key.out, kKeyOut);
    visit(key.cache, kKeyCache), visit(value.cache, kValueCache);
  }

  FusedRotaryArguments arguments_{};
  Launcher launcher_;
};

KernelPtr PrepareFusedRotary(const Request& request) {
  return std::make_unique<FusedRotary>(request.call);
}

const Serves kFusedRotaryEntries{{kOperator}, PrepareFusedRotary};

}  // namespace
}  // namespace infini_ops
