// Both FlashAttention forms, for few queries. A task is one query's few heads
// that share their keys.

#include <cfloat>

#include "dots.h"
#include "exponential.h"
#include "sequences.h"
#include "threads.h"

namespace infini_ops {
namespace {

constexpr int kMaxQueries = 16;
constexpr int kHeads = 4, kKeysAtOnce = 2;
constexpr int kValueBlock = 32;  // Rows that stay in the first cache.
constexpr int64_t kNoWindow = int64_t{1} << 40;

// In a tensor that is broadcast to the dimensions of `place`.
int64_t OffsetIn(const InfiniOpsTensor& tensor,
                 std::initializer_list<int64_t> place) {
  int64_t offset = 0;
  const int64_t* index = place.end() - tensor.ndim;
  for (int dim = 0; dim < tensor.ndim; ++dim)
    offset += tensor.shape[dim] > 1 ? index[dim] * tensor.strides[dim] : 0;
  return offset;
}

float NumberAt(const InfiniOpsValue& value, float absent, int64_t row,
               int64_t column) {
  if (!IsTensor(value)) return absent;
  return ReadNumber<float>(value, OffsetIn(*value.as.tensor, {row, column}));
}

class Attention : public Kernel {
 public:
  explicit Attention(const Request& request)
      : roles_(AttentionRoles::Of(request)),
        q_(View::Of(request.call.values[0])),
        q_rows_(q_),
        out_rows_(View::Of(request.call.values[roles_.out])),
        sequences_(request.call, roles_) {
    const InfiniOpsValue* values = request.call.values;
    const int cache_type = sequences_.cache(0).dtype.code;
    attend_ = VisitFloat(q_.float_type(), [&](auto element) {
      using T = decltype(element);
      return cache_type == INFINI_OPS_FLOAT8_E4M3FN
                 ? &Attention::Attend<T, E4m3>
             : cache_type == INFINI_OPS_FLOAT8_E5M2
                 ? &Attention::Attend<T, E5m2>
                 : &Attention::Attend<T, T>;
    });
    if (q_.elements() == 0) Decline("takes no empty `q`");
    heads_ = q_.shape[q_.rank() - 2];
    if (q_rows_.starts.count() / heads_ > kMaxQueries * sequences_.count())
      Decline("takes up to 16 queries to a sequence");
    for (int position : {roles_.sinks, roles_.k_descale, roles_.v_descale})
      RequireReadableNumbers(values[position]);
    const int32_t* window = values[roles_.window].as.pair;
    left_ = window[0] < 0 ? kNoWindow : window[0];
    right_ = values[roles_.causal].as.integer ? 0
             : window[1] < 0                  ? kNoWindow
                                              : window[1];
    softcap_ = NumberOf(values[roles_.softcap]);
  }

  void Run(const InfiniOpsCall& call) const override {
    const int64_t pairs = sequences_.Check(call, left_);
    sequences_.Append(call);
    const int64_t tasks =
        q_rows_.starts.count() / group() * CeilDiv(group(), kHeads);
    ParallelFor(tasks, 4 * pairs * heads_ * q_rows_.width,
                [&](int64_t begin, int64_t end) {
                  for (int64_t task = begin; task < end; ++task)
                    (this->*attend_)(call, task);
                });
  }

 private:
  int64_t group() const { return heads_ / sequences_.cache(0).shape[2]; }

  // `sums[h] += weights[h] @ rows`, for `kHeads` rows of each.
  template <typename T>
  static void Mix(const float* weights, int64_t weight_stride,
                  const T* const* rows, int64_t keys, int64_t depth,
                  float* sums) {
    const int64_t stride = WholeVectors(depth);
    for (int64_t first = 0; first < keys; first += kValueBlock) {
      const int64_t end = std::min(first + kValueBlock, keys);
      ForEachVector(depth, [&](int64_t i, int count) {
        Floats own[kHeads] = {};
        for (int64_t key = first; key < end; ++key) {
          __builtin_prefetch(rows[key + kValueBlock] + i, 0, 2);
          const Floats value = Load(rows[key] + i, count);
#pragma GCC unroll 4
          for (int h = 0; h < kHeads; ++h)
            own[h] = MultiplyAdd(Splat(weights[h * weight_stride + key]), value,
                                 own[h]);
        }
#pragma GCC unroll 4
        for (int h = 0; h < kHeads; ++h)
          Store(sums + h * stride + i, Load(sums + h * stride + i) + own[h]);
      });
    }
  }

  // Turns a head's scores into weights that are not yet normalised.
  static Exponentials Weigh(float* scores, int64_t keys, float sink) {
    // With every score at -inf, the weights are zeros.
    Floats peaks = Larger(Splat(sink), Splat(-FLT_MAX));
    std::fill(scores + keys, scores + WholeVectors(keys), -INFINITY);
    for (int64_t i = 0; i < keys; i += kLanes)
      peaks = Larger(Load(scores + i), peaks);
    const auto [peak, sum] = Exponentiate(scores, keys, peaks, [](int64_t) {});
    return {peak, sum + std::exp(sink - peak)};
  }

