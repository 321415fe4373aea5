// Multiplies some rows of a quantised weight by up to `kRows` rows of input, as
// a block streams both once through shared memory.
//
// A warp has 32 rows of the weight, which are the tensor cores' wide operand. A
// team is up to four warps along `threadIdx.x`, and shares the input. Teams,
// along `threadIdx.y` and across blocks, take pieces of 128 terms in turn.
// Scales are applied to fp32 sums, so no weight is rounded.

#ifndef INFINI_OPS_NVIDIA_QUANTIZED_STREAM_CUH_
#define INFINI_OPS_NVIDIA_QUANTIZED_STREAM_CUH_

#include "quantized_matrix.cuh"
#include "row_copy.cuh"

namespace infini_ops {

// What one block has of a product.
struct StreamShare {
  int expert;
  const char* input;
  int64_t input_step;
  int rows;           // Of the input.
  int split, splits;  // Blocks that share the terms out.
};

template <typename C, int kRows>
class QuantizedStream {
  using T = typename C::Element;
  static constexpr int kStages = 3, kPacks = C::kIsNibbles ? 4 : 8,
                       kWarpBytes = kWarpSize * kPacks * 16,
                       kInputBytes = 2 * kPieceTerms,
                       kGroups = kPieceTerms / C::kGroup,
                       kSpan = C::kFoldsScales ? kPieceTerms : C::kGroup;

  // A warp's, for one piece. Lane `4 * g + i` fills in row `8 * i + g`.
  struct Table {
    float scales[kGroups][kWarpSize];
    uint32_t terms[kGroups][kWarpSize];
  };

  // Where a lane begins to read: in its table, and in the first stage.
  struct Places {
    int table, codes, input_row, input_pack;
  };

  __host__ __device__ static int StageBytes(int warps, int rows) {
    return warps * kWarpBytes + (kRows == 8 ? rows : kRows) * kInputBytes;
  }

 public:
  static int Bytes(int warps, int teams, int rows) {
    return teams *
           std::max<int>(
               kStages * StageBytes(warps, rows) + warps * sizeof(Table),
               rows * (warps * kWarpSize + 4) * sizeof(float));
  }

  // Up to `wanted`, and no more than it takes to end in as few steps.
  static int TeamsThatFit(int warps, int wanted, int rows, int pieces,
                          int bytes) {
    const int most =
        std::max(std::min(wanted, bytes / Bytes(warps, 1, rows)), 1);
    return CeilDiv(pieces, CeilDiv(pieces, most));
  }

