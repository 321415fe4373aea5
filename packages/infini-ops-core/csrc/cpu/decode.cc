// Decode attention. A task is one query's few heads that share their keys.

#include <algorithm>
#include <cfloat>

#include "dots.h"
#include "elementwise.h"
#include "exponential.h"
#include "kernel.h"
#include "threads.h"

namespace infini_ops {
namespace {

using namespace op::flash_attn_with_kvcache;

constexpr int kMaxQueries = 16;
constexpr int kHeads = 4, kKeysAtOnce = 2;
constexpr int kValueBlock = 32;  // Rows that stay in the first cache.
constexpr int64_t kNoWindow = int64_t{1} << 40;

[[noreturn]] void RaiseOutside(const char* source) {
  throw Error(INFINI_OPS_BAD_INDEX,
              std::string("`cache_seqlens`, `cache_leftpad` or `") + source +
                  "` points outside the caches");
}

class Decode : public Kernel {
 public:
  explicit Decode(const InfiniOpsCall& call)
      : q_(View::Of(call.values[kQ])),
        caches_{View::Of(call.values[kKCache]), View::Of(call.values[kVCache])},
        q_rows_(q_),
        out_rows_(View::Of(call.values[kOut])),
        lengths_(call.values[kCacheSeqlens]),
        table_position_(IsTensor(call.values[kBlockTable]) ? kBlockTable
                                                           : kCacheBatchIdx),
        table_(call.values[table_position_]) {
    const InfiniOpsValue* values = call.values;
    attend_ = VisitFloat(q_.float_type(), [](auto element) {
      return &Decode::Attend<decltype(element)>;
    });
    if (!IsNone(values[kAlibiSlopes])) Decline("takes no `alibi_slopes`");
    if (!IsNone(values[kRotaryCos])) Decline("takes no `rotary_cos`");
    if (!IsNone(values[kCacheLeftpad])) Decline("takes no `cache_leftpad`");
    if (q_.elements() == 0) Decline("takes no empty `q`");
    if (q_.shape[1] > kMaxQueries) Decline("takes up to 16 queries");
    for (const View& cache : caches_) {
      if (cache.shape[3] > 1 && cache.strides[3] != 1)
        Decline("each head must be dense");
    }
    columns_ = table_position_ == kBlockTable
                   ? values[kBlockTable].as.tensor->shape[1]
                   : 1;
    capacity_ = caches_[0].shape[0] ? columns_ * caches_[0].shape[1] : 0;
    const int32_t* window = values[kWindowSize].as.pair;
    left_ = window[0] < 0 ? kNoWindow : window[0];
    right_ = values[kCausal].as.integer ? 0
             : window[1] < 0            ? kNoWindow
                                        : window[1];
    softcap_ = NumberOf(values[kSoftcap]);
    if (IsTensor(values[kSoftmaxLse])) lse_ = View::Of(values[kSoftmaxLse]);
    for (int i = 0; i < 2 && IsTensor(values[kK]); ++i) {
      const View& rows = new_rows_.emplace_back(View::Of(values[kK + i]));
      appenders_.push_back(Elementwise::Copy(caches_[i].Select(0).Select(0),
                                             rows.Select(0).Select(0)));
    }
  }

  void Run(const InfiniOpsCall& call) const override {
    int64_t keys = 0;
    for (int64_t b = 0; b < q_.shape[0]; ++b) keys += CheckedKeys(call, b);
    for (size_t i = 0; i < appenders_.size(); ++i) Append(call, i);
    const int64_t tasks = q_.shape[0] * q_.shape[1] * caches_[0].shape[2] *
                          CeilDiv(group(), kHeads);
    ParallelFor(tasks, 4 * keys * q_.elements() / q_.shape[0],
                [&](int64_t begin, int64_t end) {
                  for (int64_t task = begin; task < end; ++task)
                    (this->*attend_)(call, task);
                });
  }

