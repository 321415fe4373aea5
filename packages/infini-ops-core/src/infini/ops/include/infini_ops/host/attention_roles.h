// Where the three attentions have their parameters.

#ifndef INFINI_OPS_PORTABLE_ATTENTION_ROLES_H_
#define INFINI_OPS_PORTABLE_ATTENTION_ROLES_H_

#include <string>

#include "kernel.h"

namespace infini_ops {

// The queries, keys and values come first.
struct AttentionRoles {
  int out, scale, causal;
  int window = kAbsent, softcap = kAbsent, lse = kAbsent;
  int sinks = kAbsent, k_descale = kAbsent, v_descale = kAbsent;
  int lengths = kAbsent, table = kAbsent;
  int q_offsets = kAbsent, k_offsets = kAbsent;
  int new_k = kAbsent, new_v = kAbsent, tree = kAbsent;

  bool is_packed() const { return q_offsets != kAbsent; }

  // Declines the options that have no role.
  static AttentionRoles Of(const Request& request, bool takes_mask = false) {
    const InfiniOpsValue* values = request.call.values;
    const auto refuse = [&](int position, const char* name) {
      if (!IsNone(values[position]))
        Decline(std::string("takes no `") + name + "`");
    };
    if (request.operator_name == op::flash_attn_varlen_func::kOperator) {
      using namespace op::flash_attn_varlen_func;
      refuse(kAlibiSlopes, "alibi_slopes");
      return {kOut,        kSoftmaxScale, kCausal,    kWindowSize, kSoftcap,
              kSoftmaxLse, kSinks,        kKDescale,  kVDescale,   kSequsedK,
              kBlockTable, kCuSeqlensQ,   kCuSeqlensK};
    }
    if (request.operator_name == op::flash_attn_with_kvcache::kOperator) {
      using namespace op::flash_attn_with_kvcache;
      refuse(kRotaryCos, "rotary_cos");
      refuse(kCacheLeftpad, "cache_leftpad");
      refuse(kAlibiSlopes, "alibi_slopes");
      const int table =
          IsTensor(values[kCacheBatchIdx]) ? kCacheBatchIdx : kBlockTable;
      return {kOut,        kSoftmaxScale, kCausal,   kWindowSize, kSoftcap,
              kSoftmaxLse, kSinks,        kKDescale, kVDescale,   kCacheSeqlens,
              table,       kAbsent,       kAbsent,   kK,          kV,
              kTreeMask};
    }
    using namespace op::scaled_dot_product_attention;
    if (!takes_mask) refuse(kAttnMask, "attn_mask");
    if (NumberOf(values[kDropoutP]) != 0) Decline("takes no `dropout_p`");
    return {kOut, kScale, kIsCausal};
  }
};

}  // namespace infini_ops

#endif  // INFINI_OPS_PORTABLE_ATTENTION_ROLES_H_
