// `gated_delta_rule`, a token at a time. A block holds 32 columns of one head's
// state in registers: a lane to a column, and a warp to 16 rows.
//
// The output is `q @ S` of the old state plus the query's part of the
// correction, so a token takes one sum over the block.

#include <cmath>

#include "pack.cuh"
#include "recurrent_sequences.cuh"
#include "small_divisor.h"
#include "strided.cuh"

namespace infini_ops {
namespace {

using namespace op::gated_delta_rule;

constexpr RecurrentRoles kRoles{kState, kOut, kCuSeqlens, kStateIndices,
                                kHasInitialState};
constexpr int kRows = kWarpSize / 2, kMaxWarps = 16;

struct DeltaArguments {
  Strided<4> q, k, v, state, out;
  Strided<3> g, beta;
  Strided<1> a_log, dt_bias;
  RecurrentSequences sequences;
  SmallDivisor strips, heads, group;
  int depth, width;
  float scale;
  bool normalizes;
};

// Products over some rows: with a column of the state, and with each other.
struct Products {
  float key_state, query_state, key_key, query_query, query_key;
};

// Over all rows. Successive calls alternate `turn`, and need no other barrier.
__device__ Products SumOverWarps(const Products& own, int turn) {
  __shared__ float2 of_columns[2][kMaxWarps][kWarpSize];
  __shared__ float4 shared[2][kMaxWarps];
  const int lane = threadIdx.x;
  of_columns[turn][threadIdx.y][lane] = {own.key_state, own.query_state};
  if (lane == 0)
    shared[turn][threadIdx.y] = {own.key_key, own.query_query, own.query_key};
  __syncthreads();
  Products sum{};
#pragma unroll 8
  for (int warp = 0; warp < blockDim.y; ++warp) {
    const float2 two = of_columns[turn][warp][lane];
    const float4 three = shared[turn][warp];
    sum.key_state += two.x, sum.query_state += two.y;
    sum.key_key += three.x, sum.query_query += three.y,
        sum.query_key += three.z;
  }
  return sum;
}

template <typename T>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 2)
    DeltaKernel(const __grid_constant__ DeltaArguments a) {
  const int lane = threadIdx.x, place = a.strips.Divide(blockIdx.x),
            column = a.strips.Remainder(blockIdx.x) * kWarpSize + lane,
            number = a.heads.Divide(place), head = a.heads.Remainder(place),
            first_row = threadIdx.y * kRows, row = first_row + lane % kRows,
            rows = column < a.width ? a.depth - first_row : 0;
  if (!a.sequences.indices.data && lane < min(kRows, a.depth - first_row))
    a.state.Prefetch(number, head, row, column - lane);
  if (lane == 0) a.a_log.Prefetch(head), a.dt_bias.Prefetch(head);
  FollowPreviousKernel();

  const RecurrentSequence sequence = a.sequences.At(number);
  char* cells = &a.state.At<char>(sequence.slot, head, first_row, column);
  const auto cell = [&](int i) -> float& {
    return *reinterpret_cast<float*>(cells + i * a.state.steps[2]);
  };
  float held[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i)
    held[i] = sequence.is_read && i < rows ? cell(i) : 0;
  const uint32_t a_log = a.a_log.Bits(head), dt_bias = a.dt_bias.Bits(head);
#pragma unroll 1
  for (int token = sequence.first_written; token < sequence.end_written;
       ++token) {
    float result = 0;
    if (sequence.Has(token)) {
      // Half a warp reads its rows of the key, and half those of the query.
      const int batch = sequence.batch, shared = a.group.Divide(head);
      const T* term = lane < kRows ? &a.k.At<T>(batch, token, shared, row)
                                   : &a.q.At<T>(batch, token, shared, row);
      const T own = row < a.depth ? *term : T(0),
              value = rows > 0 ? a.v.At<T>(batch, token, head, column) : T(0);
      const uint32_t g = a.g.Bits(batch, token, head),
                     beta = a.beta.Bits(batch, token, head);
      float keys[kRows], log = a.g.Value(g), share = a.beta.Value(beta);
      if (a.a_log.data) {
        log += a.dt_bias.Value(dt_bias);
        log = -expf(a.a_log.Value(a_log)) *
              (fmaxf(log, 0) + log1pf(expf(-fabsf(log))));
        share = __fdividef(1, 1 + expf(-share));
      }
      Products sum{};
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const float key = keys[i] = __shfl_sync(~0u, float(own), i),
                    query = __shfl_sync(~0u, float(own), kRows + i);
        sum.key_state += key * held[i], sum.query_state += query * held[i];
        sum.key_key += key * key, sum.query_query += query * query;
        sum.query_key += query * key;
      }
      sum = SumOverWarps(sum, token % 2);
      const float decay = expf(log),
                  key_scale = a.normalizes ? rsqrtf(sum.key_key + 1e-6f) : 1,
                  query_scale =
                      a.normalizes ? rsqrtf(sum.query_query + 1e-6f) : 1,
                  correction =
                      key_scale * share *
                      (float(value) - key_scale * decay * sum.key_state);
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        held[i] = i < rows ? decay * held[i] + keys[i] * correction : 0;
      result = a.scale * query_scale *
               (decay * sum.query_state + sum.query_key * correction);
    }
    if (threadIdx.y == 0 && column < a.width)
      a.out.At<T>(sequence.batch, token, head, column) = T(result);
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (sequence.first < sequence.end && i < rows) cell(i) = held[i];
  }
}

template <typename Visitor>
void ForEachTensor(DeltaArguments& a, Visitor visit) {
  visit(a.q, kQ), visit(a.k, kK), visit(a.v, kV), visit(a.out, kOut);
  visit(a.state, kState), visit(a.g, kG), visit(a.beta, kBeta);
  visit(a.a_log, kALog), visit(a.dt_bias, kDtBias);
}

KernelPtr PrepareDeltaRule(const Request& request) {
  const InfiniOpsValue* values = request.call.values;
  const Sizes state = View::Of(values[kState]).shape;
  const int64_t strips = CeilDiv(state[3], kWarpSize),
                warps = CeilDiv(state[2], kRows);
  if (warps == 0 || warps > kMaxWarps) Decline("takes heads of 1 to 256");
  DeltaArguments planned{};
  ForEachTensor(planned, [&](auto& tensor, int position) {
    tensor = tensor.Of(values[position]);
  });
  planned.sequences = RecurrentSequences::Of(values, kRoles, state[1] * strips);
  planned.strips = strips, planned.heads = state[1];
  planned.group = state[1] / View::Of(values[kQ]).shape[2];
  planned.depth = state[2], planned.width = state[3];
  planned.scale = 1 / std::sqrt(double(state[2]));
  planned.normalizes = values[kUseQkL2norm].as.integer;
  const void* symbol = VisitFloat(planned.q.type, [](auto element) {
    return Symbol(DeltaKernel<decltype(element)>);
  });
  const Launcher launcher(symbol, planned.sequences.count * state[1] * strips,
                          kWarpSize, warps, kStartsEarly);
  return KernelOf([=](const InfiniOpsCall& call) {
    DeltaArguments a = planned;
    ForEachTensor(a, [&](auto& tensor, int position) {
      tensor.data = DataOrNull(call.values[position]);
    });
    a.sequences.Take(call.values, kRoles);
    if (!IsNone(call.values[kScale])) a.scale = NumberOf(call.values[kScale]);
    launcher(&a, call.stream);
  });
}

const Serves kDeltaRuleEntries{{kOperator}, PrepareDeltaRule};

}  // namespace
}  // namespace infini_ops
