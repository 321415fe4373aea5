// Where each sequence of a FlashAttention call has its queries and its keys.

#ifndef INFINI_OPS_CPU_SEQUENCES_H_
#define INFINI_OPS_CPU_SEQUENCES_H_

#include <algorithm>

#include "attention_roles.h"
#include "elementwise.h"

namespace infini_ops {

struct Sequence {
  int64_t number, first_token, queries;
  int64_t first_position, keys;  // With those that are appended.
};

class Sequences {
 public:
  Sequences(const InfiniOpsCall& call, const AttentionRoles& roles)
      : roles_(roles),
        q_offsets_(ValueAt(call, roles.q_offsets)),
        k_offsets_(ValueAt(call, roles.k_offsets)),
        lengths_(call.values[roles.lengths]),
        table_(call.values[roles.table]) {
    const View q = View::Of(call.values[0]);
    count_ = roles.is_packed() ? q_offsets_.count() - 1 : q.shape[0];
    queries_ = q.shape[q.rank() - 3];
    for (int i = 0; i < 2; ++i) {
      const View cache = View::Of(call.values[1 + i]);
      caches_[i] = cache.rank() == 3 ? cache.Unsqueeze(0) : cache;
      if (caches_[i].shape[3] > 1 && caches_[i].strides[3] != 1)
        Decline("each head must be dense");
      if (!IsTensor(ValueAt(call, roles.new_k))) continue;
      const View& rows =
          new_rows_.emplace_back(View::Of(call.values[roles.new_k + i]));
      if (!SameDtype(rows, cache)) Decline("takes no fp8 cache to append to");
      appenders_.push_back(Elementwise::Copy(cache.Select(0).Select(0),
                                             rows.Select(0).Select(0)));
    }
    const InfiniOpsValue& table = call.values[roles.table];
    is_paged_ = IsTensor(table) && table.as.tensor->ndim == 2;
    columns_ = is_paged_ ? table.as.tensor->shape[1] : 1;
    capacity_ = caches_[0].shape[0] ? columns_ * caches_[0].shape[1] : 0;
  }

  int64_t count() const { return count_; }
  const View& cache(int which) const { return caches_[which]; }

  Sequence At(const InfiniOpsCall& call, int64_t b) const {
    const InfiniOpsValue& length = call.values[roles_.lengths];
    if (!roles_.is_packed()) {
      const int64_t known = IsTensor(length) ? lengths_.At(length, b)
                            : IsNone(length) ? capacity_
                                             : length.as.integer;
      return {b, b * queries_, queries_, 0, Bounded(known) + appended()};
    }
    const auto key = [&](int64_t i) {
      return Bounded(k_offsets_.At(call.values[roles_.k_offsets], i));
    };
    return {b, FirstToken(call, b),
            FirstToken(call, b + 1) - FirstToken(call, b),
            is_paged_ ? 0 : key(b),
            IsTensor(length) ? Bounded(lengths_.At(length, b))
                             : key(b + 1) - key(b)};
  }

  // A token outside them all gets one with no keys.
  Sequence WithToken(const InfiniOpsCall& call, int64_t token) const {
    if (!roles_.is_packed()) return At(call, token / queries_);
    if (token < FirstToken(call, 0) || token >= FirstToken(call, count_))
      return {0, token, 1, 0, 0};
    int64_t b = 0;
    for (int64_t end = count_; end - b > 1;) {
      const int64_t middle = (b + end) / 2;
      (FirstToken(call, middle) <= token ? b : end) = middle;
    }
    return At(call, b);
  }

  // Raises unless all that is read or written exists. Returns about how many
  // pairs of a query and a key there are.
  int64_t Check(const InfiniOpsCall& call, int64_t left) const {
    if (roles_.is_packed()) CheckOffsets(call);
    int64_t pairs = 0;
    for (int64_t b = 0; b < count_; ++b) {
      const Sequence s = At(call, b);
      const int64_t known = s.keys - appended(), size = caches_[0].shape[1];
      if (known < 0 || s.keys > capacity_) RaiseOutside(call);
      if (s.queries == 0) continue;
      const int64_t first =
          std::clamp<int64_t>(s.keys - s.queries - left, 0, known);
      for (int64_t key = first; key < s.keys; key += size - key % size) {
        const int64_t block = Block(call, b, key / size);
        if (block < 0 || block >= caches_[0].shape[0] ||
            s.first_position + key < 0 || s.first_position + s.keys > capacity_)
          RaiseOutside(call);
      }
      pairs += s.queries * (s.keys - first);
    }
    return pairs;
  }

