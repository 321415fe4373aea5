// The three attention operators, read into an `AttentionProblem`.

#include <algorithm>
#include <cmath>
#include <optional>

#include "attention.h"
#include "attention_roles.h"

namespace infini_ops {
namespace {

// Up to this many queries and heads that share keys, the split method is plain.
constexpr int kMaxSplitRows = 32;

const Knob kLoad{"load", {1, 2, 3, 6}};

int CheckedSize(int64_t size) {
  if (size > kMaxLength) Decline("a size is past 2^28");
  return static_cast<int>(size);
}

int WindowOf(int32_t size) {
  return size < 0 ? kNoWindow : std::min(size, kNoWindow);
}

HeadTensor StepsOf(const View& view) {
  return {nullptr, view.step(0), view.step(1), view.step(2)};
}

class Attention : public Kernel {
 public:
  explicit Attention(const Request& request)
      : roles_(AttentionRoles::Of(request)) {
    const InfiniOpsCall& call = request.call;
    AttentionProblem& p = problem_;
    p.is_top_left = roles_.window == kAbsent;
    const View q = Heads(call, 0), k = Heads(call, 1), v = Heads(call, 2),
               out = Heads(call, roles_.out);
    const FloatType type = q.float_type();
    p.depth = CheckedSize(q.shape[3]);
    if (type == FloatType::kFloat32 ||
        (p.depth != 64 && p.depth != 128 && p.depth != 256)) {
      Decline("takes 16-bit heads of 64, 128 or 256 elements only");
    }
    if (q.elements() == 0) Decline("takes no empty `q`");
    if (p.is_top_left && (k.shape != v.shape || q.shape != out.shape ||
                          q.shape[0] != k.shape[0])) {
      Decline("takes no broadcast batch, or values shaped unlike the keys");
    }
    p.q = StepsOf(q), p.k = StepsOf(k), p.v = StepsOf(v), p.out = StepsOf(out);
    p.batch = CheckedSize(q.shape[0]);
    p.queries = CheckedSize(q.shape[1]);
    p.heads = CheckedSize(q.shape[2]);
    p.group = p.heads / k.shape[2];
    CheckedSize(int64_t{p.queries} * p.group);
    if (const InfiniOpsValue& lse = ValueAt(call, roles_.lse); IsTensor(lse)) {
      const View view = View::Of(lse).Transposed();
      p.lse = StepsOf(view.rank() == 2 ? view.Unsqueeze(0) : view);
    }
    ReadSequences(call, k);
    ReadScoring(call);
    if (IsTensor(ValueAt(call, roles_.new_k))) {
      const View new_k = Heads(call, roles_.new_k);
      new_k_ = StepsOf(new_k), new_v_ = StepsOf(Heads(call, roles_.new_v));
      p.appended = CheckedSize(new_k.shape[1]);
      append_.emplace(p);
    }
    const DeviceFacts device = DeviceFacts::Of(call.device_id);
    is_split_ = !p.is_packed && p.queries * p.group <= kMaxSplitRows;
    method_ = is_split_ ? MakeSplitAttention(p, type, device,
                                             kLoad.Read(request, plain_load()))
                        : MakeTiledAttention(p, type, device);
  }

  Variants Alternatives() const {
    return is_split_ ? kLoad.Besides(plain_load()) : Variants{};
  }

  uint64_t WorkspaceBytes() const override { return method_->WorkspaceBytes(); }

