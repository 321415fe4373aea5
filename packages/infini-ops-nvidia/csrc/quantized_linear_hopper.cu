// `dequantized_linear` for tens of rows, where copying and loading the input
// would take the other kernel longer than the weight does. Here the copy engine
// brings both, and the tensor cores read the input where it lands.
//
// Sixteen warps each take 16 rows of the weight in one of a stage's two pieces.
// One more loads, and three may reorder the input's terms while the codes are
// on their way. Blocks that split the terms take stages in turn.

#include "hopper.cuh"
#include "quantized_linear.cuh"

namespace infini_ops {
namespace {

constexpr int kCodePanelBytes = kBoxedColumns * kPanelRowBytes,
              kOrderingThreads = kBoxedColumns - kWarpSize;

template <typename C>
constexpr int kCodePanels = C::kIsNibbles ? 1 : 2;

template <typename C, int kRows>
constexpr int kStageBytes =
    kCodePanels<C> * kCodePanelBytes + kRows * kStageTerms * 2;

// A lane has pairs of terms eight apart, which lie apart in the codes too. For
// few rows it is cheaper to move the input's terms than to pick out nibbles.
template <typename C>
struct Picked : C {
  static constexpr bool kReorders = false;
};
template <typename C>
struct Reordered : C {
  static constexpr bool kReorders = true;
};

// Adds a piece's product, for this lane's two rows of the weight. `codes` is
// where in the stage it first reads them.
template <typename C, int kRows>
__device__ void Multiply(float (&sums)[kRows / 2], const char* ring,
                         uint32_t codes, uint32_t input,
                         const float (&scales)[2], const uint32_t (&terms)[2]) {
  constexpr int kInputPanelBytes = kRows * kPanelRowBytes;
  uint32_t weights[8][4];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto pack = [&](int i) {
      return ring + (codes ^ 16 * i) + half * kSwizzleBytes;
    };
    uint32_t words[4];
    if constexpr (C::kReorders) {
      const uint4 four = LoadTile<false>(SharedAddress(pack(0)));
      memcpy(words, &four, sizeof(four));
    }
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      uint4 pairs;
      if constexpr (C::kReorders) {
        pairs = C::DecodeInAnyOrder(words[run], terms[half]);
      } else if constexpr (C::kIsNibbles) {
        const uint4 bytes = *reinterpret_cast<const uint4*>(pack(run));
        const auto pair = [&](uint32_t word) {
          return C::DecodeByte(word, threadIdx.x % 4, terms[half]);
        };
        pairs = {pair(bytes.x), pair(bytes.y), pair(bytes.z), pair(bytes.w)};
      } else {
        const auto pair = [&](int i) {
          return C::DecodeBytes(*reinterpret_cast<const uint16_t*>(
                                    pack(2 * run + i / 2) + i % 2 * 8),
                                terms[half]);
        };
        pairs = {pair(0), pair(1), pair(2), pair(3)};
      }
      weights[2 * run][half] = pairs.x, weights[2 * run][2 + half] = pairs.y;
      weights[2 * run + 1][half] = pairs.z,
                        weights[2 * run + 1][2 + half] = pairs.w;
    }
  }
#pragma unroll
  for (int i = 0; i < 32; ++i)
    asm volatile("" : "+r"(weights[i / 4][i % 4])::"memory");
  const uint64_t right = Describe(__shfl_sync(~0u, input, 0));
  float unscaled[kRows / 2];
  using T = typename C::Element;
  BeginProducts();
  MultiplyTransposedAsync<T, kRows, false>(unscaled, weights[0], right);
#pragma unroll
  for (int i = 1; i < 8; ++i) {
    MultiplyTransposedAsync<T, kRows, true>(
        unscaled, weights[i],
        Advance(right, i / 4 * kInputPanelBytes + i % 4 * 32));
  }
  CommitProducts();
  WaitForProducts<0>();
  Pin(unscaled);
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i)
    sums[i] += unscaled[i] * scales[i / 2 % 2];
}

struct Stages {
  Barrier has_input[kMaxStages], full[kMaxStages], empty[kMaxStages];
};

template <typename C>
__device__ int4 CodeBox(const LinearTile& tile, int first, int panel) {
  return {first / (C::kIsNibbles ? 4 : 2) + 64 * panel, tile.first_column, 0,
          0};
}

// Keeps the memory busy while the kernels before this one end.
template <typename C>
__device__ void Prefetch(const LinearArguments& a, const LinearTile& tile) {
#pragma unroll 1
  for (int i = 0; i < a.prefetched_bytes / kPanelRowBytes; ++i) {
    const int first =
        (tile.split + i / kCodePanels<C> * a.splits) * kStageTerms;
    if (first < a.weight.depth)
      PrefetchBox(a.code_boxes, CodeBox<C>(tile, first, i % kCodePanels<C>));
  }
}

