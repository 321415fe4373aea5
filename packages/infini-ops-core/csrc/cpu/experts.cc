// `fused_experts` for a few tokens, which reads each expert that is used once.

#include <algorithm>
#include <vector>

#include "activations.h"
#include "dots.h"
#include "expert_gate.h"
#include "rows.h"
#include "threads.h"

namespace infini_ops {
namespace {

using namespace op::fused_experts;

constexpr int kMaxRoutesEach = 16;  // For an average expert.
constexpr int kTileRows = 4;

struct Route {
  int64_t expert, token;
  float weight;
};

// Up to three dimensions, with steps in bytes.
struct Steps {
  Steps() = default;
  explicit Steps(const InfiniOpsValue& value) {
    for (int i = 0; IsTensor(value) && i < value.as.tensor->ndim; ++i)
      steps[i] = View::Of(value).step(i);
  }

  template <typename T>
  T* At(const InfiniOpsValue& value, int64_t i, int64_t j) const {
    return reinterpret_cast<T*>(DataOf(value) + i * steps[0] + j * steps[1]);
  }

  int64_t steps[3] = {};
};

Floats Gated(const ExpertGate& gate, Floats x, Floats up) {
  if (gate.kind == ExpertGate::kRelu2) return x < 0 ? Floats{} : x * x;
  const Floats limit = Splat(gate.limit);
  x = x > limit ? limit : x;
  up = up > limit ? limit : up < -limit ? -limit : up;
  if (gate.kind == ExpertGate::kClamped)
    return TimesSigmoid(x, gate.alpha * x) * (up + 1);
  return up * (gate.kind == ExpertGate::kSilu   ? Silu
               : gate.kind == ExpertGate::kGelu ? Gelu
                                                : GeluTanh)(x, x, x);
}

template <typename T>
class Experts : public Kernel {
 public:
  explicit Experts(const InfiniOpsCall& call)
      : gate_(ExpertGate::Of(call)),
        ids_(call.values[kTopkIds]),
        map_(call.values[kExpertMap]) {
    const InfiniOpsValue* values = call.values;
    const int64_t* shape = values[kW2].as.tensor->shape;
    experts_ = shape[0], hidden_ = shape[1], inner_ = shape[2];
    tokens_ = values[kTopkIds].as.tensor->shape[0],
    k_ = values[kTopkIds].as.tensor->shape[1];
    if (tokens_ * k_ > kMaxRoutesEach * experts_)
      Decline("takes up to 16 routes for each expert");
    if (View::Of(values[kTopkWeights]).float_type() != FloatType::kFloat32)
      Decline("takes float32 `topk_weights` only");
    for (int position = 0; position < call.count; ++position)
      steps_[position] = Steps(values[position]);
    for (int position : {int{kW1}, int{kW2}}) {
      if (steps_[position].steps[2] != sizeof(T))
        Decline("takes a `weight` of dense rows only");
    }
  }

  void Run(const InfiniOpsCall& call) const override {
    const InfiniOpsValue* values = call.values;
    const std::vector<Route> routes = Sorted(values);
    const int64_t count = routes.size(),
                  first_rows = values[kW1].as.tensor->shape[1];
    const int64_t wide = WholeVectors(hidden_), narrow = WholeVectors(inner_);
    Scratch<float> inputs(tokens_ * wide), firsts(count * first_rows),
        inners(count * narrow);
    float *x = inputs.data(), *first = firsts.data(), *inner = inners.data();
    const auto widen = [&](int position) {
      std::fill_n(x, tokens_ * wide, 0.0f);
      for (int64_t token = 0; IsTensor(values[position]) && token < tokens_;
           ++token) {
        for (int64_t i = 0; i < hidden_; ++i)
          x[token * wide + i] = Element(values, position, token, i);
      }
    };

    widen(kHiddenStates);
    Multiply(
        values, kW1, kW1Bias, routes,
        [&](int64_t r) { return x + routes[r].token * wide; },
        [&](int64_t r, int64_t row, float sum) {
          first[r * first_rows + row] = sum;
        });
    const int64_t step = gate_.has_pairs && gate_.is_interleaved ? 2 : 1;
    const int64_t partner = !gate_.has_pairs       ? 0
                            : gate_.is_interleaved ? 1
                                                   : inner_;
    for (int64_t r = 0; r < count; ++r) {
      ForEachVector(inner_, [&](int64_t i, int lanes) {
        Floats gate{}, up{};
        const float* own = first + r * first_rows + i * step;
        for (int j = 0; j < lanes; ++j)
          gate[j] = own[j * step], up[j] = own[j * step + partner];
        Store(inner + r * narrow + i, Gated(gate_, gate, up));
      });
    }
    widen(kResidual);
    Multiply(
        values, kW2, kW2Bias, routes,
        [&](int64_t r) { return inner + r * narrow; },
        [&](int64_t r, int64_t row, float sum) {
          x[routes[r].token * wide + row] += routes[r].weight * sum;
        });
    for (int64_t token = 0; token < tokens_; ++token) {
      ForEachVector(hidden_, [&](int64_t i, int lanes) {
        T rounded[kLanes];
        Store(rounded, Load(x + token * wide + i));
        for (int j = 0; j < lanes; ++j)
          *steps_[kOut].template At<T>(values[kOut], token, i + j) = rounded[j];
      });
    }
  }

