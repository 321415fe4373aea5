// `fused_rotary`. A few lanes share a head of the queries, keys or values, and
// each has one pack of it.

#include "driver.h"
#include "indices.h"
#include "instructions.cuh"
#include "kernel.h"
#include "pack.cuh"
#include "parameters.cuh"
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

  // The work stays before the wait.
  template <typename T>
  __device__ Pack<T, kCount>* Find(int64_t batch, int64_t token, int64_t head,
                                   int pack) const {
    using Values = Pack<T, kCount>;
    const char* first =
        data + batch * steps[0] + token * steps[1] + head * steps[2];
    return reinterpret_cast<Values*>(
        Settled(reinterpret_cast<int64_t>(first) + pack * sizeof(Values)));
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
  const auto find = [&](const HeadSteps& tensor, int head) {
    return tensor.Find<T>(batch, token, head, pack);
  };
  const Values *in = find(operand.in, head), *cosines = find(a.cos, 0),
               *sines = find(a.sin, 0),
               *weights = operand.weight.Find<T>(0, 0, 0, pack);
  Values *out = find(operand.out, head),
         *cache = operand.cache.Find<T>(0, 0, head, pack);
  const bool is_cached = exists && operand.cache.data;
  const int64_t slot_offset = Settled(row * a.slots.step),
                block_step = Settled(operand.cache.steps[0]),
                slot_step = Settled(operand.cache.steps[1]);
  Touch(a);
  FollowPreviousKernel();
  Values own{}, other{}, cos{}, sin{};
  if (exists) own = *in;
  if (turns) other = in[partner - pack], cos = *cosines, sin = *sines;
  Values own_weight{}, other_weight{};
  if (is_normed && exists) own_weight = *weights;
  if (is_normed && turns) other_weight = weights[partner - pack];
  const uint64_t slot = is_cached ? a.slots.AtOffset(slot_offset) : -1;
  float values[kCount], besides[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    values[i] = float(own.Get(i)), besides[i] = float(other.Get(i));
  if (a.operands[0].weight.data || a.operands[1].weight.data) {
    float squares = 0;
#pragma unroll
    for (const float value : values) squares += value * value;
    squares = ReduceLanes(squares, blockDim.x, Sum{});
    const float scale = rsqrtf(__fdividef(squares, a.packs * kCount) + a.eps);
#pragma unroll
    for (int i = 0; is_normed && i < kCount; ++i) {
      values[i] =
          values[i] * scale * (float(own_weight.Get(i)) + a.weight_offset);
      besides[i] =
          besides[i] * scale * (float(other_weight.Get(i)) + a.weight_offset);
    }
  }
  if (!exists) return;
  const float sign = pack < half ? -1 : 1;
#pragma unroll
  for (int i = 0; turns && i < kCount; ++i) {
    const float beside = a.is_interleaved
                             ? (i % 2 ? besides[i ^ 1] : -besides[i ^ 1])
                             : sign * besides[i];
    values[i] = values[i] * float(cos.Get(i)) + beside * float(sin.Get(i));
  }
  if (which < 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) own.Set(i, T(values[i]));
    *out = own;
  }
  if (slot < a.cache_slots) {
    const uint64_t block = a.block_size.Divide(slot);
    const int64_t offset =
        block * block_step + (slot - block * a.block_size.value) * slot_step;
    *reinterpret_cast<Values*>(reinterpret_cast<char*>(cache) + offset) = own;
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
