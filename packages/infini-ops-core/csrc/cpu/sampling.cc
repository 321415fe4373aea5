// The sampler and its probabilities. Vector passes narrow a row down to the few
// tokens that may be kept, and only those are ranked and get noise.

#include <algorithm>
#include <array>
#include <cfloat>

#include "exponential.h"
#include "kernel.h"
#include "rows.h"
#include "threads.h"

namespace infini_ops {
namespace {

struct Token {
  int32_t id;
  float score;  // Its log-weight. The highest is 0.
};

using Tokens = std::vector<Token>;

constexpr auto kHigher = [](Token a, Token b) { return a.score > b.score; };

struct Filter {
  int64_t top_k;
  float top_p, min_p, heat;
  bool is_joint;
};

void DropBelow(float least, Tokens& tokens) {
  const auto is_low = [=](Token token) { return token.score < least; };
  tokens.erase(std::remove_if(tokens.begin(), tokens.end(), is_low),
               tokens.end());
}

// Keeps the `k` highest and their ties, and returns the lowest score of those.
float KeepHighest(size_t k, Tokens& tokens) {
  std::nth_element(tokens.begin(), tokens.begin() + k - 1, tokens.end(),
                   kHigher);
  const float least = tokens[k - 1].score;
  DropBelow(least, tokens);
  return least;
}

double MassOf(Tokens::iterator begin, Tokens::iterator end) {
  double mass = 0;
  for (; begin != end; ++begin) mass += std::exp(begin->score);
  return mass;
}

// Keeps those with less than `budget` above them, and always the highest.
void KeepLikeliest(double budget, Tokens& tokens) {
  auto kept = tokens.begin(), end = tokens.end();
  while (end - kept > 1) {
    const auto middle = kept + (end - kept) / 2;
    std::nth_element(kept, middle, end, kHigher);
    if (const double above = MassOf(kept, middle); above < budget) {
      budget -= above, kept = middle;
    } else {
      end = middle;
    }
  }
  DropBelow(kept->score, tokens);
}

template <typename T>
class Row {
 public:
  Row(const T* logits, int64_t size) : logits_(logits), size_(size) {
    Floats peaks = Splat(-INFINITY);
    ForEachVector(size, [&](int64_t i, int count) {
      peaks = Larger(At(i, count), peaks);
    });
    for (int lane = 0; lane < kLanes; ++lane)
      peak_ = std::max(peak_, peaks[lane]);
  }

  // All that may be drawn, in any order.
  [[gnu::flatten]] void Keep(const Filter& filter, Tokens& tokens) const {
    tokens.clear();
    if (!(filter.heat > 0 && peak_ > -INFINITY))
      return tokens.push_back({Greedy(), 0});
    const bool has_top_k = filter.top_k > 0 && filter.top_k < size_,
               has_top_p = !(filter.top_p >= 1),
               weighs_all = has_top_p && (filter.is_joint || !has_top_k);
    const float floor = std::log(std::min(filter.min_p, 1.0f));
    double total = 0;
    float least = -FLT_MAX;
    if (weighs_all) {
      total = SumOverVectors(size_, [&](int64_t i, int count, Floats sums) {
        return sums + Exp<false>(Scores(i, count, filter.heat));
      });
      // All that are below this weigh less than half of what top-p drops.
      const double share = (1 - std::max(0.0f, filter.top_p)) / 2;
      least = std::min(0.0, std::log(share * total / size_));
    }
    if (weighs_all || !has_top_p) least = std::max(least, floor);
    size_t room = has_top_k ? 2 * filter.top_k + 64 : SIZE_MAX;
    ForEachVector(size_, [&](int64_t i, int count) {
      const Floats scores = Scores(i, count, filter.heat);
      if (!Any(scores >= least)) return;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (scores[lane] >= least)
          tokens.push_back({int32_t(i + lane), scores[lane]});
      }
      if (tokens.size() < room) return;
      least = KeepHighest(filter.top_k, tokens);
      room = 2 * tokens.size() + 64;
    });
    if (has_top_k && tokens.size() > size_t(filter.top_k))
      KeepHighest(filter.top_k, tokens);
    if (has_top_p && !weighs_all) total = MassOf(tokens.begin(), tokens.end());
    if (has_top_p) KeepLikeliest(filter.top_p * total, tokens);
    DropBelow(floor, tokens);
  }