 private:
  float Element(const InfiniOpsValue* values, int position, int64_t i,
                int64_t j) const {
    return Load(steps_[position].template At<T>(values[position], i, j), 1)[0];
  }

  std::vector<Route> Sorted(const InfiniOpsValue* values) const {
    const bool is_mapped = IsTensor(values[kExpertMap]);
    ids_.RequireUnder(values[kTopkIds], is_mapped ? map_.count() : experts_,
                      "topk_ids", /*skips_negative=*/true);
    if (is_mapped)
      map_.RequireUnder(values[kExpertMap], experts_, "expert_map", true);
    std::vector<Route> routes;
    for (int64_t i = 0; i < tokens_ * k_; ++i) {
      int64_t expert = ids_.At(values[kTopkIds], i);
      if (is_mapped && expert >= 0)
        expert = map_.At(values[kExpertMap], expert);
      if (expert < 0) continue;
      routes.push_back({expert, i / k_,
                        *steps_[kTopkWeights].template At<float>(
                            values[kTopkWeights], i / k_, i % k_)});
    }
    std::stable_sort(
        routes.begin(), routes.end(),
        [](const Route& a, const Route& b) { return a.expert < b.expert; });
    return routes;
  }

  // A thread takes the same rows of every expert, so sums come in one order.
  template <typename Input, typename Result>
  void Multiply(const InfiniOpsValue* values, int weight, int bias,
                const std::vector<Route>& routes, Input input,
                Result result) const {
    const int64_t *shape = values[weight].as.tensor->shape,
                  count = routes.size();
    const auto multiply = [&](int64_t begin, int64_t end) {
      for (int64_t start = 0, stop = 0; start < count; start = stop) {
        const int64_t expert = routes[start].expert;
        while (stop < count && routes[stop].expert == expert) ++stop;
        for (int64_t first = begin * kTileRows; first < end * kTileRows;
             first += kTileRows) {
          const T* rows[2 * kTileRows];
          for (int n = 0; n < 2 * kTileRows; ++n)
            rows[n] = steps_[weight].template At<T>(
                values[weight], expert, std::min(first + n, shape[1] - 1));
          for (int64_t r = start; r < stop; ++r) {
            float sums[1][kTileRows];
            Dots(input(r), 0, rows, rows + kTileRows, shape[2], sums);
            for (int64_t row = first;
                 row < std::min(first + kTileRows, shape[1]); ++row) {
              const float added = IsTensor(values[bias])
                                      ? Element(values, bias, expert, row)
                                      : 0;
              result(r, row, sums[0][row - first] + added);
            }
          }
        }
      }
    };
    ParallelFor(CeilDiv(shape[1], kTileRows), 3 * count * shape[1] * shape[2],
                multiply);
  }

  ExpertGate gate_;
  IndexTensor ids_, map_;
  Steps steps_[kOut + 1];
  int64_t experts_, hidden_, inner_, tokens_, k_;
};

KernelPtr PrepareExperts(const Request& request) {
  return VisitFloat(
      View::Of(request.call.values[kOut]).float_type(),
      [&](auto element) -> KernelPtr {
        return std::make_unique<Experts<decltype(element)>>(request.call);
      });
}

const Serves kExpertEntries{{kOperator}, PrepareExperts};

}  // namespace
}  // namespace infini_ops
