#include "attention.h"
#include "fp8.cuh"

namespace infini_ops {
namespace {

constexpr int kThreads = 128;

struct AppendArguments {
  AttentionProblem problem;
  HeadTensor k, v;
};

// Eight elements.
template <typename T>
__device__ void Store(CacheFormat format, char* row, int index, uint4 pack,
                      float scale) {
  if (format == CacheFormat::kLikeQueries) {
    reinterpret_cast<uint4*>(row)[index] = pack;
    return;
  }
  T elements[8];
  memcpy(elements, &pack, sizeof(pack));
  uint64_t bytes = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    bytes |=
        uint64_t{Quantize(elements[i], scale, format == CacheFormat::kE5m2)}
        << 8 * i;
  }
  reinterpret_cast<uint64_t*>(row)[index] = bytes;
}

// A block to a token.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    AppendKernel(const __grid_constant__ AppendArguments a) {
  const AttentionProblem& p = a.problem;
  const int sequence = blockIdx.x / p.appended, token = blockIdx.x % p.appended;
  const CacheSlot slot =
      p.Locate(sequence, p.KeysOf(sequence).length - p.appended + token, true);
  if (p.Address(p.k, slot, 0) == nullptr) return;
  const int packs = max(p.depth, p.width) / 8;
  for (int i = threadIdx.x; i < p.kv_heads * packs; i += kThreads) {
    const int head = i / packs, pack = i % packs;
    const bool in_key = 8 * pack < p.depth, in_value = 8 * pack < p.width;
    const uint4 key = LoadCached(a.k.At(sequence, token, head) + 16 * pack,
                                 in_key),
                value = LoadCached(a.v.At(sequence, token, head) + 16 * pack,
                                   in_value);
    if (in_key)
      Store<T>(p.format, p.k.At(slot.block, slot.token, head), pack, key,
               p.k_scales.At(sequence, head));
    if (in_value)
      Store<T>(p.format, p.v.At(slot.block, slot.token, head), pack, value,
               p.v_scales.At(sequence, head));
  }
}

}  // namespace

CacheAppend::CacheAppend(const AttentionProblem& problem)
    : launcher_(
          Symbol(problem.type == FloatType::kFloat16 ? AppendKernel<Half>
                                                     : AppendKernel<Bfloat16>),
          int64_t{problem.batch} * problem.appended, kThreads) {}

void CacheAppend::Run(const AttentionProblem& problem, const HeadTensor& k,
                      const HeadTensor& v, void* stream) const {
  AppendArguments arguments{problem, k, v};
  launcher_(&arguments, stream);
}

}  // namespace infini_ops
