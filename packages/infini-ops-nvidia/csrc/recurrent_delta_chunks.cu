// The gated delta rule on the tensor cores, 32 tokens at a time (Yang et al.,
// 2024).
//
// Four warps carry the state through the chunks, each with 16 columns of it,
// transposed, in registers. The others each work out a later chunk's matrices
// meanwhile, which need no state. An fp32 factor is split into bf16 terms, so
// the state keeps fp32's precision.

#include <algorithm>

#include "recurrent_delta_rule.cuh"
#include "row_copy.cuh"

namespace infini_ops {
namespace {

constexpr int kChunk = kWarpSize, kCarriers = 4, kMaxSolvers = 4,
              kRowBytes = 2 * kMaxDeltaDepth, kSteps = kMaxDeltaDepth / 16;

// `[from, to]` over a chunk's tokens, in bf16.
struct Matrix {
  uint4 packs[kChunk][kChunk / 8];

  __device__ uint4& At(int row, int pack) {
    return packs[row][pack ^ row / 2 % 4];
  }
};

// Keys and queries stay as they are, and their norms go into the rest.
struct alignas(kPanelRowBytes) Stage {
  char keys[kChunk * kRowBytes], queries[kChunk * kRowBytes];
  union {
    struct {
      Matrix inverse[3], scores[2];
    };
    struct {  // What those are made of.
      float key_key[kChunk][kChunk + 4], query_key[kChunk][kChunk + 4],
          query_query[kChunk];
      float4 gates[kChunk];
    };
  };
  // Each token's factor for the old state's products, and for the new state.
  float for_key[kChunk], for_query[kChunk], to_end[kChunk], decay;
};

__device__ void Multiply(float (&sums)[4], uint4 a, uint32_t b0, uint32_t b1) {
  MultiplyAdd<Bfloat16>(sums, a, {b0, b1});
}

// 16 tokens by 16 elements, as a left factor.
template <bool kTransposed = false>
__device__ uint4 Tile(const char* rows, int tokens, int step) {
  return LoadTile<kTransposed>(
      SharedAddress(rows) + PackOffset<kChunk>(16 * tokens + threadIdx.x % 16,
                                               2 * step + threadIdx.x / 16));
}

// Calls `take(i, words)` with each term of eight values.
template <int kTerms, typename Take>
__device__ void ForEachTerm(const float* values, Take take) {
  float rest[8];
  memcpy(rest, values, sizeof(rest));
#pragma unroll
  for (int term = 0; term < kTerms; ++term) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] = RoundPair<Bfloat16>(rest[2 * i], rest[2 * i + 1]);
      rest[2 * i] -= __uint_as_float(words[i] << 16);
      rest[2 * i + 1] -= __uint_as_float(words[i] & 0xFFFF0000);
    }
    take(term, uint4{words[0], words[1], words[2], words[3]});
  }
}

template <int kTerms>
__device__ void StoreRow(Matrix (&terms)[kTerms], const float (&row)[kChunk]) {
#pragma unroll
  for (int pack = 0; pack < kChunk / 8; ++pack) {
    ForEachTerm<kTerms>(row + 8 * pack, [&](int i, uint4 words) {
      terms[i].At(threadIdx.x, pack) = words;
    });
  }
}