  void Append(const InfiniOpsCall& call) const {
    for (size_t which = 0; which < new_rows_.size(); ++which) {
      const View& rows = new_rows_[which];
      for (int64_t b = 0; b < count_; ++b) {
        const int64_t known = At(call, b).keys - appended();
        for (int64_t i = 0; i < appended(); ++i) {
          appenders_[which].Run({Row(call, which, b, known + i),
                                 DataOf(call.values[roles_.new_k + which]) +
                                     b * rows.step(0) + i * rows.step(1)});
        }
      }
    }
  }

  // One head's rows from key `first` on. The last is repeated up to `padded`.
  template <typename T>
  void ListRows(const InfiniOpsCall& call, int which, const Sequence& s,
                int64_t head, int64_t first, int64_t count, int64_t padded,
                const T** rows) const {
    const View& view = caches_[which];
    first += s.first_position;
    for (int64_t i = 0; i < count;) {
      const char* row =
          Row(call, which, s.number, first + i) + head * view.step(2);
      const int64_t run = std::min(count - i,
                                   view.shape[1] - (first + i) % view.shape[1]),
                    step = view.step(1);
      for (int64_t j = 0; j < run; ++j)
        rows[i++] = reinterpret_cast<const T*>(row + j * step);
    }
    std::fill(rows + count, rows + padded, count ? rows[count - 1] : nullptr);
  }

 private:
  // So that sums of a few do not overflow.
  static int64_t Bounded(int64_t position) {
    return std::clamp(position, -(int64_t{1} << 60), int64_t{1} << 60);
  }

  int64_t appended() const {
    return new_rows_.empty() ? 0 : new_rows_[0].shape[1];
  }

  int64_t FirstToken(const InfiniOpsCall& call, int64_t b) const {
    return Bounded(q_offsets_.At(call.values[roles_.q_offsets], b));
  }

  // With no table, packed sequences share one, and others have one each.
  int64_t Block(const InfiniOpsCall& call, int64_t b, int64_t column) const {
    const InfiniOpsValue& table = call.values[roles_.table];
    if (IsTensor(table)) return table_.At(table, b * columns_ + column);
    return roles_.is_packed() ? 0 : b;
  }

  char* Row(const InfiniOpsCall& call, int which, int64_t b,
            int64_t position) const {
    const View& view = caches_[which];
    return DataOf(call.values[1 + which]) +
           Block(call, b, position / view.shape[1]) * view.step(0) +
           position % view.shape[1] * view.step(1);
  }

  void CheckOffsets(const InfiniOpsCall& call) const {
    using namespace op::flash_attn_varlen_func;
    for (int64_t b = 0; b < count_; ++b) {
      const Sequence s = At(call, b);
      if (s.queries < 0 || s.queries > call.values[kMaxSeqlenQ].as.integer) {
        throw Error(INFINI_OPS_BAD_VALUE,
                    "`cu_seqlens_q` must rise in steps of 0 to `max_seqlen_q`");
      }
      if (s.keys < 0 || s.keys > call.values[kMaxSeqlenK].as.integer) {
        throw Error(
            INFINI_OPS_BAD_VALUE,
            IsTensor(call.values[kSequsedK])
                ? "`seqused_k` must be from 0 to `max_seqlen_k`"
                : "`cu_seqlens_k` must rise in steps of 0 to `max_seqlen_k`");
      }
    }
    if (FirstToken(call, 0) < 0 || FirstToken(call, count_) > queries_)
      throw Error(INFINI_OPS_BAD_INDEX, "`cu_seqlens_q` points outside `q`");
  }

  [[noreturn]] void RaiseOutside(const InfiniOpsCall& call) const {
    if (!roles_.is_packed()) {
      throw Error(INFINI_OPS_BAD_INDEX,
                  std::string("`cache_seqlens`, `cache_leftpad` or `") +
                      (is_paged_ ? "block_table" : "cache_batch_idx") +
                      "` points outside the caches");
    }
    throw Error(
        INFINI_OPS_BAD_INDEX,
        std::string(IsTensor(call.values[roles_.lengths]) ? "`seqused_k`"
                                                          : "`cu_seqlens_k`") +
            (is_paged_ ? " or `block_table`" : "") + " points outside `k`");
  }

  AttentionRoles roles_;
  IndexTensor q_offsets_, k_offsets_, lengths_, table_;
  View caches_[2];
  bool is_paged_;
  int64_t count_, columns_, capacity_;
  int64_t queries_;  // Of each, or of all if they are packed.
  std::vector<View> new_rows_;
  std::vector<Elementwise> appenders_;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_CPU_SEQUENCES_H_