template <typename C, int kRows>
__device__ void Load(const LinearArguments& a, const LinearTile& tile,
                     Stages& stages, uint32_t ring) {
  int stage = 0, round = 0;
#pragma unroll 1
  for (int first = tile.split * kStageTerms; first < a.weight.depth;
       first += a.splits * kStageTerms) {
    const uint32_t target = ring + stage * kStageBytes<C, kRows>;
    Barrier &full = stages.full[stage],
            &has_input = C::kReorders ? stages.has_input[stage] : full;
    stages.empty[stage].Wait(round - 1);
    has_input.ArriveExpecting(kRows * kStageTerms * 2);
    full.ArriveExpecting(kCodePanels<C> * kCodePanelBytes);
#pragma unroll
    for (int i = 0; i < kCodePanels<C>; ++i) {
      CopyBox(target + i * kCodePanelBytes, a.code_boxes,
              CodeBox<C>(tile, first, i), full,
              a.bands == 1 ? Reuse::kNone : Reuse::kLikely);
    }
#pragma unroll
    for (int i = 0; i < kStageTerms / 64; ++i) {
      CopyBox(target + kCodePanels<C> * kCodePanelBytes +
                  i * kRows * kPanelRowBytes,
              a.input_boxes, {first + 64 * i, tile.first_row, 0, 0}, has_input,
              Reuse::kLikely);
    }
    if (++stage == a.stages) stage = 0, ++round;
  }
}

// Moves each of 32 terms of a row to the lane that `ldmatrix` gives its nibble
// to. `first` is their first pack.
__device__ void Reorder(char* input, uint32_t first) {
  const auto pack = [&](int i) -> uint4& {
    return *reinterpret_cast<uint4*>(input + (first ^ 16 * i));
  };
  const uint4 a = pack(0), b = pack(1), c = pack(2), d = pack(3);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto pair = [&](const uint4& from) {
      return __byte_perm(i < 2 ? from.x : from.y, i < 2 ? from.z : from.w,
                         i % 2 ? 0x7632 : 0x5410);
    };
    pack(i) = {pair(a), pair(b), pair(c), pair(d)};
  }
}

template <typename C, int kRows>
__device__ void ReorderInput(const LinearArguments& a, const LinearTile& tile,
                             Stages& stages, char* ring, int thread) {
  int stage = 0, round = 0;
#pragma unroll 1
  for (int first = tile.split * kStageTerms; first < a.weight.depth;
       first += a.splits * kStageTerms) {
    char* input =
        ring + stage * kStageBytes<C, kRows> + kCodePanels<C> * kCodePanelBytes;
    stages.has_input[stage].Wait(round);
#pragma unroll 1
    for (unsigned i = thread; i < kRows * kStageTerms / 32;
         i += kOrderingThreads)
      Reorder(input, PackOffset<kRows>(i % kRows, i / kRows * 4));
    FenceForProducts();
    stages.full[stage].Arrive();
    if (++stage == a.stages) stage = 0, ++round;
  }
}

// `row` is the first of this warp's in the tile.
template <typename C, int kRows>
__device__ void Compute(const LinearArguments& a, const LinearTile& tile,
                        Stages& stages, const char* ring, int piece, int row,
                        float (&sums)[kRows / 2]) {
  const QuantizedMatrix& w = a.weight;
  const int lane = threadIdx.x % kWarpSize, stride = a.splits * kStageTerms;
  ScaleReader<C> readers[] = {{w, 0, tile.first_column + row + lane / 4},
                              {w, 0, tile.first_column + row + lane / 4 + 8}};
  // Four lanes have the same rows. Each reads the scales of one of four steps.
  const auto load_scales = [&](int first) {
    for (auto& reader : readers)
      reader.Load(w, first + lane % 4 * stride + piece * kPieceTerms);
  };
  const int pack = piece * (C::kIsNibbles ? 4 : 8);
  const uint32_t codes =
                     Kept(C::kReorders ? PackOffset<kBoxedColumns>(
                                             row + lane % 8, pack + lane / 8)
                                       : PackOffset<kBoxedColumns>(
                                             row + lane / 4, pack) +
                                             !C::kIsNibbles * (lane % 4 * 2)),
                 input = kCodePanels<C> * kCodePanelBytes +
                         piece * kRows * kPieceTerms * 2;
  int first = tile.split * kStageTerms, stage = 0, round = 0;
  load_scales(first);
#pragma unroll 1
  while (first < w.depth) {
    const float held_scales[] = {readers[0].scale(w), readers[1].scale(w)};
    const uint32_t held_terms[] = {readers[0].term(w), readers[1].term(w)};
    load_scales(first + 4 * stride);
#pragma unroll 1
    for (int step = 0; step < 4 && first < w.depth; ++step, first += stride) {
      const auto held = [&](auto value) {
        return __shfl_sync(~0u, value, (lane & -4) | step);
      };
      const float scales[] = {held(held_scales[0]), held(held_scales[1])};
      const uint32_t terms[] = {held(held_terms[0]), held(held_terms[1])},
                     start = stage * kStageBytes<C, kRows>;
      stages.full[stage].Wait(round);
      Multiply<C, kRows>(sums, ring, start + codes,
                         SharedAddress(ring) + start + input, scales, terms);
      stages.empty[stage].Arrive();
      if (++stage == a.stages) stage = 0, ++round;
    }
  }
}

