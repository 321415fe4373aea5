// Top-k, top-p and min-p sampling, with no sort.
//
// A radix selection finds the k-th highest logit. Top-p needs no threshold: the
// token with the highest noisy score is tested against it, and if it fails, so
// does every token at or below it, and the best of the rest is next. Each
// failure halves the remaining mass on average. Noise is worked out only for
// the few tokens that a bound on it does not rule out, and they serve as the
// next candidates too.

#include "indices.h"
#include "kernel.h"
#include "pack.cuh"
#include "partition.h"
#include "row_team.cuh"

namespace infini_ops {
namespace {

constexpr int kThreads = 512;
constexpr int kDigitBits = 8;
constexpr int kDigits = 1 << kDigitBits;
constexpr int kGroup = 4;  // Tokens that share a Philox counter.

using namespace op::top_k_top_p_sampling_from_logits;

// A number, or an int64 or float32 tensor with a value per row or draw.
template <typename T>
struct Setting {
  const char* data;
  int64_t row_step, draw_step;
  bool is_int32;
  T number;

  static Setting Of(const InfiniOpsValue& value, int64_t rows) {
    if (!IsTensor(value)) return {};
    const View view = View::Of(value);
    const bool is_int32 =
        view.dtype.code == INFINI_OPS_INT && view.dtype.bits == 32;
    const bool is_exact =
        view.element_bytes() == sizeof(T) &&
        view.dtype.code ==
            (std::is_integral_v<T> ? INFINI_OPS_INT : INFINI_OPS_FLOAT);
    if (!is_int32 && !is_exact) Decline("a setting has an unusual dtype");
    const int64_t step = view.elements() > 1 ? view.step(0) : 0;
    const bool is_per_row = view.elements() == rows;
    return {nullptr, is_per_row ? step : 0, is_per_row ? 0 : step, is_int32};
  }

  void Take(const InfiniOpsValue& value) {
    data = DataOrNull(value);
    if (data != nullptr || IsNone(value)) return;
    number = value.kind == INFINI_OPS_VALUE_REAL ? T(value.as.real)
                                                 : T(value.as.integer);
  }

  __device__ T At(int64_t row, int64_t draw) const {
    if (data == nullptr) return number;
    const char* address = data + row * row_step + draw * draw_step;
    return is_int32 ? T(*reinterpret_cast<const int32_t*>(address))
                    : *reinterpret_cast<const T*>(address);
  }
};

struct SamplingArguments {
  const char* logits;
  int64_t row_step, token_step;
  uint64_t rows;
  int vocabulary;
  bool is_packed, is_joint, is_out_wide, is_invariant;
  char* out;
  int64_t out_step;
  Indices indices;
  Setting<int64_t> top_k, seed, offset;
  Setting<float> top_p, temperature, min_p;
  RowTeam team;
};

__device__ uint4 Philox(uint4 counter, uint2 key) {
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * counter.x,
                   second = uint64_t{0xCD9E8D57} * counter.z;
    counter = {uint32_t(second >> 32) ^ counter.y ^ key.x, uint32_t(second),
               uint32_t(first >> 32) ^ counter.w ^ key.y, uint32_t(first)};
    key = {key.x + 0x9E3779B9, key.y + 0xBB67AE85};
  }
  return counter;
}

__device__ float Gumbel(uint32_t word) {
  return -logf(-logf(((word >> 9) + 0.5f) * 0x1p-23f));
}

// Below `-log(u)` for that word and for any lower one, as `1 - u` is.
__device__ float LeastWait(uint32_t word) {
  return __uint_as_float(0x3F800000 | ~word >> 9) - 1;
}

template <typename T>
struct Row {
  const SamplingArguments& a;
  const char* data;

  // NaN, and whatever is past the end, is -inf.
  __device__ float At(int token) const {
    if (token >= a.vocabulary) return -INFINITY;
    return fmaxf(
        float(*reinterpret_cast<const T*>(data + token * a.token_step)),
        -INFINITY);
  }