  void Run(const InfiniOpsCall& call) const override {
    const auto data = [&](int position) {
      return DataOrNull(ValueAt(call, position));
    };
    AttentionProblem p = problem_;
    p.q.data = data(0), p.k.data = data(1), p.v.data = data(2);
    p.out.data = data(roles_.out), p.lse.data = data(roles_.lse);
    p.q_offsets.data = data(roles_.q_offsets),
    p.k_offsets.data = data(roles_.k_offsets);
    p.lengths.data = data(roles_.lengths), p.table.data = data(roles_.table);
    if (const InfiniOpsValue& known = ValueAt(call, roles_.lengths);
        known.kind == INFINI_OPS_VALUE_INTEGER) {
      p.known_length =
          std::clamp<int64_t>(known.as.integer, -kMaxLength, kMaxLength);
    }
    if (!IsNone(call.values[roles_.scale]))
      p.scale = NumberOf(call.values[roles_.scale]);
    if (append_) {
      HeadTensor k = new_k_, v = new_v_;
      k.data = data(roles_.new_k), v.data = data(roles_.new_v);
      append_->Run(p, k, v, call.stream);
    }
    method_->Run(p, call.workspace, call.stream);
  }

 private:
  // Enough blocks to keep 64 KiB in flight on each multiprocessor.
  int plain_load() const { return problem_.depth == 64 ? 2 : 1; }

  // As `[batch or blocks, tokens, heads, depth]`.
  View Heads(const InfiniOpsCall& call, int position) const {
    View view = View::Of(call.values[position]);
    if (problem_.is_top_left) {
      if (view.rank() != 4) Decline("takes four dimensions only");
      view = view.MovedLast(1).Transposed();
    }
    if (!view.HasPackedRows())
      Decline("each head must be dense and aligned to 16 bytes");
    return view.rank() == 3 ? view.Unsqueeze(0) : view;
  }

  void ReadSequences(const InfiniOpsCall& call, const View& k) {
    AttentionProblem& p = problem_;
    const InfiniOpsValue& table = ValueAt(call, roles_.table);
    p.q_offsets = Indices::Of(ValueAt(call, roles_.q_offsets));
    p.k_offsets = Indices::Of(ValueAt(call, roles_.k_offsets));
    p.lengths = Indices::Of(ValueAt(call, roles_.lengths));
    p.table = Indices::Of(table);
    p.is_packed = roles_.is_packed();
    if (p.is_packed)
      p.batch =
          CheckedSize(call.values[roles_.q_offsets].as.tensor->shape[0] - 1);
    int64_t columns = 1;
    if (IsTensor(table) && table.as.tensor->ndim == 2) {
      columns = table.as.tensor->shape[1];
      p.table_column_step = View::Of(table).step(1);
    }
    const bool is_shared = p.is_packed && !IsTensor(table);  // Its step is 0.
    p.blocks = is_shared ? p.batch : CheckedSize(k.shape[0]);
    p.block_size = Divisor::Of(std::max<int64_t>(k.shape[1], 1));
    p.known_length = p.capacity =
        p.blocks > 0 ? CheckedSize(columns * k.shape[1]) : 0;
  }

  void ReadScoring(const InfiniOpsCall& call) {
    AttentionProblem& p = problem_;
    p.left = p.right = kNoWindow;
    if (!p.is_top_left) {
      p.left = WindowOf(call.values[roles_.window].as.pair[0]);
      p.right = WindowOf(call.values[roles_.window].as.pair[1]);
      p.softcap = NumberOf(call.values[roles_.softcap]);
    }
    if (call.values[roles_.causal].as.integer) p.right = 0;
    p.scale = 1 / std::sqrt(double(p.depth));
  }

  AttentionRoles roles_;
  AttentionProblem problem_{};
  HeadTensor new_k_{}, new_v_{};
  std::optional<CacheAppend> append_;
  bool is_split_;
  AttentionMethodPtr method_;
};

KernelPtr PrepareAttention(const Request& request) {
  return std::make_unique<Attention>(request);
}

Variants AttentionVariants(const Request& request) {
  return Attention(request).Alternatives();
}

const Serves kAttentionEntries{{op::scaled_dot_product_attention::kOperator,
                                op::flash_attn_varlen_func::kOperator,
                                op::flash_attn_with_kvcache::kOperator},
                               PrepareAttention,
                               AttentionVariants};

}  // namespace
}  // namespace infini_ops