 private:
  int64_t group() const { return q_.shape[2] / caches_[0].shape[2]; }
  int64_t appended() const {
    return new_rows_.empty() ? 0 : new_rows_[0].shape[1];
  }

  // Before anything is appended.
  int64_t Known(const InfiniOpsCall& call, int64_t b) const {
    const InfiniOpsValue& given = call.values[kCacheSeqlens];
    return IsTensor(given) ? lengths_.At(given, b)
           : IsNone(given) ? capacity_
                           : given.as.integer;
  }

  int64_t Block(const InfiniOpsCall& call, int64_t b, int64_t column) const {
    const InfiniOpsValue& table = call.values[table_position_];
    return IsTensor(table) ? table_.At(table, b * columns_ + column) : b;
  }

  char* Row(const InfiniOpsCall& call, int cache, int64_t b,
            int64_t position) const {
    const View& view = caches_[cache];
    return DataOf(call.values[kKCache + cache]) +
           Block(call, b, position / view.shape[1]) * view.step(0) +
           position % view.shape[1] * view.step(1);
  }

  // How many of the sequence's keys are read or written. All must exist.
  int64_t CheckedKeys(const InfiniOpsCall& call, int64_t b) const {
    const char* source =
        table_position_ == kBlockTable ? "block_table" : "cache_batch_idx";
    const int64_t known = Known(call, b), size = caches_[0].shape[1];
    if (known < 0 || known > capacity_ - appended()) RaiseOutside(source);
    const int64_t end = known + appended(),
                  first =
                      std::clamp<int64_t>(end - q_.shape[1] - left_, 0, known);
    for (int64_t position = first; position < end;
         position += size - position % size) {
      const int64_t block = Block(call, b, position / size);
      if (block < 0 || block >= caches_[0].shape[0]) RaiseOutside(source);
    }
    return end - first;
  }

  void Append(const InfiniOpsCall& call, int cache) const {
    const View& rows = new_rows_[cache];
    for (int64_t b = 0; b < rows.shape[0]; ++b) {
      for (int64_t i = 0; i < rows.shape[1]; ++i) {
        appenders_[cache].Run({Row(call, cache, b, Known(call, b) + i),
                               DataOf(call.values[kK + cache]) +
                                   b * rows.step(0) + i * rows.step(1)});
      }
    }
  }

  // One head's rows from `first` on. The last is repeated up to `padded`.
  template <typename T>
  void ListRows(const InfiniOpsCall& call, int cache, int64_t b, int64_t head,
                int64_t first, int64_t count, int64_t padded,
                const T** rows) const {
    const View& view = caches_[cache];
    for (int64_t i = 0; i < count;) {
      const char* row = Row(call, cache, b, first + i) + head * view.step(2);
      const int64_t run = std::min(count - i,
                                   view.shape[1] - (first + i) % view.shape[1]),
                    step = view.step(1);
      for (int64_t j = 0; j < run; ++j)
        rows[i++] = reinterpret_cast<const T*>(row + j * step);
    }
    std::fill(rows + count, rows + padded, count ? rows[count - 1] : nullptr);
  }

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
  Exponentials Weigh(float* scores, int64_t keys) const {
    Floats peaks = Splat(-INFINITY);
    for (int64_t i = 0; i < keys && softcap_ != 0; ++i)
      scores[i] = softcap_ * std::tanh(scores[i] / softcap_);
    std::fill(scores + keys, scores + WholeVectors(keys), -INFINITY);
    for (int64_t i = 0; i < keys; i += kLanes)
      peaks = Larger(Load(scores + i), peaks);
    // With every score at -inf, the weights are zeros.
    return Exponentiate(scores, keys, Larger(peaks, Splat(-FLT_MAX)),
                        [](int64_t) {});
  }