  // Calls `visit(first token, logits)` with each group of this thread.
  template <typename Visit>
  __device__ void ForEachGroup(Visit visit) const {
    constexpr int kInFlight = 4;
    const int stride = a.team.size() * kGroup;
    for (int first = a.team.member() * kGroup; first < a.vocabulary;
         first += kInFlight * stride) {
      Pack<T, kGroup> packs[kInFlight];
#pragma unroll
      for (int p = 0; p < kInFlight; ++p) {
        const int token = first + p * stride;
        if (a.is_packed && token < a.vocabulary) {
          packs[p] = *reinterpret_cast<const Pack<T, kGroup>*>(
              data + int64_t{token} * sizeof(T));
        } else {
#pragma unroll
          for (int i = 0; i < kGroup; ++i) packs[p].Set(i, T(At(token + i)));
        }
      }
#pragma unroll
      for (int p = 0; p < kInFlight; ++p) {
        float logits[kGroup];
#pragma unroll
        for (int i = 0; i < kGroup; ++i)
          logits[i] = fmaxf(float(packs[p].Get(i)), -INFINITY);
        visit(first + p * stride, logits);
      }
    }
  }
};

// A value that exactly the `k` highest logits and their ties reach.
template <typename T>
__device__ float KthHighest(const Row<T>& row, uint32_t k) {
  __shared__ uint32_t counts[kDigits], totals[kDigits], found[2];
  // Lower bits are the same for all values that agree in these.
  constexpr int kLastShift = sizeof(T) == 4              ? 0
                             : std::is_same_v<T, __half> ? 8
                                                         : 16;
  const RowTeam& team = row.a.team;
  uint32_t prefix = 0;
#pragma unroll 1
  for (int shift = 32 - kDigitBits; shift >= kLastShift; shift -= kDigitBits) {
    if (threadIdx.x < kDigits) counts[threadIdx.x] = 0;
    __syncthreads();
    row.ForEachGroup([&](int, const float (&logits)[kGroup]) {
#pragma unroll
      for (float logit : logits) {
        const uint32_t digit = (Ranked::OrderOf(logit) ^ prefix) >> shift;
        if (digit < kDigits) atomicAdd(&counts[digit], 1);
      }
    });
    team.Sync();
    if (threadIdx.x < kDigits) {
      uint32_t total = 0;
#pragma unroll
      for (int block = 0; block < kMaxClusterBlocks; ++block) {
        if (block < team.blocks)
          total += team.InBlock(counts[threadIdx.x], block);
      }
      totals[threadIdx.x] = total;
    }
    team.Sync();
    if (threadIdx.x < kWarpSize) {
      constexpr int kEach = kDigits / kWarpSize;
      const int highest = kDigits - 1 - threadIdx.x * kEach;
      uint32_t own = 0;
      for (int i = 0; i < kEach; ++i) own += totals[highest - i];
      uint32_t through = own;
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const uint32_t earlier = __shfl_up_sync(~0u, through, distance);
        if (threadIdx.x >= distance) through += earlier;
      }
      uint32_t above = through - own;
      for (int i = 0; i < kEach; above += totals[highest - i++]) {
        // None is left to find if all with this digit are kept.
        const uint32_t total = totals[highest - i];
        if (above < k && k <= above + total)
          found[0] = highest - i, found[1] = k - above == total ? 0 : k - above;
      }
    }
    __syncthreads();
    prefix |= found[0] << shift;
    k = found[1];
    if (k == 0) break;
  }
  return fmaxf(Ranked::ValueOf(prefix), -INFINITY);
}

__device__ float HighestOf(const float (&logits)[kGroup]) {
  return fmaxf(fmaxf(logits[0], logits[1]), fmaxf(logits[2], logits[3]));
}

// 0 at the peak, even if that is infinite.
__device__ float BelowPeak(float logit, float peak, float difference) {
  return logit == peak ? 0 : fmaxf(difference, -INFINITY);
}

// A sum of weights, of which the peak's is 1.
struct Mass {
  float peak, sum;
};

// By noisy score. No token but a thread's best is above `rest`.
struct Candidates {
  Ranked best, rest;
};

template <typename T>
struct Sampler {
  // So many tokens are expected to pass the bound on the noise.
  static constexpr float kCandidates = 32;

  Row<T> row;
  float heat, rate, least_score;
  uint4 counter;
  uint2 key;

  __device__ float Weight(float logit, float peak) const {
    return Exp2(BelowPeak(logit, peak, (logit - peak) * rate));
  }

