// `cat`. Inputs that are rows of aligned bytes share launches; each of the
// others is a copy through the elementwise engine.

#include <algorithm>
#include <optional>

#include "elementwise.h"
#include "kernel.h"

namespace infini_ops {
namespace {

constexpr int kThreads = 256;
constexpr int kWordsPerThread = 2;
constexpr int kWordsPerBlock = kThreads * kWordsPerThread;
constexpr int kPiecesPerLaunch = 8;

// One input, as rows of 16-byte words.
struct Piece {
  char* out;
  const char* source;
  int64_t out_row_step;
  int64_t source_row_step;
  uint64_t words;
  Divisor row_words;
  int64_t first_block;
};

struct CatArguments {
  int count;
  Piece pieces[kPiecesPerLaunch];
};

__global__ void __launch_bounds__(kThreads)
    CatKernel(const __grid_constant__ CatArguments arguments) {
  int which = 0;
  while (which + 1 < arguments.count &&
         blockIdx.x >= arguments.pieces[which + 1].first_block) {
    ++which;
  }
  const Piece& piece = arguments.pieces[which];
  const uint64_t first =
      (blockIdx.x - piece.first_block) * kWordsPerBlock + threadIdx.x;
  uint4 words[kWordsPerThread];
  const uint4* sources[kWordsPerThread] = {};
  uint4* targets[kWordsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    const uint64_t index = first + i * kThreads;
    if (index >= piece.words) break;
    const int64_t row = piece.row_words.Divide(index);
    const int64_t column = index - row * piece.row_words.value;
    sources[i] = reinterpret_cast<const uint4*>(piece.source +
                                                row * piece.source_row_step) +
                 column;
    targets[i] =
        reinterpret_cast<uint4*>(piece.out + row * piece.out_row_step) + column;
  }
  FollowPreviousKernel();
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    if (targets[i] != nullptr) words[i] = *sources[i];
  }
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    if (targets[i] != nullptr) *targets[i] = words[i];
  }
}

std::optional<Piece> AsPiece(const View& out, const View& source) {
  if (!SameDtype(out, source)) return std::nullopt;
  const std::vector<Axis> axes = Coalesce({out, source});
  const int bytes = out.element_bytes();
  const int64_t row_bytes = axes[0].size * bytes;
  const Axis rows = axes.size() > 1 ? axes[1] : Axis{};
  if (axes.size() > 2 || axes[0].steps[0] != bytes ||
      axes[0].steps[1] != bytes || row_bytes % sizeof(uint4) != 0 ||
      !StaysAligned(out, 0, {rows}, sizeof(uint4)) ||
      !StaysAligned(source, 1, {rows}, sizeof(uint4))) {
    return std::nullopt;
  }
  Piece piece{};
  piece.out_row_step = rows.steps[0];
  piece.source_row_step = rows.steps[1];
  piece.row_words = Divisor::Of(row_bytes / sizeof(uint4));
  piece.words = piece.row_words.value * rows.size;
  return piece;
}

class Cat : public Kernel {
 public:
  explicit Cat(const InfiniOpsCall& call) {
    const InfiniOpsValue& inputs = call.values[op::cat::kTensors];
    const View out = View::Of(OutputOf(call));
    const int dim =
        (call.values[op::cat::kDim].as.integer + out.rank()) % out.rank();
    int64_t start = 0;
    for (int i = 0; i < inputs.count; ++i) {
      const View source = View::Of(inputs.as.tensor[i]);
      if (source.elements() == 0) continue;
      const View target = out.Narrow(dim, start, source.shape[dim]);
      const Place place{i, start * out.strides[dim] * out.element_bytes()};
      if (const std::optional<Piece> piece = AsPiece(target, source)) {
        AddPiece(*piece, place);
      } else {
        copies_.push_back({Elementwise::Copy(target, source), place});
      }
      start += source.shape[dim];
    }
    for (Batch& batch : batches_) {
      batch.launcher = Launcher(reinterpret_cast<const void*>(CatKernel),
                                batch.blocks, kThreads, 1, kStartsEarly);
    }
  }

  void Run(const InfiniOpsCall& call) const override {
    const InfiniOpsTensor* inputs = call.values[op::cat::kTensors].as.tensor;
    char* out = DataOf(OutputOf(call));
    for (const Batch& batch : batches_) {
      CatArguments arguments = batch.arguments;
      for (int i = 0; i < arguments.count; ++i) {
        const Place& place = batch.places[i];
        arguments.pieces[i].out = out + place.out_offset;
        arguments.pieces[i].source =
            static_cast<char*>(inputs[place.input].data);
      }
      batch.launcher(&arguments, call.stream);
    }
    for (const auto& [engine, place] : copies_) {
      engine.Run({out + place.out_offset,
                  static_cast<char*>(inputs[place.input].data)},
                 call.stream);
    }
  }

 private:
  struct Place {
    int input;
    int64_t out_offset;
  };

  struct Batch {
    CatArguments arguments{};
    Place places[kPiecesPerLaunch];
    int64_t blocks = 0;
    Launcher launcher;
  };

  void AddPiece(Piece piece, Place place) {
    if (batches_.empty() ||
        batches_.back().arguments.count == kPiecesPerLaunch) {
      batches_.emplace_back();
    }
    Batch& batch = batches_.back();
    piece.first_block = batch.blocks;
    batch.blocks += CeilDiv(piece.words, kWordsPerBlock);
    batch.places[batch.arguments.count] = place;
    batch.arguments.pieces[batch.arguments.count++] = piece;
  }

  std::vector<Batch> batches_;
  std::vector<std::pair<Elementwise, Place>> copies_;
};

KernelPtr PrepareCat(const Request& request) {
  return std::make_unique<Cat>(request.call);
}

const Serves kCatEntries{{op::cat::kOperator}, PrepareCat};

}  // namespace
}  // namespace infini_ops