// The products of a chunk's keys and queries, on and under the diagonal.
__device__ void MultiplyTokens(Stage& stage) {
  float key_key[6][4] = {}, query_key[6][4] = {}, query_query[4][4] = {};
#pragma unroll 2
  for (int step = 0; step < kSteps; ++step) {
    const uint4 k[] = {Tile(stage.keys, 0, step), Tile(stage.keys, 1, step)},
                q[] = {Tile(stage.queries, 0, step),
                       Tile(stage.queries, 1, step)};
    const auto both = [](float (*sums)[4], uint4 left, uint4 right) {
      Multiply(sums[0], left, right.x, right.z),
          Multiply(sums[1], left, right.y, right.w);
    };
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      both(key_key + 2 * i, k[i > 0], k[i > 1]),
          both(query_key + 2 * i, q[i > 0], k[i > 1]);
      if (i < 2) both(query_query + 2 * i, q[i], q[i]);
    }
  }
  const int g = threadIdx.x / 4, t = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < 12; ++i) {
    const int tile = i / 2, half = i % 2, row = 16 * (tile > 1) + 8 * half + g,
              column = 16 * (tile > 3) + tile % 2 * 8 + 2 * t;
    memcpy(&stage.key_key[row][column], key_key[tile] + 2 * half, 8);
    memcpy(&stage.query_key[row][column], query_key[tile] + 2 * half, 8);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (t == g / 2)
      stage.query_query[8 * i + g] =
          g % 2 ? query_query[i][i % 2 * 2 + 1] : query_query[i][i % 2 * 2];
  }
}

// A lane follows what its token does to each later one. Decays are multiplied
// up, so a steep one loses no other.
__device__ void Solve(const DeltaArguments& a, Stage& stage, float decay,
                      float share) {
  const int lane = threadIdx.x;
  const float key_scale = a.ScaleOf(stage.key_key[lane][lane]),
              query_scale = a.scale * a.ScaleOf(stage.query_query[lane]);
  stage.gates[lane] = {decay, share * key_scale, query_scale};
  __syncwarp();
  float scores[kChunk], inverse[kChunk], since = key_scale, so_far = 1,
                                         whole = 1;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const float4 gates = stage.gates[i];
    whole *= gates.x;
    if (i > lane)
      since *= gates.x;
    else
      so_far = whole;
    scores[i] = i >= lane ? stage.query_key[i][lane] * since * gates.z : 0;
    stage.key_key[i][lane] *= since * gates.y;
  }
  stage.for_key[lane] = so_far * key_scale,
  stage.for_query[lane] = so_far * query_scale;
  stage.to_end[lane] = since;
  if (lane == 0) stage.decay = whole;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    inverse[i] = i == lane ? share : 0;
#pragma unroll
    for (int j = 0; j < i; ++j) inverse[i] -= stage.key_key[i][j] * inverse[j];
  }
  __syncwarp();
  StoreRow(stage.inverse, inverse), StoreRow(stage.scores, scores);
}

__device__ void Prepare(const DeltaArguments& a, const DeltaBlock& block,
                        Stage& stage, int first, int end, int ahead) {
  const int token = first + threadIdx.x, batch = block.batch, head = block.head;
  const bool is_real = token < end;
  const auto copy = [&](char* rows, const Strided<4>& from) {
    const char* own =
        is_real ? &from.At<char>(batch, token, block.key_head, 0) : nullptr;
    CopyRows<kChunk, kChunk, kRowBytes, Reuse::kLikely>(SharedAddress(rows), 0,
                                                        own, 2 * a.depth);
    if (ahead >= end - token) return;
    from.Prefetch(batch, token + ahead, block.key_head, 0);
    from.Prefetch(batch, token + ahead, block.key_head, a.depth - 1);
  };
  copy(stage.keys, a.k), copy(stage.queries, a.q);
  const int safe = min(token, end - 1);
  a.v.Prefetch(batch, safe, head, block.strip * 16 * kCarriers);
  const DeltaGates gates{a.g.Bits(batch, safe, head),
                         a.beta.Bits(batch, safe, head), a.a_log.Bits(head),
                         a.dt_bias.Bits(head)};
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncwarp();
  MultiplyTokens(stage);
  __syncwarp();
  Solve(a, stage, is_real ? gates.Decay(a) : 1, is_real ? gates.Share(a) : 0);
}

// Some columns by a chunk's tokens, as four tiles of sums.
using ByToken = float[kChunk / 8][4];

