// What the kernels of `gated_delta_rule` share. A block of either takes a strip
// of columns of one head's state, through one sequence.

#ifndef INFINI_OPS_NVIDIA_RECURRENT_DELTA_RULE_CUH_
#define INFINI_OPS_NVIDIA_RECURRENT_DELTA_RULE_CUH_

#include "recurrent_sequences.cuh"
#include "small_divisor.h"
#include "strided.cuh"

namespace infini_ops {

inline constexpr int kMaxDeltaDepth = 128;

struct DeltaArguments {
  Strided<4> q, k, v, state, out;
  Strided<3> g, beta;
  Strided<1> a_log, dt_bias;
  RecurrentSequences sequences;
  SmallDivisor strips, heads, group;
  int depth, width;
  float scale;
  bool normalizes;

  __device__ float ScaleOf(float sum_of_squares) const {
    return normalizes ? rsqrtf(sum_of_squares + 1e-6f) : 1;
  }
};

struct DeltaBlock {
  int strip, number, batch, head, key_head;

  __device__ explicit DeltaBlock(const DeltaArguments& a) {
    const int place = a.strips.Divide(blockIdx.x);
    strip = a.strips.Remainder(blockIdx.x);
    number = a.heads.Divide(place), batch = a.sequences.BatchOf(number);
    head = a.heads.Remainder(place), key_head = a.group.Divide(head);
  }
};

// A token's, as they are loaded.
struct DeltaGates {
  uint32_t g, beta, a_log, dt_bias;

  __device__ float Decay(const DeltaArguments& a) const {
    if (!a.a_log.data) return expf(a.g.Value(g));
    const float x = a.g.Value(g) + a.dt_bias.Value(dt_bias),
                softplus = fmaxf(x, 0) + log1pf(__expf(-fabsf(x)));
    return expf(-__expf(a.a_log.Value(a_log)) * softplus);
  }

  // Of the error that is corrected.
  __device__ float Share(const DeltaArguments& a) const {
    const float x = a.beta.Value(beta);
    return a.a_log.data ? __fdividef(1, 1 + __expf(-x)) : x;
  }
};

struct DeltaKernel {
  const void* symbol;
  int columns, warps, shared_bytes;
};

// `columns` are those of a lane: 1, or 4 if the state's rows are packed.
DeltaKernel DeltaByToken(FloatType type, int columns);

// For bf16 in packed rows.
DeltaKernel DeltaByChunk(const DeviceFacts& device);

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_RECURRENT_DELTA_RULE_CUH_