  template <typename T>
  [[gnu::flatten]] void Attend(const InfiniOpsCall& call, int64_t task) const {
    const int64_t queries = q_.shape[1], depth = q_.shape[3],
                  stride = WholeVectors(depth);
    const int64_t parts = CeilDiv(group(), kHeads),
                  kv_heads = caches_[0].shape[2];
    const int64_t kv_head = task / parts % kv_heads,
                  token = task / parts / kv_heads, b = token / queries;
    const int64_t head = kv_head * group() + task % parts * kHeads;
    const int heads = std::min<int64_t>(kHeads, (kv_head + 1) * group() - head);
    const int64_t length = Known(call, b) + appended(),
                  own = length - queries + token % queries;
    const int64_t first = std::max<int64_t>(own - left_, 0),
                  keys = std::max<int64_t>(
                      std::min(own + right_ + 1, length) - first, 0);
    const int64_t score_stride = WholeVectors(keys),
                  first_row = token * q_.shape[2] + head;
    const float scale = IsNone(call.values[kSoftmaxScale])
                            ? 1 / std::sqrt(double(depth))
                            : NumberOf(call.values[kSoftmaxScale]);

    Scratch<float> scratch(kHeads * (2 * stride + score_stride));
    float *q = scratch.data(), *sums = q + kHeads * stride,
          *scores = sums + kHeads * stride;
    std::fill(q, scores, 0);
    DenseRows<T> q_rows(q_rows_, DataOf(call.values[kQ])),
        outs(out_rows_, DataOf(call.values[kOut]));
    for (int h = 0; h < heads; ++h) {
      const T* row = q_rows.Read(first_row + h);
      ForEachVector(depth, [&](int64_t i, int count) {
        Store(q + h * stride + i, Load(row + i, count));
      });
    }

    Scratch<const T*> listed(keys + kValueBlock);
    const T** rows = listed.data();
    ListRows(call, 0, b, kv_head, first, keys, keys + kValueBlock, rows);
    for (int64_t key = 0; key < keys; key += kKeysAtOnce) {
      float dots[kHeads][kKeysAtOnce];
      Dots(q, stride, rows + key, rows + key + kValueBlock / 2, depth, dots);
      for (int h = 0; h < kHeads; ++h) {
        for (int n = 0; n < kKeysAtOnce; ++n)
          scores[h * score_stride + key + n] = dots[h][n] * scale;
      }
    }
    Exponentials totals[kHeads];
    for (int h = 0; h < heads; ++h)
      totals[h] = Weigh(scores + h * score_stride, keys);
    ListRows(call, 1, b, kv_head, first, keys, keys + kValueBlock, rows);
    Mix(scores, score_stride, rows, keys, depth, sums);

    for (int h = 0; h < heads; ++h) {
      const auto [peak, sum] = totals[h];
      const float inverse = sum == 0 ? 0 : 1 / sum,
                  lse = sum == 0 ? INFINITY : peak + std::log(sum);
      outs.Write(first_row + h, [&](T* out) {
        ForEachVector(depth, [&](int64_t i, int count) {
          Store(out + i, Load(sums + h * stride + i) * inverse, count);
        });
      });
      if (!lse_) continue;
      char* target = DataOf(call.values[kSoftmaxLse]) + b * lse_->step(0) +
                     (head + h) * lse_->step(1) +
                     token % queries * lse_->step(2);
      std::memcpy(target, &lse, sizeof(lse));
    }
  }

  View q_, caches_[2];
  Rows q_rows_, out_rows_;
  IndexTensor lengths_;
  int table_position_;  // A dense cache is one block to a sequence.
  IndexTensor table_;
  int64_t columns_, capacity_, left_, right_;
  float softcap_;
  std::optional<View> lse_;
  std::vector<View> new_rows_;
  std::vector<Elementwise> appenders_;
  void (Decode::*attend_)(const InfiniOpsCall&, int64_t) const;
};

KernelPtr PrepareDecode(const Request& request) {
  return std::make_unique<Decode>(request.call);
}

const Serves kDecodeEntries{{op::flash_attn_with_kvcache::kOperator},
                            PrepareDecode};

}  // namespace
}  // namespace infini_ops