 private:
  // NaN, and whatever is past the end, is -inf.
  Floats At(int64_t i, int count) const {
    Floats values = Larger(Load(logits_ + i, count), Splat(-INFINITY));
    for (int lane = count; lane < kLanes; ++lane) values[lane] = -INFINITY;
    return values;
  }

  Floats Scores(int64_t i, int count, float heat) const {
    const Floats values = At(i, count);
    return values == peak_ ? Floats{}
                           : Larger((values - peak_) / heat, Splat(-INFINITY));
  }

  int32_t Greedy() const {
    for (int64_t i = 0;; i += kLanes) {
      const auto is_peak =
          (size_ - i < kLanes ? At(i, size_ - i) : At(i, kLanes)) == peak_;
      if (!Any(is_peak)) continue;
      for (int lane = 0;; ++lane) {
        if (is_peak[lane]) return i + lane;
      }
    }
  }

  const T* logits_;
  int64_t size_;
  float peak_ = -INFINITY;
};

using Counter = std::array<uint32_t, 4>;

Counter Philox(Counter counter, uint64_t seed) {
  uint32_t low = seed, high = seed >> 32;
#pragma GCC unroll 10
  for (int round = 0; round < 10;
       ++round, low += 0x9E3779B9, high += 0xBB67AE85) {
    const uint64_t first = uint64_t{0xD2511F53} * counter[0],
                   second = uint64_t{0xCD9E8D57} * counter[2];
    counter = {uint32_t(second >> 32) ^ counter[1] ^ low, uint32_t(second),
               uint32_t(first >> 32) ^ counter[3] ^ high, uint32_t(first)};
  }
  return counter;
}

int32_t Draw(const Tokens& tokens, uint32_t draw, uint64_t seed,
             uint64_t offset) {
  Token best{0, -INFINITY};
  Counter words{};
  uint32_t group = ~0u;
  for (const Token& token : tokens) {
    if (const uint32_t own = token.id / 4; own != group)
      words = Philox(
          {group = own, draw, uint32_t(offset), uint32_t(offset >> 32)}, seed);
    const uint32_t word = words[token.id % 4];
    // Its leading ones bound the noise, which saves most of the logarithms.
    if (token.score + 0.7f * (__builtin_clz(~word | 1) + 1) < best.score)
      continue;
    const float noisy =
        token.score - std::log(-std::log(((word >> 9) + 0.5f) * 0x1p-23f));
    if (noisy > best.score || (noisy == best.score && token.id < best.id))
      best = {token.id, noisy};
  }
  return best.id;
}

// Which row of the logits a draw is from.
struct Place {
  int64_t draw, row, rows;

  // A number, or a tensor with a value per row or draw.
  template <typename T>
  T Setting(const InfiniOpsValue& value) const {
    if (IsNone(value)) return 0;
    if (!IsTensor(value))
      return value.kind == INFINI_OPS_VALUE_REAL ? T(value.as.real)
                                                 : T(value.as.integer);
    const InfiniOpsTensor& tensor = *value.as.tensor;
    const int64_t count = tensor.ndim ? tensor.shape[0] : 1;
    return ReadNumber<T>(
        value,
        count == 1 ? 0 : (count == rows ? row : draw) * tensor.strides[0]);
  }
};

// Positions among the operator's parameters. The first three agree.
struct Roles {
  int order, out, temperature, min_p, indices = kAbsent;
};

class Sampling : public Kernel {
 public:
  Sampling(const InfiniOpsCall& call, Roles roles)
      : roles_(roles),
        logits_(View::Of(call.values[0])),
        out_(View::Of(call.values[roles.out])),
        indices_(ValueAt(call, roles.indices)),
        is_joint_(call.values[roles.order].as.string == std::string("joint")) {
    run_ = VisitFloat(View::Of(call.values[0]).float_type(), [](auto element) {
      return &Sampling::RunOn<decltype(element)>;
    });
    if (logits_.width > INT32_MAX) Decline("takes up to 2^31 tokens");
    for (int position = 1; position < call.count; ++position)
      RequireReadableNumbers(call.values[position]);
  }

