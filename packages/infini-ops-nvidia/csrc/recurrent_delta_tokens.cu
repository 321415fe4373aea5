// The gated delta rule, a token at a time. A warp holds 16 rows of the state in
// registers, and a lane one or four of their columns.
//
// The output is `q @ S` of the old state plus the query's part of the
// correction, so a token takes one sum over the block.

#include "pack.cuh"
#include "parameters.cuh"
#include "recurrent_delta_rule.cuh"
#include "row_team.cuh"

namespace infini_ops {
namespace {

constexpr int kRows = kWarpSize / 2, kWarps = kMaxDeltaDepth / kRows;

template <int kCount>
struct alignas(4 * kCount) Floats {
  float at[kCount];

  __device__ void Add(const Floats& other, float factor = 1) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) at[i] += factor * other.at[i];
  }
};

// Of the key and the query over some rows: with a lane's columns of the state,
// and as `k @ k`, `q @ k` and `q @ q`.
template <int kCount>
struct Products {
  Floats<kCount> key_state, query_state;
  Floats<4> mutual;
};

// Over all rows. Successive calls alternate `turn`, and need no other barrier.
template <int kCount>
__device__ Products<kCount> SumOverWarps(const Products<kCount>& own,
                                         int turn) {
  __shared__ Floats<kCount> of_columns[2][kWarps][2][kWarpSize];
  __shared__ Floats<4> mutual[2][kWarps];
  const int lane = threadIdx.x;
  of_columns[turn][threadIdx.y][0][lane] = own.key_state;
  of_columns[turn][threadIdx.y][1][lane] = own.query_state;
  if (lane == 0) mutual[turn][threadIdx.y] = own.mutual;
  __syncthreads();
  Products<kCount> sum{};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    sum.key_state.Add(of_columns[turn][warp][0][lane]);
    sum.query_state.Add(of_columns[turn][warp][1][lane]);
    sum.mutual.Add(mutual[turn][warp]);
  }
  return sum;
}

// Half a warp has the terms of the key, and half those of the query.
template <int kCount>
__device__ Products<kCount> Multiply(float term,
                                     const Floats<kCount> (&held)[kRows]) {
  const float square = ReduceLanes(term * term, kRows, Sum{}),
              across = term * __shfl_xor_sync(~0u, term, kRows);
  Products<kCount> own{{},
                       {},
                       {square, ReduceLanes(across, kRows, Sum{}),
                        __shfl_xor_sync(~0u, square, kRows)}};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    own.key_state.Add(held[i], __shfl_sync(~0u, term, i));
    own.query_state.Add(held[i], __shfl_sync(~0u, term, kRows + i));
  }
  return own;
}

template <typename T, int kCount>
__global__ void __launch_bounds__(kWarps* kWarpSize, 2)
    DeltaTokensKernel(const __grid_constant__ DeltaArguments a) {
  const DeltaBlock block(a);
  const int lane = threadIdx.x, head = block.head,
            first_column = block.strip * kWarpSize * kCount,
            column = first_column + lane * kCount,
            first_row = threadIdx.y * kRows, row = first_row + lane % kRows,
            rows = column < a.width ? a.depth - first_row : 0;
  if (kCount == 1 && !a.sequences.indices.data && row < a.depth)
    a.state.Prefetch(block.number, head, row, first_column);
  if (lane == 0) a.a_log.Prefetch(head), a.dt_bias.Prefetch(head);
  const int safe_row = min(row, a.depth - 1),
            safe_column = min(column, a.width - kCount);
  const Strided<1> terms =
                       (lane < kRows ? a.k : a.q)
                           .Along<1>(block.batch, 0, block.key_head, safe_row),
                   values = a.v.Along<1>(block.batch, 0, head, safe_column),
                   out = a.out.Along<1>(block.batch, 0, head, column),
                   logs = a.g.Along<1>(block.batch, 0, head),
                   shares = a.beta.Along<1>(block.batch, 0, head),
                   states = a.state.Along<0>(0, head, first_row, column);
  Touch(a);
  FollowPreviousKernel();

  const RecurrentSequence sequence = a.sequences.At(block.number);
  Floats<kCount> held[kRows] = {};
  const auto for_each_row = [&](int count, auto visit) {
    int64_t offset = sequence.slot * states.steps[0];
#pragma unroll
    for (int i = 0; i < kRows;
         ++i, offset = Settled(offset + a.state.steps[2])) {
      if (i < count)
        visit(held[i],
              *reinterpret_cast<Floats<kCount>*>(states.data + offset));
    }
  };
  for_each_row(sequence.is_read ? rows : 0,
               [](auto& own, auto& stored) { own = stored; });
#pragma unroll 1
  for (int token = sequence.first_written; token < sequence.end_written;
       ++token) {
    Floats<kCount> result{};
    if (sequence.Has(token)) {
      const T own = terms.At<T>(token);
      T value[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        value[i] = values.Beside<T>(token, i * a.v.steps[3]);
      const DeltaGates gates{logs.Bits(token), shares.Bits(token),
                             a.a_log.Bits(head), a.dt_bias.Bits(head)};
      const float term = row < a.depth ? float(own) : 0, decay = gates.Decay(a),
                  share = gates.Share(a);
      const Products<kCount> sum =
          SumOverWarps(Multiply(term, held), token % 2);
      const float key_scale = a.ScaleOf(sum.mutual.at[0]),
                  query_scale = a.scale * a.ScaleOf(sum.mutual.at[2]);
      Floats<kCount> correction;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        correction.at[i] =
            key_scale * share *
            (float(value[i]) - key_scale * decay * sum.key_state.at[i]);
        result.at[i] = query_scale * (decay * sum.query_state.at[i] +
                                      sum.mutual.at[1] * correction.at[i]);
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        for (float& cell : held[i].at) cell *= decay;
        held[i].Add(correction, __shfl_sync(~0u, term, i));
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (threadIdx.y == 0 && column < a.width)
        out.Beside<T>(token, i * a.out.steps[3]) = T(result.at[i]);
    }
  }
  for_each_row(sequence.first < sequence.end ? rows : 0,
               [](auto& own, auto& stored) { stored = own; });
}

}  // namespace

DeltaKernel DeltaByToken(FloatType type, int columns) {
  const void* symbol = VisitFloat(type, [&](auto element) {
    using T = decltype(element);
    return Symbol(columns == 1 ? DeltaTokensKernel<T, 1>
                               : DeltaTokensKernel<T, 4>);
  });
  return {symbol, columns * kWarpSize, kWarps, 0};
}

}  // namespace infini_ops