  __device__ Mass Weigh(float least) const {
    const auto at = [&](Mass mass, float peak) {
      return mass.sum * Weight(mass.peak, peak);
    };
    Mass own{-INFINITY, 0};
    row.ForEachGroup([&](int, const float (&logits)[kGroup]) {
      const float highest = HighestOf(logits);
      if (highest < least) return;
      if (highest > own.peak) own = {highest, at(own, highest)};
#pragma unroll
      for (float logit : logits) {
        if (logit >= least) own.sum += Weight(logit, own.peak);
      }
    });
    __syncthreads();
    return Reduce(row.a.team, own, [&](Mass x, Mass y) {
      const float peak = fmaxf(x.peak, y.peak);
      return Mass{peak, __fadd_rn(at(x, peak), at(y, peak))};
    });
  }

  // This thread's, of the tokens from `least` up. With a `mass.sum` of 0 it
  // rules none out.
  __device__ Candidates Draw(float least, Mass mass) const {
    const float bar = mass.sum / kCandidates, per_bar = 1.01f / bar;
    Candidates own{{}, mass.sum > 0 ? Ranked::Of(logf(bar), 0) : Ranked{}};
    row.ForEachGroup([&](int first, const float (&logits)[kGroup]) {
      const float highest = HighestOf(logits);
      if (highest < least || highest == -INFINITY) return;
      const uint4 noise = Philox(
          {uint32_t(first / kGroup), counter.y, counter.z, counter.w}, key);
      if (Weight(highest, mass.peak) * per_bar <
          LeastWait(max(max(noise.x, noise.y), max(noise.z, noise.w))))
        return;
      const uint32_t words[kGroup] = {noise.x, noise.y, noise.z, noise.w};
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        const float score =
            BelowPeak(logits[i], mass.peak, (logits[i] - mass.peak) / heat);
        if (logits[i] < least || score < least_score) continue;
        const Ranked noisy = Ranked::Of(score + Gumbel(words[i]), first + i);
        own.rest = Highest{}(own.rest, {min(own.best.bits, noisy.bits)});
        own.best = Highest{}(own.best, noisy);
      }
    });
    return own;
  }

  // `least` is the lowest logit that top-k keeps.
  __device__ uint32_t Sample(float least, float top_p) const {
    float least_weighed = row.a.is_joint && top_p < 1 ? -INFINITY : least,
          budget;
    Candidates own{};
    uint32_t token = 0;
    // The first round weighs all that top-p is a share of. Each later one
    // weighs what is above the last candidate.
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      Mass mass = Weigh(least_weighed);
      if (is_first) budget = top_p * mass.sum;
      if (is_first ? mass.peak == -INFINITY : mass.sum < budget) return token;
      if (least_weighed < least) mass.sum = 0;
#pragma unroll 1
      for (bool draws = is_first;; draws = true) {
        if (draws) own = Draw(least, mass), mass.sum = 0;
        __syncthreads();
        const Candidates all =
            Reduce(row.a.team, own, [](Candidates x, Candidates y) {
              return Candidates{Highest{}(x.best, y.best),
                                Highest{}(x.rest, y.rest)};
            });
        token = all.best.index();
        if (all.best.bits > all.rest.bits) break;
      }
      const float logit = row.At(token);
      if (top_p >= 1 || logit == mass.peak) return token;
      least = least_weighed = nextafterf(logit, INFINITY);
      if (own.best.bits && row.At(own.best.index()) < least) own.best = {};
    }
  }
};