  // `row_of(column)` is the weight's row for that column of the block. It is
  // linear within a warp's, and past the weight's end for none. It calls `wait`
  // before it reads anything.
  template <typename RowOf, typename Wait>
  __device__ QuantizedStream(char* memory, const QuantizedMatrix& w,
                             const StreamShare& share, RowOf row_of, Wait wait)
      : partial_(reinterpret_cast<float*>(memory)), rows_(share.rows) {
    const int lane = threadIdx.x % kWarpSize, g = lane / 4, t = lane % 4,
              warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
    const int stage_bytes = StageBytes(warps, share.rows),
              first_row = row_of(warp * kWarpSize),
              stride = share.splits * blockDim.y * kPieceTerms;
    // These are offsets in `memory`.
    const int table = (threadIdx.y * warps + warp) * sizeof(Table),
              ring = blockDim.y * warps * sizeof(Table) +
                     threadIdx.y * kStages * stage_bytes,
              own_codes = ring + warp * kWarpBytes,
              input = ring + warps * kWarpBytes;
    const Places read{
        Kept(table + 16 * g),
        Kept(own_codes + (C::kIsNibbles ? Place<kPacks>(lane % 8, lane / 8)
                                        : Place<kPacks>(g, t))),
        Kept(input + (kRows == 8 ? min(g, rows_ - 1) : g) * kInputBytes),
        Kept(Place<16>(kRows == 8 ? min(g, rows_ - 1) : g,
                       C::kIsNibbles ? t : 2 * t) %
             kInputBytes)};
    const int entry = Kept(table + 4 * lane);
    const uint32_t code_target = Kept(SharedAddress(memory) + own_codes),
                   input_target = Kept(SharedAddress(memory) + input);

    const int term = lane % kPacks * (kPieceTerms / kPacks),
              input_term = lane % 16 * 8, input_row = threadIdx.x / 16;
    const char *codes =
                   Kept(w.codes.At(share.expert, first_row + lane / kPacks) +
                        (term >> C::kIsNibbles)),
               *terms = Kept(share.input + input_row * share.input_step +
                             2 * input_term);
    const int code_end = Kept(w.depth - term),
              input_end = Kept(w.depth - input_term),
              rows_left = Kept(w.width - first_row - lane / kPacks);
    const auto fetch = [&](int stage, uint32_t first) {
      uint64_t source =
          reinterpret_cast<uint64_t>(codes) + (first >> C::kIsNibbles);
#pragma unroll
      for (int row = 0; row < kWarpSize; row += kWarpSize / kPacks) {
        CopyPackIf<Reuse::kNone>(
            int(first) < code_end && row < rows_left,
            code_target + stage +
                Place<kPacks>(row + lane / kPacks, lane % kPacks),
            source);
        source += kWarpSize / kPacks * w.codes.steps[1];
      }
      source = reinterpret_cast<uint64_t>(terms) + 2 * first;
#pragma unroll 1
      for (int row = input_row; row < min(rows_, 8);
           row += 2 * warps, source += 2 * warps * share.input_step) {
        const uint32_t place = input_target + stage + Place<16>(row, lane % 16);
#pragma unroll
        for (int r = 0; r < kRows; r += 8) {
          CopyPackIf<Reuse::kLikely>(int(first) < input_end && row + r < rows_,
                                     place + r * kInputBytes,
                                     source + r * share.input_step);
        }
      }
      asm volatile("cp.async.commit_group;" ::: "memory");
    };

    ScaleReader<C> reader(w, share.expert, first_row + 8 * t + g);
    reader.Keep();
    int first = (share.split * blockDim.y + threadIdx.y) * kPieceTerms;
    const int end = Kept(w.depth +
                         threadIdx.y * kPieceTerms),  // All step together.
        last = (kStages - 1) * stage_bytes;
    wait();
    reader.Load(w, first);
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i)
      fetch(i * stage_bytes, first + i * stride);
    float sums[2][kRows / 8][4] = {};
#pragma unroll 1
    for (int stage = 0, free = last; first < end; first += stride) {
      __syncwarp();
      Table& own = *reinterpret_cast<Table*>(memory + entry);
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        own.scales[i][0] = reader.scale(w, i);
        own.terms[i][0] = reader.term(w, i);
      }
      reader.Load(w, first + stride);
      asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
      warps == 1 ? __syncwarp() : __syncthreads();
      fetch(free, first + (kStages - 1) * stride);
      if (first < w.depth) Multiply(sums, memory, stage, read);
      free = stage, stage = stage == last ? 0 : stage + stage_bytes;
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int tile = i % 2, r = i / 8, j = i / 2 % 4,
                row = 8 * r + 2 * t + j % 2;
      if (row < rows_) {
        Partial(threadIdx.y, row,
                warp * kWarpSize + 16 * tile + j / 2 * 8 + g) =
            sums[tile][r][j];
      }
    }
    __syncthreads();
  }

  // Of that row of the input and that column of the block, without `factor`.
  __device__ float Sum(int row, int column) const {
    float sum = 0;
#pragma unroll 4
    for (int team = 0; team < blockDim.y; ++team)
      sum += Partial(team, row, column);
    return sum / C::kUnit;
  }

 private:
  // Swaps packs so that the lanes of none of our loads meet in a bank.
  template <int kRowPacks>
  __device__ static int Place(int row, int pack) {
    const int swap = (row % 2 * 5 ^ row / 2 % 4) % kRowPacks;
    return (row * kRowPacks + (pack ^ swap)) * 16;
  }

  __device__ float& Partial(int team, int row, int column) const {
    return partial_[(team * rows_ + row) * (blockDim.x + 4) + column];
  }

  __device__ void Multiply(float (&sums)[2][kRows / 8][4], const char* memory,
                           int stage, const Places& at) const {
    const Table& table = *reinterpret_cast<const Table*>(memory + at.table);
    const int t = threadIdx.x % 4;
    const auto pack_at = [](const void* address) {
      return *static_cast<const uint4*>(address);
    };
    uint32_t words[4][kPacks];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const char* codes =
          memory + stage + (at.codes ^ i / 4 * 64) + i % 4 * 8 * kPacks * 16;
      const uint4 pack = C::kIsNibbles ? LoadTile<false>(SharedAddress(codes))
                                       : pack_at(codes);
      memcpy(&words[i % 4][i / 4 * 4], &pack, sizeof(pack));
    }
    float unscaled[2][kRows / 8][4];
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      if (32 * run % kSpan == 0) memset(unscaled, 0, sizeof(unscaled));
      // The pack of the input that has the terms of the first lane's words.
      const int pack = C::kIsNibbles ? 4 * run : run / 2 * 8 + run % 2,
                group = 32 * run / C::kGroup + (C::kFoldsScales ? t / 2 : 0);
      const uint4 terms = pack_at(table.terms[group]);
      const int word = run * kPacks / 4;
      const uint4 weights[] = {C::Decode(words[0] + word, terms.x),
                               C::Decode(words[1] + word, terms.y),
                               C::Decode(words[2] + word, terms.z),
                               C::Decode(words[3] + word, terms.w)};
#pragma unroll
      for (int r = 0; r < kRows / 8; ++r) {
        const uint4 x =
            pack_at(memory + stage + at.input_row + 8 * r * kInputBytes +
                    (at.input_pack ^ 16 * pack));
        MultiplyAddPacks<T>(unscaled[0][r], weights[0], weights[1], x);
        MultiplyAddPacks<T>(unscaled[1][r], weights[2], weights[3], x);
      }
      if (32 * (run + 1) % kSpan) continue;
      const float4 four = *reinterpret_cast<const float4*>(table.scales[group]);
      const float scales[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int tile = i % 2, r = i / 8, j = i / 2 % 4;
        sums[tile][r][j] += unscaled[tile][r][j] * scales[2 * tile + j / 2];
      }
    }
  }

  float* partial_;
  int rows_;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_QUANTIZED_STREAM_CUH_
