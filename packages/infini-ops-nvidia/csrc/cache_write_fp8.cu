// The writes to an fp8 cache.

#include <algorithm>

#include "cache_write.h"
#include "fp8.cuh"
#include "indices.h"
#include "pack.cuh"
#include "reals.h"
#include "walk.h"

namespace infini_ops {
namespace {

constexpr int kThreads = 128, kPack = 8;

// The keys or the values.
struct Side {
  Line rows, cache;
  int64_t token_step, head_step, block_step, slot_step, cache_head_step;
  Reals scales;
  int heads, packs;
};

struct WriteArguments {
  Indices indices;
  uint64_t slots;
  Divisor block_size;
  bool is_e5m2;
  Side sides[2];
};

// A block to a side of a token.
template <typename T, int kCount>
__global__ void __launch_bounds__(kThreads)
    QuantizingKernel(const __grid_constant__ WriteArguments a) {
  FollowPreviousKernel();
  const Side& side = a.sides[blockIdx.x % 2];
  const uint64_t token = blockIdx.x / 2, slot = a.indices[token];
  if (slot >= a.slots) return;
  const uint64_t block = a.block_size.Divide(slot),
                 place = block * side.block_step +
                         (slot - block * a.block_size.value) * side.slot_step;
  for (int i = threadIdx.x; i < side.heads * side.packs; i += kThreads) {
    const int head = i / side.packs, pack = i % side.packs;
    const auto values = side.rows.At<Pack<T, kCount>>(
        token * side.token_step + head * side.head_step, pack);
    const float scale = side.scales.At(0, head);
    Pack<uint8_t, kCount> bytes;
#pragma unroll
    for (int j = 0; j < kCount; ++j)
      bytes.Set(j, Quantize(values.Get(j), scale, a.is_e5m2));
    side.cache.At<decltype(bytes)>(place + head * side.cache_head_step, pack) =
        bytes;
  }
}

}  // namespace

KernelPtr PrepareQuantizingWrite(const InfiniOpsCall& call, bool is_e5m2,
                                 int slots,
                                 const std::vector<Pairing>& pairings) {
  const auto rows_of = [&](int i) {
    return View::Of(call.values[pairings[i].rows]);
  };
  bool is_packed = true;
  for (int i = 0; i < 2; ++i)
    is_packed &= rows_of(i).HasPackedRows() &&
                 pairings[i].TableIn(call).HasPackedRows(kPack);
  const int pack = is_packed ? kPack : 1;
  WriteArguments planned{Indices::Of(call.values[slots])};
  planned.is_e5m2 = is_e5m2;
  for (int i = 0; i < 2; ++i) {
    View rows = rows_of(i), cache = pairings[i].TableIn(call);
    if (rows.rank() == 2) rows = rows.Unsqueeze(1), cache = cache.Unsqueeze(2);
    const InfiniOpsValue& scale = call.values[pairings[i].scale];
    if (scale.as.tensor->ndim > 1)
      Decline("takes no scale of several dimensions");
    if (rows.shape[1] * rows.shape[2] > 1 << 30)
      Decline("a token is too large");
    planned.slots = cache.shape[0] * cache.shape[1];
    planned.block_size = Divisor::Of(std::max<int64_t>(cache.shape[1], 1));
    planned.sides[i] = {Line::Of(rows, pack), Line::Of(cache, pack),
                        rows.step(0),         rows.step(1),
                        cache.step(0),        cache.step(1),
                        cache.step(2),        Reals::Of(scale),
                        int(rows.shape[1]),   int(rows.shape[2] / pack)};
  }
  const void* symbol = VisitFloat(rows_of(0).float_type(), [&](auto element) {
    using T = decltype(element);
    return Symbol(is_packed ? QuantizingKernel<T, kPack>
                            : QuantizingKernel<T, 1>);
  });
  const Launcher launcher(symbol, 2 * call.values[slots].as.tensor->shape[0],
                          kThreads, 1, kStartsEarly);
  return KernelOf([=](const InfiniOpsCall& call) {
    WriteArguments arguments = planned;
    arguments.indices.data = DataOf(call.values[slots]);
    for (int i = 0; i < 2; ++i) {
      Side& side = arguments.sides[i];
      side.rows.data = DataOf(call.values[pairings[i].rows]);
      side.cache.data = DataOf(call.values[pairings[i].table]) +
                        pairings[i].first_column * side.cache.step / pack;
      side.scales.data = DataOf(call.values[pairings[i].scale]);
    }
    launcher(&arguments, call.stream);
  });
}

}  // namespace infini_ops
