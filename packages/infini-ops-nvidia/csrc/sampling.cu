// Top-k, top-p and min-p sampling, with no sort.
//
// A radix selection finds the k-th highest logit. Top-p needs no threshold: the
// token with the highest noisy score is tested against it, and if it fails, so
// does every token at or below it, and the best of the rest is next. Each
// failure halves the remaining mass on average. Noise is worked out only for
// tokens that a bound on it does not rule out.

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

// Above the noise of that word and of any lower one, in base 2, with room for
// rounding: `-log(u)` is at least `1 - u`.
__device__ float MostNoise(uint32_t word) {
  return __clz(~word | 0x100) + 1.01f;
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

  // Calls `visit(first token, logits)` with each group of this thread. The
  // lanes of a warp do so together.
  template <typename Visit>
  __device__ void ForEachGroup(Visit visit) const {
    constexpr int kInFlight = 4;
    const int stride = a.team.size() * kGroup;
    const int end = a.vocabulary + threadIdx.x % kWarpSize * kGroup;
    for (int first = a.team.member() * kGroup; first < end;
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
        if (above < k && k <= above + totals[highest - i])
          found[0] = highest - i, found[1] = k - above;
      }
    }
    __syncthreads();
    prefix |= found[0] << shift;
    k = found[1];
  }
  return fmaxf(Ranked::ValueOf(prefix), -INFINITY);
}

struct Survey {
  Ranked best;  // By noisy score.
  float mass;
};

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

  Ranked greedy{};
  row.ForEachGroup([&](int first, const float (&logits)[kGroup]) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i)
      greedy = Highest{}(greedy, Ranked::Of(logits[i], first + i));
  });
  greedy = Reduce(a.team, greedy, Highest{});
  const float peak = greedy.value();
  uint32_t token = greedy.index();

  if (heat > 0 && peak > -INFINITY) {
    float least =
        top_k > 0 && top_k < a.vocabulary ? KthHighest(row, top_k) : -INFINITY;
    float least_weighed = a.is_joint && top_p < 1 ? -INFINITY : least,
          budget = 0;
    const float rate = fminf(kLog2E / heat, FLT_MAX),
                least_score = logf(min_p > 1 ? 1 : min_p);
    const auto below_peak = [&](float logit, float difference) {
      return logit == peak ? 0 : fmaxf(difference, -INFINITY);
    };
    const auto in_base_2 = [&](float logit) {
      return below_peak(logit, (logit - peak) * rate);
    };
    // The first round weighs all that top-p is a share of. Each later one
    // weighs what is above the candidate, and draws the next from that.
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      Survey survey{};
      float to_beat = -INFINITY;  // This warp's best so far, in base 2.
      row.ForEachGroup([&](int first, const float (&logits)[kGroup]) {
        const float highest =
            fmaxf(fmaxf(logits[0], logits[1]), fmaxf(logits[2], logits[3]));
        const bool exists = highest > -INFINITY;
        if (!__any_sync(~0u, exists && highest >= least_weighed)) return;
#pragma unroll
        for (float logit : logits) {
          if (logit >= least_weighed) survey.mass += Exp2(in_base_2(logit));
        }
        const auto is_beaten = [&](uint32_t word) {
          return !__any_sync(
              ~0u, exists && highest >= least &&
                       !(in_base_2(highest) + MostNoise(word) < to_beat));
        };
        if (is_beaten(~0u)) return;
        const uint4 noise = Philox(
            {uint32_t(first / kGroup), a.is_invariant ? 0 : uint32_t(draw),
             uint32_t(offset), uint32_t(offset >> 32)},
            {uint32_t(seed), uint32_t(seed >> 32)});
        if (is_beaten(max(max(noise.x, noise.y), max(noise.z, noise.w))))
          return;
        const uint32_t words[kGroup] = {noise.x, noise.y, noise.z, noise.w};
#pragma unroll
        for (int i = 0; i < kGroup; ++i) {
          const float score = below_peak(logits[i], (logits[i] - peak) / heat);
          if (logits[i] < least || score < least_score) continue;
          survey.best = Highest{}(
              survey.best, Ranked::Of(score + Gumbel(words[i]), first + i));
        }
        to_beat = kLog2E * Ranked::ValueOf(__reduce_max_sync(
                               ~0u, uint32_t(survey.best.bits >> 32)));
      });
      __syncthreads();
      survey = Reduce(a.team, survey, [](Survey x, Survey y) {
        return Survey{Highest{}(x.best, y.best), x.mass + y.mass};
      });
      if (is_first) {
        budget = top_p * survey.mass;
      } else if (survey.mass < budget) {
        break;
      }
      token = survey.best.index();
      const float logit = row.At(token);
      if (top_p >= 1 || logit == peak) break;
      least = least_weighed = nextafterf(logit, INFINITY);
    }
  }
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