template <typename C, int kRows>
__global__ void __launch_bounds__(kBoxedThreads, 1)
    BoxedLinearKernel(const __grid_constant__ LinearArguments a) {
  constexpr int kComputingThreads = kBoxedThreads - kBoxedColumns;
  extern __shared__ char memory[];
  __shared__ Stages stages;
  const LinearTile tile(a, kBoxedColumns);
  const int skipped = -SharedAddress(memory) % kSwizzleBytes,
            index = threadIdx.x % kBoxedColumns,
            column = tile.first_column + index;
  const uint32_t ring = SharedAddress(memory) + skipped;
  if (threadIdx.x < a.stages) {
    stages.has_input[threadIdx.x].Expect(1);
    stages.full[threadIdx.x].Expect(1 + (C::kReorders ? kOrderingThreads : 1));
    stages.empty[threadIdx.x].Expect(kComputingThreads);
    FenceForProducts();
  }
  __syncthreads();
  // Through a shuffle, so that the compiler knows that a warp agrees on it.
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarpSize, 0);
  if (warp >= kComputingThreads / kWarpSize) {
    if (index == kOrderingThreads && tile.first_row == 0) Prefetch<C>(a, tile);
    if constexpr (kRows > 32)
      asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    FollowPreviousKernel();
    if (C::kReorders && index < kOrderingThreads)
      ReorderInput<C, kRows>(a, tile, stages, memory + skipped, index);
    if (index == kOrderingThreads) Load<C, kRows>(a, tile, stages, ring);
  } else {
    if constexpr (kRows > 32)
      asm volatile("setmaxnreg.inc.sync.aligned.u32 112;");
    FollowPreviousKernel();
    const int lane = threadIdx.x % kWarpSize, piece = warp / 8,
              row = warp % 8 * 16;
    float sums[kRows / 2] = {};
    Compute<C, kRows>(a, tile, stages, memory + skipped, piece, row, sums);
    auto& partial = *reinterpret_cast<float (*)[2][kRows][kBoxedColumns + 4]>(
        memory + skipped);
    static_assert(sizeof(partial) <= 2 * kStageBytes<C, kRows>);
    const auto meet = [] {
      asm volatile("bar.sync 1, %0;" ::"n"(kComputingThreads) : "memory");
    };
    meet();
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i)
      partial[piece][i / 4 * 8 + lane % 4 * 2 + i % 2]
             [row + lane / 4 + i / 2 % 2 * 8] = sums[i];
    meet();
    if (column >= a.weight.width) return;
#pragma unroll 4
    for (int i = warp / 4; i < tile.rows; i += 4) {
      tile.Store<typename C::Element>(
          a, i, column,
          (partial[0][i][index] + partial[1][i][index]) / C::kUnit);
    }
  }
}

template <typename C, int kRows>
BoxedKernel For(bool reorders) {
  const void* symbol =
      reorders ? nullptr : Symbol(BoxedLinearKernel<Picked<C>, kRows>);
  if constexpr (C::kIsNibbles && kRows <= 32) {
    if (reorders) symbol = Symbol(BoxedLinearKernel<Reordered<C>, kRows>);
  }
  return {symbol, kRows, kStageBytes<C, kRows>};
}

}  // namespace

BoxedKernel HopperLinearKernel(const QuantizedMatrix& weight, FloatType type,
                               int rows, bool reorders) {
  BoxedKernel kernel{};
  weight.VisitCodec(type, [&](auto codec) {
    using C = decltype(codec);
    if constexpr (C::kGroup == kPieceTerms)
      kernel = rows <= 16   ? For<C, 16>(reorders)
               : rows <= 32 ? For<C, 32>(reorders)
                            : For<C, 64>(reorders);
  });
  return kernel;
}

}  // namespace infini_ops