  void Run(const InfiniOpsCall& call) const override { (this->*run_)(call); }

 private:
  bool draws() const { return roles_.indices != kAbsent; }

  template <typename T>
  void RunOn(const InfiniOpsCall& call) const {
    const InfiniOpsValue& indices = ValueAt(call, roles_.indices);
    const int64_t rows = logits_.starts.count(),
                  count = draws() ? out_.width : rows;
    if (IsTensor(indices)) indices_.RequireUnder(indices, rows, "indices");
    ParallelFor(
        count, 8 * count * logits_.width, [&](int64_t begin, int64_t end) {
          DenseRows<T> logits(logits_, DataOf(call.values[0]));
          Tokens tokens;
          for (int64_t draw = begin; draw < end; ++draw) {
            const Place at{
                draw, IsTensor(indices) ? indices_.At(indices, draw) : draw,
                rows};
            const Filter filter{
                at.Setting<int64_t>(call.values[1]),
                at.Setting<float>(call.values[2]),
                at.Setting<float>(call.values[roles_.min_p]),
                at.Setting<float>(call.values[roles_.temperature]), is_joint_};
            Row<T>(logits.Read(at.row), logits_.width).Keep(filter, tokens);
            draws() ? WriteToken(call, at, tokens)
                    : WriteProbabilities(call, at, tokens);
          }
        });
  }

  void WriteToken(const InfiniOpsCall& call, Place at,
                  const Tokens& tokens) const {
    using namespace op::top_k_top_p_sampling_from_logits;
    const int64_t token =
        Draw(tokens, call.values[kBatchInvariant].as.integer ? 0 : at.draw,
             at.Setting<int64_t>(call.values[kSeed]),
             at.Setting<int64_t>(call.values[kOffset]));
    const int32_t narrow = token;
    const int bytes = call.values[kOut].as.tensor->dtype.bits / 8;
    std::memcpy(DataOf(call.values[kOut]) + at.draw * out_.step,
                bytes == 8 ? static_cast<const void*>(&token) : &narrow, bytes);
  }

  void WriteProbabilities(const InfiniOpsCall& call, Place at,
                          Tokens& tokens) const {
    const double total = MassOf(tokens.begin(), tokens.end());
    DenseRows<float>(out_, DataOf(call.values[roles_.out]))
        .Write(at.row, [&](float* out) {
          std::memset(out, 0, out_.width * sizeof(float));
          for (const Token& token : tokens)
            Store(out + token.id, Splat(std::exp(token.score) / total), 1);
        });
  }

  Roles roles_;
  Rows logits_, out_;
  IndexTensor indices_;
  bool is_joint_;
  void (Sampling::*run_)(const InfiniOpsCall&) const;
};

// `_backends/cpu.py` sees to a missing seed, and to `check_nan`.
KernelPtr PrepareDraw(const Request& request) {
  using namespace op::top_k_top_p_sampling_from_logits;
  return std::make_unique<Sampling>(
      request.call,
      Roles{kFilterApplyOrder, kOut, kTemperature, kMinP, kIndices});
}

KernelPtr PrepareProbabilities(const Request& request) {
  using namespace op::top_k_top_p_probs_from_logits;
  return std::make_unique<Sampling>(
      request.call, Roles{kFilterApplyOrder, kOut, kTemperature, kMinP});
}

const Serves kDrawEntries{
    {{op::top_k_top_p_sampling_from_logits::kOperator, 2}}, PrepareDraw};
const Serves kProbabilityEntries{{op::top_k_top_p_probs_from_logits::kOperator},
                                 PrepareProbabilities};

}  // namespace
}  // namespace infini_ops
