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

// With none, it is the tiled method.
const Knob kLoad{"load", {0, 1, 2, 3}};

// The tiled method of other GPUs, so that Hopper can test it.
constexpr const char* kGeneral = "general";

int CheckedSize(int64_t size) {
  if (size > kMaxLength) Decline("a size is past 2^28");
  return static_cast<int>(size);
}

int WindowOf(int32_t size) {
  return size < 0 ? kNoWindow : std::min(size, kNoWindow);
}

CacheFormat FormatOf(const View& cache) {
  if (cache.element_bytes() > 1) return CacheFormat::kLikeQueries;
  if (cache.dtype.code == INFINI_OPS_FLOAT8_E4M3FN) return CacheFormat::kE4m3;
  if (cache.dtype.code == INFINI_OPS_FLOAT8_E5M2) return CacheFormat::kE5m2;
  Decline("takes no fp8 but e4m3fn and e5m2");
}

HeadTensor StepsOf(const View& view) {
  return {nullptr, view.step(0), view.step(1), view.step(2)};
}

class Attention : public Kernel {
 public:
  explicit Attention(const Request& request)
      : roles_(AttentionRoles::Of(request, true)) {
    const InfiniOpsCall& call = request.call;
    AttentionProblem& p = problem_;
    p.is_top_left = roles_.window == kAbsent;
    const View q = Heads(call, 0), k = Heads(call, 1), v = Heads(call, 2),
               out = Heads(call, roles_.out);
    p.type = q.float_type(), p.format = FormatOf(k);
    p.depth = CheckedSize(q.shape[3]), p.width = CheckedSize(v.shape[3]);
    if (p.type == FloatType::kFloat32 || p.depth > kMaxLatentHead ||
        p.width > kMaxLatents)
      Decline("takes 16-bit heads of up to 576 elements, and values of 512");
    if (q.elements() == 0 || p.width == 0) Decline("takes no empty `q`");
    if (p.is_top_left &&
        (q.shape[0] != k.shape[0] || k.shape[0] != v.shape[0] ||
         k.shape[2] != v.shape[2] || q.shape[2] != out.shape[2])) {
      Decline("takes no broadcast batch, or values shaped unlike the keys");
    }
    p.q = StepsOf(q), p.k = StepsOf(k), p.v = StepsOf(v), p.out = StepsOf(out);
    p.batch = CheckedSize(q.shape[0]);
    p.queries = CheckedSize(q.shape[1]);
    p.kv_heads = CheckedSize(k.shape[2]);
    p.group = CheckedSize(q.shape[2]) / p.kv_heads;
    CheckedSize(int64_t{p.queries} * p.group);
    if (const InfiniOpsValue& lse = ValueAt(call, roles_.lse); IsTensor(lse)) {
      const View view = View::Of(lse).Transposed();
      p.lse = StepsOf(view.rank() == 2 ? view.Unsqueeze(0) : view);
    }
    ReadSequences(call, k);
    ReadScoring(call);
    ReadMask(call);
    if (IsTensor(ValueAt(call, roles_.new_k))) {
      const View new_k = Heads(call, roles_.new_k);
      new_k_ = StepsOf(new_k), new_v_ = StepsOf(Heads(call, roles_.new_v));
      p.appended = CheckedSize(new_k.shape[1]);
      append_.emplace(p);
    }
    ChooseMethods(request);
  }

  Variants Alternatives() const {
    return split_ ? kLoad.Besides(plain_load_) : Variants{};
  }

