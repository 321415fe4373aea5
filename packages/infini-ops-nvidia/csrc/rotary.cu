// `rotary_embedding`, of the queries and the keys in one launch.

#include <algorithm>

#include "driver.h"
#include "indices.h"
#include "kernel.h"
#include "pack.cuh"
#include "rotary_axes.h"
#include "walk.h"

namespace infini_ops {
namespace {

constexpr int kThreads = 256;

using namespace op::rotary_embedding;

// A thread turns the pairs in two packs.
struct Heads {
  char* data;
  int64_t first_offset, second_offset;
  Walk packs;  // Of the heads, the positions, and within a row of cosines.
};

struct RotaryArguments {
  Indices positions;
  const char* cache;
  uint64_t cache_rows;
  int64_t cache_step, sine_offset;
  float sign;
  bool is_neox;
  uint32_t query_blocks;
  Heads heads[2];
  RotaryAxes axes;
  Divisor pair_step;  // Within a row of cosines.
};

template <typename T, typename A, int kCount, int kAxes>
__device__ void Turn(const RotaryArguments& a, const Heads& heads,
                     uint64_t block) {
  const uint64_t index = block * kThreads + threadIdx.x;
  if (index >= heads.packs.count) return;
  const Position at = heads.packs.At(index);
  using Values = Pack<T, kCount>;
  Values* places[2] = {reinterpret_cast<Values*>(heads.data + at.offsets[0] +
                                                 heads.first_offset),
                       reinterpret_cast<Values*>(heads.data + at.offsets[0] +
                                                 heads.second_offset)};
  Values packs[2] = {*places[0], *places[1]};
  using Angles = Pack<A, kCount>;
  Angles cosines, sines;
  bool is_inside = true;
#pragma unroll
  for (int axis = 0; axis < kAxes; ++axis) {
    const uint64_t position =
        a.positions.AtOffset(at.offsets[1] + axis * a.positions.step);
    is_inside &= position < a.cache_rows;
    // No early return, or the loads above would wait for `position`.
    const char* angles =
        a.cache + (is_inside ? position : 0) * a.cache_step + at.offsets[2];
    const Angles own_cosines = *reinterpret_cast<const Angles*>(angles),
                 own_sines =
                     *reinterpret_cast<const Angles*>(angles + a.sine_offset);
    if (axis == 0) cosines = own_cosines, sines = own_sines;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (axis > 0 && a.axes.At(a.pair_step.Divide(at.offsets[2]) + i) == axis)
        cosines.Set(i, own_cosines.Get(i)), sines.Set(i, own_sines.Get(i));
    }
  }
  const auto turn = [&](int pair, int first, int second) {
    Values &of_x = packs[first / kCount], &of_y = packs[second / kCount];
    const float x = float(of_x.Get(first % kCount)),
                y = float(of_y.Get(second % kCount));
    const float cosine = float(cosines.Get(pair)),
                sine = a.sign * float(sines.Get(pair));
    of_x.Set(first % kCount, T(x * cosine - y * sine));
    of_y.Set(second % kCount, T(y * cosine + x * sine));
  };
  if (a.is_neox) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) turn(i, i, kCount + i);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) turn(i, 2 * i, 2 * i + 1);
  }
  if (is_inside) *places[0] = packs[0], *places[1] = packs[1];
}

template <typename T, typename A, int kCount, int kAxes>
__global__ void __launch_bounds__(kThreads)
    RotaryKernel(const __grid_constant__ RotaryArguments a) {
  FollowPreviousKernel();
  if (blockIdx.x < a.query_blocks) {
    Turn<T, A, kCount, kAxes>(a, a.heads[0], blockIdx.x);
  } else {
    Turn<T, A, kCount, kAxes>(a, a.heads[1], blockIdx.x - a.query_blocks);
  }
}

template <typename T, typename A>
const void* KernelSymbol(bool packed, int axes) {
  constexpr int kPack = 16 / sizeof(T);
  if (axes > 1)
    return Symbol(packed ? RotaryKernel<T, A, kPack, 3>
                         : RotaryKernel<T, A, 1, 3>);
  return Symbol(packed ? RotaryKernel<T, A, kPack, 1>
                       : RotaryKernel<T, A, 1, 1>);
}

