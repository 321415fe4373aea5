// `embedding` and the writes to a cache: rows moved from or to the places in a
// table that a tensor of indices names.

#include <algorithm>

#include "cache_write.h"
#include "indices.h"
#include "kernel.h"
#include "platform.h"
#include "walk.h"

namespace infini_ops {
namespace {

constexpr int kThreads = 256;
constexpr int kWordsPerThread = 2;

// The table is `[blocks, block_size, ...]`, and an index counts through both.
struct Transfer {
  char* rows;
  char* table;
  int64_t block_step, slot_step;
  Walk words;  // Of the rows, within a row of the table, and of the indices.
};

struct CopyArguments {
  Indices indices;
  uint64_t slots;
  Divisor block_size;
  uint32_t first_blocks;  // The blocks of threads after these do the second.
  Transfer transfers[2];
};

template <typename W, bool kGathers>
__device__ void Move(const CopyArguments& a, const Transfer& transfer,
                     uint64_t block) {
  W* targets[kWordsPerThread] = {};
  W words[kWordsPerThread] = {};
  Position at[kWordsPerThread];
  uint64_t slots[kWordsPerThread];
  const auto position = [&](int i) {
    return (block * kWordsPerThread + i) * kThreads + threadIdx.x;
  };
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    at[i] = transfer.words.At(position(i));
    slots[i] = position(i) < transfer.words.count
                   ? a.indices.AtOffset(at[i].offsets[2])
                   : -1;
  }
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    const uint64_t page = kGathers ? 0 : a.block_size.Divide(slots[i]);
    W* in_rows = reinterpret_cast<W*>(transfer.rows + at[i].offsets[0]);
    W* in_table = reinterpret_cast<W*>(
        transfer.table + at[i].offsets[1] + page * transfer.block_step +
        (slots[i] - page * a.block_size.value) * transfer.slot_step);
    const bool is_inside = position(i) < transfer.words.count;
    if (kGathers ? slots[i] < a.slots : is_inside)
      words[i] = *(kGathers ? in_table : in_rows);
    if (kGathers ? is_inside : slots[i] < a.slots)
      targets[i] = kGathers ? in_rows : in_table;
  }
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    if (targets[i] != nullptr) *targets[i] = words[i];
  }
}

template <typename W, bool kGathers>
__global__ void __launch_bounds__(kThreads)
    CopyKernel(const __grid_constant__ CopyArguments a) {
  FollowPreviousKernel();
  if (kGathers || blockIdx.x < a.first_blocks) {
    Move<W, kGathers>(a, a.transfers[0], blockIdx.x);
  } else {
    Move<W, kGathers>(a, a.transfers[1], blockIdx.x - a.first_blocks);
  }
}

template <bool kGathers>
const void* KernelSymbol(int word_bytes) {
  switch (word_bytes) {
    case 1:
      return Symbol(CopyKernel<uint8_t, kGathers>);
    case 2:
      return Symbol(CopyKernel<uint16_t, kGathers>);
    case 4:
      return Symbol(CopyKernel<uint32_t, kGathers>);
    case 8:
      return Symbol(CopyKernel<uint64_t, kGathers>);
    case 16:
      return Symbol(CopyKernel<uint4, kGathers>);
  }
  Decline("an element is not aligned to its size");
}