// `sums += left @ right`, less the products of terms that are smaller than the
// last of either.
template <int kTerms>
__device__ void MultiplyTriangle(ByToken& sums, const ByToken& left,
                                 Matrix (&right)[kTerms]) {
  const int lane = threadIdx.x;
#pragma unroll
  for (int from = 0; from < 2; ++from) {
    uint4 tiles[kTerms][2];
#pragma unroll
    for (int i = 0; i < 2 * kTerms; ++i) {
      if (i % 2 >= from)
        tiles[i / 2][i % 2] = LoadTile<true>(SharedAddress(
            &right[i / 2].At(16 * from + lane % 16, i % 2 * 2 + lane / 16)));
    }
    ForEachTerm<kTerms>(left[2 * from], [&](int term, uint4 words) {
#pragma unroll
      for (int i = 0; i < 2 * (kTerms - term); ++i) {
        if (i % 2 < from) continue;
        const uint4& tile = tiles[i / 2][i % 2];
        Multiply(sums[i % 2 * 2], words, tile.x, tile.y);
        Multiply(sums[i % 2 * 2 + 1], words, tile.z, tile.w);
      }
    });
  }
}

// A warp's part of the state. Rows `g` and `g + 8` of a tile stand for a pair
// of neighbouring columns.
class Carrier {
 public:
  __device__ Carrier(const DeltaArguments& a, const DeltaBlock& block,
                     const RecurrentSequence& sequence)
      : a_(a),
        sequence_(sequence),
        head_(block.head),
        column_((block.strip * kCarriers + threadIdx.y) * 16 +
                threadIdx.x / 4 * 2),
        end_(column_ < a.width ? sequence.end : 0),
        values_(a.v.Along<1>(block.batch, 0, head_, column_)),
        out_(a.out.Along<1>(block.batch, 0, head_, column_)) {
    if (sequence.is_read)
      ForEachCell([](float& own, float& stored) { own = stored; });
  }

  __device__ void Advance(Stage& stage, int first) {
    const int own = threadIdx.x % 4 * 2;
    const auto token_of = [&](int i) { return i / 2 * 8 + own + i % 2; };
    uint32_t values[kChunk / 4];
#pragma unroll
    for (int i = 0; i < kChunk / 4; ++i)
      values[i] = token_of(i) < end_ - first
                      ? values_.At<uint32_t>(first + token_of(i))
                      : 0;
    ByToken errors = {}, results = {}, corrections = {};
    Recall(stage, errors, results);
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) {
      const int pair = i / 4 * 2 + i % 2;
      const float value = __uint_as_float(
          i % 4 < 2 ? values[pair] << 16 : values[pair] & 0xFFFF0000);
      errors[i / 4][i % 4] =
          value - errors[i / 4][i % 4] * stage.for_key[token_of(pair)];
      results[i / 4][i % 4] *= stage.for_query[token_of(pair)];
    }
    MultiplyTriangle(corrections, errors, stage.inverse);
    MultiplyTriangle(results, corrections, stage.scores);
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i)
      corrections[i / 4][i % 4] *= stage.to_end[token_of(i / 4 * 2 + i % 2)];
    Learn(stage, corrections);