  // `scores` are of the keys from `first`.
  static void HideOtherBranches(const InfiniOpsValue& tree, const Sequence& s,
                                int64_t query, int64_t first, int64_t keys,
                                float* scores) {
    const int64_t root = s.keys - s.queries;
    for (int64_t key = std::max(first, root); key < first + keys; ++key) {
      if (!DataOf(
              tree)[OffsetIn(*tree.as.tensor, {s.number, query, key - root})])
        scores[key - first] = -INFINITY;
    }
  }

  template <typename T, typename Stored>
  [[gnu::flatten]] void Attend(const InfiniOpsCall& call, int64_t task) const {
    const InfiniOpsValue* values = call.values;
    const int64_t depth = q_rows_.width, stride = WholeVectors(depth),
                  width = out_rows_.width, out_stride = WholeVectors(width);
    const int64_t parts = CeilDiv(group(), kHeads), kv_heads = heads_ / group();
    const int64_t kv_head = task / parts % kv_heads,
                  token = task / parts / kv_heads;
    const int64_t head = kv_head * group() + task % parts * kHeads;
    const int heads = std::min<int64_t>(kHeads, (kv_head + 1) * group() - head);
    const Sequence s = sequences_.WithToken(call, token);
    const int64_t query = token - s.first_token,
                  own = s.keys - s.queries + query;
    const int64_t first = std::max<int64_t>(own - left_, 0),
                  keys = std::max<int64_t>(
                      std::min(own + right_ + 1, s.keys) - first, 0);
    const int64_t score_stride = WholeVectors(keys),
                  first_row = token * heads_ + head;
    const auto descale = [&](int position) {
      return sizeof(Stored) == 1
                 ? NumberAt(values[position], 1, s.number, kv_head)
                 : 1;
    };
    const float scale =
        descale(roles_.k_descale) * (IsNone(values[roles_.scale])
                                         ? 1 / std::sqrt(double(depth))
                                         : NumberOf(values[roles_.scale]));

    Scratch<float> scratch(kHeads * (stride + out_stride + score_stride));
    float *q = scratch.data(), *sums = q + kHeads * stride,
          *scores = sums + kHeads * out_stride;
    std::fill(q, scores, 0);
    DenseRows<T> q_rows(q_rows_, DataOf(values[0])),
        outs(out_rows_, DataOf(values[roles_.out]));
    for (int h = 0; h < heads; ++h) {
      const T* row = q_rows.Read(first_row + h);
      ForEachVector(depth, [&](int64_t i, int count) {
        Store(q + h * stride + i, Load(row + i, count));
      });
    }

    Scratch<const Stored*> listed(keys + kValueBlock);
    const Stored** rows = listed.data();
    sequences_.ListRows(call, 0, s, kv_head, first, keys, keys + kValueBlock,
                        rows);
    for (int64_t key = 0; key < keys; key += kKeysAtOnce) {
      float dots[kHeads][kKeysAtOnce];
      Dots(q, stride, rows + key, rows + key + kValueBlock / 2, depth, dots);
      for (int h = 0; h < kHeads; ++h) {
        for (int n = 0; n < kKeysAtOnce; ++n)
          scores[h * score_stride + key + n] = dots[h][n] * scale;
      }
    }
    Exponentials totals[kHeads];
    for (int h = 0; h < heads; ++h) {
      float* own_scores = scores + h * score_stride;
      for (int64_t i = 0; i < keys && softcap_ != 0; ++i)
        own_scores[i] = softcap_ * std::tanh(own_scores[i] / softcap_);
      if (const InfiniOpsValue& tree = ValueAt(call, roles_.tree);
          IsTensor(tree))
        HideOtherBranches(tree, s, query, first, keys, own_scores);
      totals[h] = Weigh(own_scores, keys,
                        NumberAt(values[roles_.sinks], -INFINITY, 0, head + h));
    }
    sequences_.ListRows(call, 1, s, kv_head, first, keys, keys + kValueBlock,
                        rows);
    Mix(scores, score_stride, rows, keys, width, sums);

    for (int h = 0; h < heads; ++h) {
      const auto [peak, sum] = totals[h];
      const float factor = sum == 0 ? 0 : descale(roles_.v_descale) / sum,
                  lse = sum == 0 ? INFINITY : peak + std::log(sum);
      outs.Write(first_row + h, [&](T* out) {
        ForEachVector(width, [&](int64_t i, int count) {
          Store(out + i, Load(sums + h * out_stride + i) * factor, count);
        });
      });
      if (const InfiniOpsValue& logs = values[roles_.lse]; IsTensor(logs)) {
        const int64_t offset =
            OffsetIn(*logs.as.tensor,
                     {s.number, head + h, roles_.is_packed() ? token : query});
        std::memcpy(DataOf(logs) + offset * sizeof(lse), &lse, sizeof(lse));
      }
    }
  }

  AttentionRoles roles_;
  View q_;
  Rows q_rows_, out_rows_;
  Sequences sequences_;
  int64_t heads_, left_, right_;
  float softcap_;
  void (Attention::*attend_)(const InfiniOpsCall&, int64_t) const;
};

KernelPtr PrepareAttention(const Request& request) {
  return std::make_unique<Attention>(request);
}

const Serves kAttentionEntries{{{op::flash_attn_varlen_func::kOperator, 2},
                                {op::flash_attn_with_kvcache::kOperator, 2}},
                               PrepareAttention};

}  // namespace
}  // namespace infini_ops
