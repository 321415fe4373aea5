// Where each sequence of a recurrent operator has its tokens and its state.

#ifndef INFINI_OPS_NVIDIA_RECURRENT_SEQUENCES_CUH_
#define INFINI_OPS_NVIDIA_RECURRENT_SEQUENCES_CUH_

#include "indices.h"

namespace infini_ops {

struct RecurrentRoles {
  int state, out, offsets, indices, has_initial_state;
};

// Padding, and what points outside, has no tokens.
struct RecurrentSequence {
  int first, end, slot;
  bool is_read;  // Its state.
  // It writes zeros for tokens beside its own that no sequence has.
  int first_written, end_written;

  __device__ bool Has(int token) const { return token >= first && token < end; }
};

struct RecurrentSequences {
  Indices offsets, indices, flags;
  int count, tokens, states;

  // `blocks` is how many each sequence takes.
  static RecurrentSequences Of(const InfiniOpsValue* values,
                               const RecurrentRoles& at, int64_t blocks) {
    const auto size = [&](int position, int dim) {
      return values[position].as.tensor->shape[dim];
    };
    const bool has_state = IsTensor(values[at.state]);
    const int64_t count = IsTensor(values[at.offsets]) ? size(at.offsets, 0) - 1
                                                       : size(at.out, 0),
                  states = has_state ? size(at.state, 0) : count;
    if (count * blocks == 0 || states == 0) Decline("takes no empty input");
    if (count * blocks > 1 << 30 || size(at.out, 1) > 1 << 30 ||
        states > 1 << 30)
      Decline("a size is past 2^30");
    return {Indices::Of(values[at.offsets]),
            Indices::Of(values[at.indices]),
            Indices::Of(values[at.has_initial_state]),
            int(count),
            int(size(at.out, 1)),
            int(states)};
  }

  void Take(const InfiniOpsValue* values, const RecurrentRoles& at) {
    offsets.data = DataOrNull(values[at.offsets]);
    indices.data = DataOrNull(values[at.indices]);
    flags.data = DataOrNull(values[at.has_initial_state]);
  }

  __device__ int BatchOf(int number) const { return offsets.data ? 0 : number; }

  __device__ RecurrentSequence At(int number) const {
    if (!offsets.data && !indices.data && !flags.data)
      return {0, tokens, number, true, 0, tokens};
    const int64_t first = offsets.data ? offsets[number] : 0,
                  end = offsets.data ? offsets[number + 1] : tokens,
                  slot = indices.data ? indices[number] : number;
    const bool is_kept = !flags.data || flags.data[number * flags.step],
               is_real = first >= 0 && first < end && end <= tokens &&
                         slot >= 0 && slot < states;
    const auto within = [&](int64_t token) {
      return token < 0 ? 0 : token > tokens ? tokens : int(token);
    };
    return {within(first),
            within(is_real ? end : first),
            is_real ? int(slot) : 0,
            is_real && is_kept,
            number == 0 ? 0 : within(first),
            number + 1 == count ? tokens : within(end)};
  }
};

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_RECURRENT_SEQUENCES_CUH_