  uint64_t WorkspaceBytes() const override {
    return std::max(split_ ? split_->WorkspaceBytes() : 0,
                    tiled_ ? tiled_->WorkspaceBytes() : 0);
  }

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
    p.sinks.data = data(roles_.sinks), p.mask.data = data(mask_position());
    if (p.format != CacheFormat::kLikeQueries) {
      p.k_scales.data = data(roles_.k_descale);
      p.v_scales.data = data(roles_.v_descale);
    }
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
    // Both are right whatever `max_seqlen_q` says.
    const bool is_split =
        !tiled_ ||
        (split_ &&
         NumberOf(call.values[op::flash_attn_varlen_func::kMaxSeqlenQ]) <= 1);
    (is_split ? split_ : tiled_)->Run(p, call.workspace, call.stream);
  }

 private:
  int mask_position() const {
    return problem_.is_top_left ? op::scaled_dot_product_attention::kAttnMask
                                : roles_.tree;
  }

  // Only a run tells whether packed sequences are all decodes.
  void ChooseMethods(const Request& request) {
    const AttentionProblem& p = problem_;
    const DeviceFacts device = DeviceFacts::Of(request.call.device_id);
    const int rows = (p.is_packed ? 1 : p.queries) * p.group,
              widest = std::max(p.depth, p.width);
    // Enough blocks to keep 64 KiB in flight on each multiprocessor, or to hide
    // the starts of many pieces.
    const int row_bytes =
        widest * (p.format == CacheFormat::kLikeQueries ? 2 : 1);
    plain_load_ = int64_t{p.batch} * p.kv_heads > device.multiprocessors ||
                          row_bytes <= 128
                      ? 2
                      : 1;
    const bool is_general = request.variant == kGeneral;
    const int load = is_general ? 0 : kLoad.Read(request, plain_load_);
    if (load > 0 && rows <= kMaxSplitRows && widest <= kMaxHead &&
        (!p.is_packed || p.queries <= 2 * p.batch)) {
      split_ = MakeSplitAttention(p, device, rows, load);
      if (!p.is_packed) return;
    }
    tiled_ = device.capability == 90 && !is_general
                 ? MakeHopperAttention(p, device)
                 : MakeTiledAttention(p, device);
  }

  void ReadMask(const InfiniOpsCall& call) {
    const InfiniOpsValue& mask = ValueAt(call, mask_position());
    if (!IsTensor(mask)) return;
    const View view =
        View::Of(mask).BroadcastTo(Sizes(problem_.is_top_left ? 4 : 3, 1));
    const int last = view.rank() - 1;
    if (view.dtype.code != INFINI_OPS_BOOL ||
        (problem_.is_top_left && (view.step(1) || view.step(2))))
      Decline("takes no `attn_mask` but one of bools for the keys");
    problem_.mask = {nullptr, view.step(0), view.step(last - 1),
                     view.step(last)};
  }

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
    if (p.batch == 0) Decline("takes no empty `q`");
    int64_t columns = 1;
    if (IsTensor(table) && table.as.tensor->ndim == 2) {
      columns = table.as.tensor->shape[1];
      p.table_column_step = View::Of(table).step(1);
    }
    const bool is_shared = p.is_packed && !IsTensor(table);  // Its step is 0.
    p.blocks = is_shared ? p.batch : CheckedSize(k.shape[0]);
    p.block_size = std::max(CheckedSize(k.shape[1]), 1);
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
    p.sinks = Reals::Of(ValueAt(call, roles_.sinks));
    if (p.format == CacheFormat::kLikeQueries) return;
    p.k_scales = Reals::Of(call.values[roles_.k_descale]);
    p.v_scales = Reals::Of(call.values[roles_.v_descale]);
  }

  AttentionRoles roles_;
  AttentionProblem problem_{};
  HeadTensor new_k_{}, new_v_{};
  std::optional<CacheAppend> append_;
  int plain_load_;
  AttentionMethodPtr split_, tiled_;
};

KernelPtr PrepareAttention(const Request& request) {
  return std::make_unique<Attention>(request);
}

Variants AttentionVariants(const Request& request) {
  return Attention(request).Alternatives();
}

const Serves kAttentionEntries{{op::scaled_dot_product_attention::kOperator,
                                {op::flash_attn_varlen_func::kOperator, 2},
                                {op::flash_attn_with_kvcache::kOperator, 2}},
                               PrepareAttention,
                               AttentionVariants};

}  // namespace
}  // namespace infini_ops