class IndexedCopy : public Kernel {
 public:
  IndexedCopy(const InfiniOpsCall& call, bool gathers, int indices,
              std::vector<Pairing> pairings)
      : indices_(indices), pairings_(std::move(pairings)) {
    int word_bytes = 16;
    for (const Pairing& pairing : pairings_) {
      for (const View& view :
           {View::Of(call.values[pairing.rows]), pairing.TableIn(call)}) {
        const int element = view.element_bytes();
        while (word_bytes > element && !view.HasPackedRows(word_bytes))
          word_bytes /= 2;
        if (view.alignment < element) word_bytes = 0;
      }
    }
    const void* symbol = gathers ? KernelSymbol<true>(word_bytes)
                                 : KernelSymbol<false>(word_bytes);
    const View index = View::Of(call.values[indices]);
    arguments_.indices = Indices::Of(call.values[indices]);
    int64_t blocks = 0;
    for (size_t i = 0; i < pairings_.size(); ++i) {
      View rows = View::Of(call.values[pairings_[i].rows]);
      View table = pairings_[i].TableIn(call);
      if (gathers) table = table.Unsqueeze(0);
      if (!gathers) rows = rows.Narrow(0, 0, index.shape[0]);
      arguments_.slots = table.shape[0] * table.shape[1];
      arguments_.block_size = Divisor::Of(std::max<int64_t>(table.shape[1], 1));
      offsets_[i] = pairings_[i].first_column * table.step(table.rank() - 1);
      arguments_.transfers[i] = Plan(rows, table, index, word_bytes);
      blocks += CeilDiv(arguments_.transfers[i].words.count,
                        kThreads * kWordsPerThread);
      if (i == 0) arguments_.first_blocks = blocks;
    }
    launcher_ = Launcher(symbol, blocks, kThreads, 1, kStartsEarly);
  }

  void Run(const InfiniOpsCall& call) const override {
    CopyArguments arguments = arguments_;
    arguments.indices.data = DataOf(call.values[indices_]);
    for (size_t i = 0; i < pairings_.size(); ++i) {
      arguments.transfers[i].rows = DataOf(call.values[pairings_[i].rows]);
      arguments.transfers[i].table =
          DataOf(call.values[pairings_[i].table]) + offsets_[i];
    }
    launcher_(&arguments, call.stream);
  }

 private:
  static Transfer Plan(View rows, const View& table, View index,
                       int word_bytes) {
    View in_row = table.Select(0).Select(0);
    for (View* view : {&rows, &in_row})
      *view = view->InPacksOf(word_bytes / view->element_bytes());
    while (index.rank() < rows.rank()) index = index.Unsqueeze(index.rank());
    return {nullptr, nullptr, table.step(0), table.step(1),
            Walk::Over(Coalesce({rows, in_row.BroadcastTo(rows.shape),
                                 index.BroadcastTo(rows.shape)}))};
  }

  int indices_;
  std::vector<Pairing> pairings_;
  int64_t offsets_[2];
  CopyArguments arguments_{};
  Launcher launcher_;
};

KernelPtr PrepareEmbedding(const Request& request) {
  using namespace op::embedding;
  if (!IsNone(request.call.values[kMaxNorm])) Decline("takes no `max_norm`");
  return std::make_unique<IndexedCopy>(request.call, true, kInput,
                                       std::vector<Pairing>{{kOut, kWeight}});
}

KernelPtr WriteOf(const InfiniOpsCall& call, int format, int slots,
                  std::vector<Pairing> pairings) {
  const std::string name = call.values[format].as.string;
  if (name != "auto")
    return PrepareQuantizingWrite(call, name == "fp8_e5m2", slots, pairings);
  return std::make_unique<IndexedCopy>(call, false, slots, pairings);
}

KernelPtr PrepareCacheWrite(const Request& request) {
  using namespace op::reshape_and_cache_flash;
  return WriteOf(request.call, kKvCacheDtype, kSlotMapping,
                 {{kKey, kKeyCache, kKScale}, {kValue, kValueCache, kVScale}});
}

KernelPtr PrepareLatentWrite(const Request& request) {
  using namespace op::concat_and_cache_mla;
  const int64_t latents = request.call.values[kKvC].as.tensor->shape[1];
  return WriteOf(request.call, kKvCacheDtype, kSlotMapping,
                 {{kKvC, kKvCache, kScale}, {kKPe, kKvCache, kScale, latents}});
}

const Serves kEmbeddingEntries{{op::embedding::kOperator}, PrepareEmbedding};
const Serves kCacheWriteEntries{{op::reshape_and_cache_flash::kOperator},
                                PrepareCacheWrite};
const Serves kLatentWriteEntries{{op::concat_and_cache_mla::kOperator},
                                 PrepareLatentWrite};

}  // namespace
}  // namespace infini_ops