#pragma unroll
    for (int i = 0; i < kChunk / 4; ++i) {
      if (token_of(i) < end_ - first)
        out_.At<uint32_t>(first + token_of(i)) = RoundPair<Bfloat16>(
            results[i / 2][i % 2], results[i / 2][i % 2 + 2]);
    }
  }

  __device__ void Finish() {
    if (sequence_.first < sequence_.end)
      ForEachCell([](float& own, float& stored) { stored = own; });
    const auto clear = [&](int first, int end) {
#pragma unroll 1
      for (int token = first + threadIdx.x % 4;
           token < end && column_ < a_.width; token += 4)
        out_.At<uint32_t>(token) = 0;
    };
    clear(sequence_.first_written, min(sequence_.first, sequence_.end_written));
    clear(sequence_.end, sequence_.end_written);
  }

 private:
  template <typename Visitor>
  __device__ void ForEachCell(Visitor visit) {
    const int own = threadIdx.x % 4 * 2;
    const Strided<1> rows =
        a_.state.Along<2>(sequence_.slot, head_, own, column_);
#pragma unroll
    for (int i = 0; i < 8 * kSteps; ++i) {
      if (i / 4 * 8 < a_.depth && column_ < a_.width)
        visit(held_[i / 4][i % 4],
              rows.Beside<float>(i / 4 * 8 + i % 2,
                                 i % 4 / 2 * a_.state.steps[3]));
    }
  }

  // The state's products with the keys and with the queries.
  __device__ void Recall(const Stage& stage, ByToken& of_keys,
                         ByToken& of_queries) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 tiles[] = {
          Tile(stage.keys, 0, step), Tile(stage.keys, 1, step),
          Tile(stage.queries, 0, step), Tile(stage.queries, 1, step)};
      ForEachTerm<2>(held_[2 * step], [&](int, uint4 words) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          ByToken& sums = i < 2 ? of_keys : of_queries;
          Multiply(sums[i % 2 * 2], words, tiles[i].x, tiles[i].z);
          Multiply(sums[i % 2 * 2 + 1], words, tiles[i].y, tiles[i].w);
        }
      });
    }
  }

  __device__ void Learn(const Stage& stage, const ByToken& corrections) {
#pragma unroll
    for (int i = 0; i < 8 * kSteps; ++i) held_[i / 4][i % 4] *= stage.decay;
#pragma unroll
    for (int tokens = 0; tokens < 2; ++tokens) {
      uint4 tiles[kSteps];
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        tiles[step] = Tile<true>(stage.keys, tokens, step);
      ForEachTerm<3>(corrections[2 * tokens], [&](int, uint4 words) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          Multiply(held_[2 * step], words, tiles[step].x, tiles[step].y);
          Multiply(held_[2 * step + 1], words, tiles[step].z, tiles[step].w);
        }
      });
    }
  }

  const DeltaArguments& a_;
  const RecurrentSequence& sequence_;
  int head_, column_, end_;
  Strided<1> values_, out_;
  float held_[2 * kSteps][4] = {};
};

// In a round each solver fills a stage, and the carriers take the last round's.
__global__ void __launch_bounds__((kCarriers + kMaxSolvers) * kWarpSize, 1)
    DeltaChunksKernel(const __grid_constant__ DeltaArguments a) {
  extern __shared__ __align__(128) char memory[];
  Stage* stages = reinterpret_cast<Stage*>(memory);
  const DeltaBlock block(a);
  const int solvers = blockDim.y - kCarriers, solver = threadIdx.y - kCarriers;
  WaitForPreviousKernel();
  const RecurrentSequence sequence = a.sequences.At(block.number);
  const auto for_each_round = [&](auto work) {
#pragma unroll 1
    for (int first = sequence.first, turn = 0; first < sequence.end;
         first += solvers * kChunk, turn = solvers - turn)
      work(stages + turn, first);
  };
  const auto meet = [] {
    asm volatile("bar.sync 1, %0;" ::"r"(blockDim.y * kWarpSize) : "memory");
  };
  if (solver >= 0) {
    for_each_round([&](Stage* own, int first) {
      if (first += solver* kChunk; first < sequence.end)
        Prepare(a, block, own[solver], first, sequence.end, solvers * kChunk);
      meet();
    });
    return;
  }
  Carrier carrier(a, block, sequence);
  for_each_round([&](Stage* own, int first) {
    meet();
#pragma unroll 1
    for (int i = 0; i < solvers && first < sequence.end; ++i, first += kChunk)
      carrier.Advance(own[i], first);
  });
  carrier.Finish();
}

}  // namespace

DeltaKernel DeltaByChunk(const DeviceFacts& device) {
  const int each = 2 * sizeof(Stage),
            solvers = std::min(device.shared_bytes() / each, kMaxSolvers);
  return {Symbol(DeltaChunksKernel), 16 * kCarriers, kCarriers + solvers,
          solvers * each};
}

}  // namespace infini_ops
