// The operators that only move data.

#include <algorithm>

#include "elementwise.h"
#include "kernel.h"
#include "numbers.h"
#include "threads.h"

namespace infini_ops {
namespace {

KernelPtr CopyFrom(const InfiniOpsCall& call, int source) {
  return KernelOf(
      [source, engine = Elementwise::Copy(View::Of(OutputOf(call)),
                                          View::Of(call.values[source]))](
          const InfiniOpsCall& call) {
        engine.Run({DataOf(OutputOf(call)), DataOf(call.values[source])});
      });
}

template <typename T>
void Fill(const Pointers& data, int64_t size, Numbers numbers) {
  T* out = reinterpret_cast<T*>(data[0]);
  const Floats value = Splat(numbers.constant);
  ForEachVector(size,
                [=](int64_t i, int count) { Store(out + i, value, count); });
}

// Writes one token's heads to a cache of `[blocks, block_size, heads, D]`.
struct CacheWriter {
  CacheWriter(const View& rows, const View& cache)
      : token_step(rows.step(0)),
        block_step(cache.step(0)),
        slot_step(cache.step(1)),
        copy(Elementwise::Copy(cache.Select(0).Select(0), rows.Select(0))) {}

  int64_t token_step, block_step, slot_step;
  Elementwise copy;
};

KernelPtr PrepareCopy(const Request& request) {
  return CopyFrom(request.call, op::copy::kSrc);
}

KernelPtr PrepareFill(const Request& request) {
  if (IsTensor(request.call.values[op::fill::kValue]))
    return CopyFrom(request.call, op::fill::kValue);
  const View out = View::Of(OutputOf(request.call));
  const FloatType type = out.float_type();
  const DenseLoop loop = VisitFloat(
      type, [](auto element) -> DenseLoop { return Fill<decltype(element)>; });
  return KernelOf([type, engine = Elementwise(loop, {out})](
                      const InfiniOpsCall& call) {
    engine.Run({DataOf(OutputOf(call))},
               {CheckedNumber(call.values[op::fill::kValue], type, "value")});
  });
}

KernelPtr PrepareCat(const Request& request) {
  struct Part {
    int input;
    int64_t offset;
    Elementwise copy;
  };
  const InfiniOpsValue& inputs = request.call.values[op::cat::kTensors];
  const View out = View::Of(OutputOf(request.call));
  const int dim =
      (request.call.values[op::cat::kDim].as.integer + out.rank()) % out.rank();
  std::vector<Part> parts;
  for (int64_t i = 0, start = 0; i < inputs.count; ++i) {
    const View source = View::Of(inputs.as.tensor[i]);
    if (source.elements() == 0) continue;
    const View target = out.Narrow(dim, start, source.shape[dim]);
    parts.push_back(
        {int(i), start * out.step(dim), Elementwise::Copy(target, source)});
    start += source.shape[dim];
  }
  // The threads start once, and each takes the same share of every input.
  constexpr int64_t kMaxShares = 1 << 12;
  int64_t shares = 0, cost = 0;
  for (const Part& part : parts) {
    shares = std::max(shares, std::min(part.copy.pieces(), kMaxShares));
    cost += part.copy.cost();
  }
  return KernelOf([=, parts = std::move(parts)](const InfiniOpsCall& call) {
    ParallelFor(shares, cost, [&](int64_t begin, int64_t end) {
      for (const auto& [input, offset, copy] : parts) {
        copy.RunPieces(
            {DataOf(OutputOf(call)) + offset,
             static_cast<char*>(
                 call.values[op::cat::kTensors].as.tensor[input].data)},
            copy.pieces() * begin / shares, copy.pieces() * end / shares);
      }
    });
  });
}

KernelPtr PrepareEmbedding(const Request& request) {
  const InfiniOpsValue* values = request.call.values;
  if (!IsNone(values[op::embedding::kMaxNorm])) Decline("takes no `max_norm`");
  const View weight = View::Of(values[op::embedding::kWeight]);
  return KernelOf([weight, indices = IndexTensor(values[op::embedding::kInput]),
                   out = Rows(View::Of(OutputOf(request.call)))](
                      const InfiniOpsCall& call) {
    indices.RequireUnder(call.values[op::embedding::kInput], weight.shape[0],
                         "input");
    const int bytes = weight.element_bytes();
    ParallelFor(indices.count(), 2 * indices.count() * out.width * bytes,
                [&](int64_t begin, int64_t end) {
                  for (int64_t i = begin; i < end; ++i) {
                    const char* row =
                        DataOf(call.values[op::embedding::kWeight]) +
                        indices.At(call.values[op::embedding::kInput], i) *
                            weight.step(0);
                    CopyElements(DataOf(OutputOf(call)) + out.starts.At(i)[0],
                                 out.step, row, weight.step(1), out.width,
                                 bytes);
                  }
                });
  });
}

KernelPtr PrepareCacheWrite(const Request& request) {
  using namespace op::reshape_and_cache_flash;
  const InfiniOpsValue* values = request.call.values;
  if (values[kKvCacheDtype].as.string != std::string("auto"))
    Decline("takes no fp8 cache");
  const View cache = View::Of(values[kKeyCache]);
  const std::array<CacheWriter, 2> writers{
      CacheWriter(View::Of(values[kKey]), cache),
      CacheWriter(View::Of(values[kValue]), View::Of(values[kValueCache]))};
  const int64_t block_size = cache.shape[1], room = cache.shape[0] * block_size;
  const int64_t token_cost =
      4 * cache.shape[2] * cache.shape[3] * cache.element_bytes();
  return KernelOf([=, slots = IndexTensor(values[kSlotMapping])](
                      const InfiniOpsCall& call) {
    for (int64_t token = 0; token < slots.count(); ++token) {
      if (slots.At(call.values[kSlotMapping], token) >= room) {
        throw Error(INFINI_OPS_BAD_INDEX,
                    "`slot_mapping` must be under the caches' " +
                        std::to_string(room) + " slots");
      }
    }
    // A thread to each cache, so that the last of two tokens in a slot wins.
    ParallelFor(2, slots.count() * token_cost, [&](int64_t begin, int64_t end) {
      for (int64_t which = begin; which < end; ++which) {
        const CacheWriter& writer = writers[which];
        for (int64_t token = 0; token < slots.count(); ++token) {
          const int64_t slot = slots.At(call.values[kSlotMapping], token);
          if (slot < 0) continue;
          writer.copy.Run(
              {DataOf(call.values[which ? kValueCache : kKeyCache]) +
                   slot / block_size * writer.block_step +
                   slot % block_size * writer.slot_step,
               DataOf(call.values[which ? kValue : kKey]) +
                   token * writer.token_step});
        }
      }
    });
  });
}

const Serves kCopyEntries{{op::cast::kOperator, op::copy::kOperator},
                          PrepareCopy};
const Serves kFillEntries{{op::fill::kOperator}, PrepareFill};
const Serves kCatEntries{{op::cat::kOperator}, PrepareCat};
const Serves kEmbeddingEntries{{op::embedding::kOperator}, PrepareEmbedding};
const Serves kCacheWriteEntries{{op::reshape_and_cache_flash::kOperator},
                                PrepareCacheWrite};

}  // namespace
}  // namespace infini_ops
