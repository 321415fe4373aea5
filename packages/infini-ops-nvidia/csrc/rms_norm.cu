// `rms_norm`. A row stays in registers between its sum and its scaling, so it
// is read once; only what does not fit is read again.

#include <algorithm>
#include <string>

#include "driver.h"
#include "kernel.h"
#include "pack.cuh"
#include "walk.h"

namespace infini_ops::nvidia {
namespace {

constexpr int kWarpSize = 32;
constexpr int kMaxThreads = 1024;
constexpr int kMinBlockThreads = 128;
constexpr int kHeldPacks = 4;

struct RmsNormArguments {
  char* out;
  const char* input;
  const char* weight;
  int64_t out_step;  // Bytes from one pack of a row to the next.
  int64_t input_step;
  int64_t weight_step;
  int64_t packs;
  float inverse_width;
  float eps;
  Walk rows;
};

// `blockDim.x` threads share a row. That is a power of two.
__device__ float SumOverRow(float value) {
  __shared__ float partial[kMaxThreads / kWarpSize];
  for (int mask = min(blockDim.x, kWarpSize) / 2; mask > 0; mask /= 2) {
    value += __shfl_xor_sync(~0u, value, mask);
  }
  if (blockDim.x <= kWarpSize) return value;
  const int warps = blockDim.x / kWarpSize;
  float* row = partial + threadIdx.y * warps;
  if (threadIdx.x % kWarpSize == 0) row[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = row[threadIdx.x & (warps - 1)];
  for (int mask = warps / 2; mask > 0; mask /= 2) {
    value += __shfl_xor_sync(~0u, value, mask);
  }
  return value;
}

template <typename T, int kCount>
__device__ float SumOfSquares(const Pack<T, kCount>& pack) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float value = float(pack.Get(i));
    sum += value * value;
  }
  return sum;
}

template <typename T, typename W, int kCount>
__global__ void __launch_bounds__(kMaxThreads)
    RmsNormKernel(const __grid_constant__ RmsNormArguments arguments) {
  using Values = Pack<T, kCount>;
  const uint64_t row = uint64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  // Threads past the last row still take part in the block's barrier.
  const int64_t packs = row < arguments.rows.count ? arguments.packs : 0;
  const Position at = arguments.rows.At(row);
  const auto load = [&](int64_t index) {
    return *reinterpret_cast<const Values*>(arguments.input + at.offsets[1] +
                                            index * arguments.input_step);
  };
  const int64_t first_reread = threadIdx.x + kHeldPacks * blockDim.x;

  Values held[kHeldPacks] = {};
#pragma unroll
  for (int p = 0; p < kHeldPacks; ++p) {
    const int index = threadIdx.x + p * blockDim.x;
    if (index < packs) held[p] = load(index);
  }
  float sum = 0;
#pragma unroll 2
  for (int64_t index = first_reread; index < packs; index += blockDim.x) {
    sum += SumOfSquares(load(index));
  }
#pragma unroll
  for (int p = 0; p < kHeldPacks; ++p) sum += SumOfSquares(held[p]);
  const float scale =
      rsqrtf(SumOverRow(sum) * arguments.inverse_width + arguments.eps);

  const auto store = [&](int64_t index, Values values) {
    const auto weights = *reinterpret_cast<const Pack<W, kCount>*>(
        arguments.weight + index * arguments.weight_step);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values.Set(i, T(float(values.Get(i)) * scale * float(weights.Get(i))));
    }
    *reinterpret_cast<Values*>(arguments.out + at.offsets[0] +
                               index * arguments.out_step) = values;
  };
#pragma unroll
  for (int p = 0; p < kHeldPacks; ++p) {
    const int index = threadIdx.x + p * blockDim.x;
    if (index < packs) store(index, held[p]);
  }
#pragma unroll 1
  for (int64_t index = first_reread; index < packs; index += blockDim.x) {
    store(index, load(index));
  }
}

template <typename T, typename W>
const void* KernelSymbol(bool packed) {
  return reinterpret_cast<const void*>(
      packed ? RmsNormKernel<T, W, 16 / sizeof(T)> : RmsNormKernel<T, W, 1>);
}

std::string VariantName(int packs_per_thread) {
  return "packs" + std::to_string(packs_per_thread);
}

class RmsNorm : public Kernel {
 public:
  explicit RmsNorm(const Request& request) {
    const View out = View::Of(OutputOf(request.call));
    const View input = View::Of(request.call.values[0]);
    const View weight = View::Of(request.call.values[1]);
    const FloatType type = input.float_type();
    const bool wide_weight = weight.float_type() == FloatType::kFloat32;
    if (!wide_weight && !SameDtype(weight, input)) {
      Decline("`weight` must have the input's dtype or be float32");
    }
    const int last = input.rank() - 1;
    const int64_t width = input.shape[last];
    const std::vector<Axis> rows =
        Coalesce({out.Select(last), input.Select(last)});
    const int full_pack = 16 / input.element_bytes();
    const bool packed = width % full_pack == 0 && out.strides[last] == 1 &&
                        input.strides[last] == 1 && weight.strides[0] == 1 &&
                        StaysAligned(out, 0, rows, 16) &&
                        StaysAligned(input, 1, rows, 16) &&
                        weight.alignment == 16;
    const int pack = packed ? full_pack : 1;

    arguments_.out_step = out.strides[last] * out.element_bytes() * pack;
    arguments_.input_step = input.strides[last] * input.element_bytes() * pack;
    arguments_.weight_step = weight.strides[0] * weight.element_bytes() * pack;
    arguments_.packs = width / pack;
    arguments_.inverse_width = static_cast<float>(1.0 / width);
    arguments_.rows = Walk::Over(rows);

    int threads = 1;
    const int64_t wanted = CeilDiv(arguments_.packs, PacksPerThread(request));
    while (threads < std::min<int64_t>(wanted, kMaxThreads)) threads *= 2;
    const int rows_per_block = std::max(1, kMinBlockThreads / threads);
    const void* symbol = VisitFloat(type, [&](auto element) {
      using T = decltype(element);
      return wide_weight ? KernelSymbol<T, float>(packed)
                         : KernelSymbol<T, T>(packed);
    });
    launcher_ = Launcher(symbol, CeilDiv(arguments_.rows.count, rows_per_block),
                         threads, rows_per_block);
  }

  void Run(const InfiniOpsCall& call) const override {
    RmsNormArguments arguments = arguments_;
    arguments.out = DataOf(OutputOf(call));
    arguments.input = DataOf(call.values[0]);
    arguments.weight = DataOf(call.values[1]);
    arguments.eps = static_cast<float>(NumberOf(call.values[2]));
    launcher_(&arguments, call.stream);
  }

 private:
  // Few rows cannot fill the GPU, so each is spread over more threads.
  int PacksPerThread(const Request& request) const {
    if (request.variant.empty()) {
      return arguments_.rows.count < 256 ? 1 : kHeldPacks;
    }
    for (int packs = 1; packs <= kHeldPacks; packs *= 2) {
      if (request.variant == VariantName(packs)) return packs;
    }
    Decline("has no variant `" + request.variant + "`");
  }

  RmsNormArguments arguments_{};
  Launcher launcher_;
};

}  // namespace

KernelPtr PrepareRmsNorm(const Request& request) {
  return std::make_unique<RmsNorm>(request);
}

Variants RmsNormVariants(const Request&) { return {VariantName(2)}; }

}  // namespace infini_ops::nvidia