template <typename T>
__device__ uint32_t FirstHighest(const Row<T>& row) {
  Ranked best{};
  row.ForEachGroup([&](int first, const float (&logits)[kGroup]) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i)
      best = Highest{}(best, Ranked::Of(logits[i], first + i));
  });
  return Reduce(row.a.team, best, Highest{}).index();
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    SamplingKernel(const __grid_constant__ SamplingArguments a) {
  const uint64_t draw = a.team.row();
  uint64_t index = a.indices.data ? a.indices[draw] : draw;
  if (index >= a.rows) index = 0;
  const Row<T> row{a, a.logits + index * a.row_step};
  const float heat = a.temperature.At(index, draw),
              top_p = a.top_p.At(index, draw), min_p = a.min_p.At(index, draw);
  const int64_t top_k = a.top_k.At(index, draw);
  const uint64_t seed = a.seed.At(index, draw),
                 offset = a.offset.At(index, draw);
  const Sampler<T> sampler{row,
                           heat,
                           fminf(kLog2E / heat, FLT_MAX),
                           logf(min_p > 1 ? 1 : min_p),
                           {0, a.is_invariant ? 0 : uint32_t(draw),
                            uint32_t(offset), uint32_t(offset >> 32)},
                           {uint32_t(seed), uint32_t(seed >> 32)}};
  const bool has_top_k = top_k > 0 && top_k < a.vocabulary;
  const uint32_t token =
      heat > 0 ? sampler.Sample(has_top_k ? KthHighest(row, top_k) : -INFINITY,
                                top_p)
               : FirstHighest(row);
  if (a.team.member() != 0) return;
  char* out = a.out + draw * a.out_step;
  if (a.is_out_wide) {
    *reinterpret_cast<int64_t*>(out) = token;
  } else {
    *reinterpret_cast<int32_t*>(out) = token;
  }
}

class Sampling : public Kernel {
 public:
  explicit Sampling(const InfiniOpsCall& call) {
    const InfiniOpsValue* values = call.values;
    const View logits = View::Of(values[kLogits]), out = View::Of(values[kOut]);
    const int64_t rows = logits.shape[0], draws = out.shape[0];
    if (IsNone(values[kSeed]) || values[kCheckNan].as.integer)
      Decline("needs a seed, and checks nothing");
    if (rows == 0 || logits.shape[1] > kMaxWidth)
      Decline("`logits` is empty or too wide");
    const void* symbol = VisitFloat(logits.float_type(), [](auto element) {
      return Symbol(SamplingKernel<decltype(element)>);
    });
    using Integer = Setting<int64_t>;
    using Real = Setting<float>;
    // Its team, and so the order of its sums, must not depend on the batch.
    const bool is_invariant = values[kBatchInvariant].as.integer;
    const int64_t wanted =
        std::max<int64_t>(CeilDiv(logits.shape[1], 4 * kGroup), kDigits);
    arguments_ = {
        nullptr,
        logits.step(0),
        logits.step(1),
        uint64_t(rows),
        int(logits.shape[1]),
        logits.HasPackedRows(kGroup * logits.element_bytes()),
        std::string(values[kFilterApplyOrder].as.string) == "joint",
        out.element_bytes() == 8,
        is_invariant,
        nullptr,
        out.step(0),
        Indices::Of(values[kIndices]),
        Integer::Of(values[kTopK], rows),
        Integer::Of(values[kSeed], rows),
        Integer::Of(values[kOffset], rows),
        Real::Of(values[kTopP], rows),
        Real::Of(values[kTemperature], rows),
        Real::Of(values[kMinP], rows),
        RowTeam::Of(wanted, kThreads,
                    RowTeam::BlocksToFill(DeviceFacts::Of(call.device_id),
                                          is_invariant ? 1 : draws))};
    launcher_ = arguments_.team.Launch(symbol, draws);
  }

  void Run(const InfiniOpsCall& call) const override {
    SamplingArguments arguments = arguments_;
    arguments.logits = DataOf(call.values[kLogits]);
    arguments.out = DataOf(call.values[kOut]);
    arguments.indices.data = DataOrNull(call.values[kIndices]);
    arguments.top_k.Take(call.values[kTopK]);
    arguments.seed.Take(call.values[kSeed]);
    arguments.offset.Take(call.values[kOffset]);
    arguments.top_p.Take(call.values[kTopP]);
    arguments.temperature.Take(call.values[kTemperature]);
    arguments.min_p.Take(call.values[kMinP]);
    launcher_(&arguments, call.stream);
  }

 private:
  SamplingArguments arguments_;
  Launcher launcher_;
};

KernelPtr PrepareSampling(const Request& request) {
  return std::make_unique<Sampling>(request.call);
}

const Serves kSamplingEntries{{{kOperator, 2}},
                              InAnyPartition<PrepareSampling>};

}  // namespace
}  // namespace infini_ops