// As `[tokens..., heads, head_size]`.
View SplitHeads(View view, int token_rank, int64_t head_size) {
  if (view.rank() > token_rank + 1) return view;
  view = view.Unsqueeze(token_rank);
  view.shape[token_rank] = view.shape.back() / head_size;
  view.strides[token_rank] = view.strides.back() * head_size;
  view.shape.back() = head_size;
  return view;
}

class Rotary : public Kernel {
 public:
  explicit Rotary(const InfiniOpsCall& call) {
    const InfiniOpsValue* values = call.values;
    const RotaryAxes axes = RotaryAxes::Of(call);
    const View every_axis = View::Of(values[kPositions]),
               positions = axes.count > 1 ? every_axis.Select(0) : every_axis,
               cache = View::Of(values[kCosSinCache]);
    const int64_t pairs = cache.shape[1] / 2,
                  offset = values[kRopeDimOffset].as.integer;
    const int last = positions.rank() + 1;
    const View cosines = cache.Narrow(1, 0, pairs);
    bool packed = cosines.HasPackedRows();
    std::vector<View> tensors;
    for (int position : {kQuery, kKey}) {
      if (IsNone(values[position])) continue;
      tensors.push_back(SplitHeads(View::Of(values[position]), positions.rank(),
                                   values[kHeadSize].as.integer)
                            .Narrow(last, offset, pairs));
      packed &= tensors.back().HasPackedRows();
    }
    const FloatType type = tensors[0].float_type();
    const bool wide_cache = cache.float_type() == FloatType::kFloat32;
    if (!wide_cache && !SameDtype(cache, tensors[0])) {
      Decline("`cos_sin_cache` must have the query's dtype or be float32");
    }
    const int pack = packed ? 16 / tensors[0].element_bytes() : 1;
    const bool is_neox = values[kIsNeox].as.integer != 0;
    arguments_ = {Indices::Of(values[kPositions]),
                  nullptr,
                  uint64_t(cache.shape[0]),
                  cache.step(0),
                  pairs * cache.step(1),
                  values[kInverse].as.integer ? -1.0f : 1.0f,
                  is_neox};
    if (axes.count > 1 && cache.step(1) == 0)
      Decline("takes no broadcast `cos_sin_cache`");
    arguments_.axes = axes;
    arguments_.pair_step = Divisor::Of(std::max<int64_t>(cache.step(1), 1));
    int64_t blocks = 0;
    for (size_t i = 0; i < tensors.size(); ++i) {
      View packs = tensors[i].InPacksOf(pack);
      if (!is_neox) packs.strides.back() *= 2;
      const int64_t step = tensors[i].step(last);
      arguments_.heads[i] = {
          nullptr, offset * step, (offset + (is_neox ? pairs : pack)) * step,
          Walk::Over(Coalesce(
              {packs,
               positions.Unsqueeze(last - 1).Unsqueeze(last).BroadcastTo(
                   packs.shape),
               cosines.Select(0).InPacksOf(pack).BroadcastTo(packs.shape)}))};
      blocks += CeilDiv(packs.elements(), kThreads);
      if (i == 0) arguments_.query_blocks = blocks;
    }
    const void* symbol = VisitFloat(type, [&](auto element) {
      using T = decltype(element);
      return wide_cache ? KernelSymbol<T, float>(packed, axes.count)
                        : KernelSymbol<T, T>(packed, axes.count);
    });
    launcher_ = Launcher(symbol, cache.shape[0] > 0 ? blocks : 0, kThreads, 1,
                         kStartsEarly);
  }

  void Run(const InfiniOpsCall& call) const override {
    RotaryArguments arguments = arguments_;
    arguments.positions.data = DataOf(call.values[kPositions]);
    arguments.cache = DataOf(call.values[kCosSinCache]);
    arguments.heads[0].data = DataOf(call.values[kQuery]);
    arguments.heads[1].data = DataOrNull(call.values[kKey]);
    launcher_(&arguments, call.stream);
  }

 private:
  RotaryArguments arguments_;
  Launcher launcher_;
};

KernelPtr PrepareRotary(const Request& request) {
  return std::make_unique<Rotary>(request.call);
}

const Serves kRotaryEntries{{{kOperator, 2}}, PrepareRotary};

}  // namespace
}  // namespace infini_ops
