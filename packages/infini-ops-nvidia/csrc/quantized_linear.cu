// `dequantized_linear` for few rows, which only streams the weight through.

#include <utility>

#include "indices.h"
#include "parameters.cuh"
#include "quantized_linear.cuh"
#include "quantized_stream.cuh"

namespace infini_ops {
namespace {

using namespace op::dequantized_linear;

constexpr QuantizedRoles kRoles{kCodes,  kScales,    kZeros,    kFactor,
                                kFormat, kGroupSize, kBlockRows};
constexpr int kMaxRows = 256, kMaxSplits = 8, kSmallThreads = 128;

__host__ __device__ constexpr int MaxWarps(int rows) {
  return rows <= 16 ? 16 : 8;
}

template <typename C, int kRows>
__global__ void __launch_bounds__(MaxWarps(kRows) * kWarpSize, 1)
    LinearKernel(const __grid_constant__ LinearArguments a) {
  extern __shared__ __align__(128) char memory[];
  const QuantizedMatrix& w = a.weight;
  const LinearTile tile(a, blockDim.x);
  const int column = tile.first_column + threadIdx.x;
  if (column < w.width && threadIdx.y + tile.split + tile.first_row == 0)
    w.Prefetch(0, column, a.prefetched_bytes);
  const StreamShare share{0,
                          a.input + tile.first_row * a.input_step,
                          a.input_step,
                          tile.rows,
                          tile.split,
                          a.splits};
  const QuantizedStream<C, kRows> stream(
      memory, w, share, [&](int index) { return tile.first_column + index; },
      [&] { Touch(a), FollowPreviousKernel(); });
  if (column >= w.width) return;
#pragma unroll 2
  for (int row = threadIdx.y; row < tile.rows; row += blockDim.y)
    tile.Store<typename C::Element>(a, row, column,
                                    stream.Sum(row, threadIdx.x));
}

// A thread has that many rows of a column.
constexpr int kSmallRows = 4;

template <typename T>
__global__ void __launch_bounds__(kSmallThreads)
    JoinKernel(const __grid_constant__ LinearArguments a) {
  LetNextKernelStart();
  const int runs = (a.rows + kSmallRows - 1) / kSmallRows,
            first = blockIdx.x % runs * kSmallRows,
            column = blockIdx.x / runs * kSmallThreads + threadIdx.x;
  Touch(a);
  WaitForPreviousKernel();
  if (column >= a.weight.width) return;
  float sums[kSmallRows] = {};
#pragma unroll 4
  for (int split = 0; split < a.splits; ++split) {
#pragma unroll
    for (int i = 0; i < kSmallRows; ++i)
      sums[i] += a.Part(split, min(first + i, a.rows - 1), column);
  }
#pragma unroll
  for (int i = 0; i < kSmallRows; ++i) {
    if (first + i < a.rows) a.Store<T>(first + i, column, sums[i]);
  }
}

struct GatherArguments {
  const char* input;
  uint4* gathered;
  int64_t input_step;
  Indices order;
  SmallDivisor packs;  // Of a row.
  int rows;
};

// Puts the input's terms in the weight's `order`.
__global__ void __launch_bounds__(kSmallThreads)
    GatherKernel(const __grid_constant__ GatherArguments a) {
  LetNextKernelStart();
  const int index = blockIdx.x * kSmallThreads + threadIdx.x,
            row = a.packs.Divide(index), first = 8 * a.packs.Remainder(index);
  const auto* input =
      reinterpret_cast<const uint16_t*>(a.input + row * a.input_step);
  Touch(a);
  WaitForPreviousKernel();
  if (row >= a.rows) return;
  uint16_t values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t term = a.order[first + i];
    values[i] = input[term < 8 * a.packs ? term : 0];
  }
  uint4 pack;
  memcpy(&pack, values, sizeof(pack));
  a.gathered[index] = pack;
}

// One way to launch the product.
struct Shape {
  std::string name;
  const void* symbol;
  int columns, threads, teams, splits, shared_bytes;
  int prefetched_bytes;  // Of each row of the weight.
  int box_rows, stages;  // For Hopper's kernel alone.
};

// The first is the plain one.
class Shapes {
 public:
  Shapes(const LinearArguments& a, FloatType type, const DeviceFacts& device)
      : a_(a), device_(device) {
    const bool has_own_rows =
        (a.weight.width == 1 ||
         a.weight.codes.steps[1] >= a.weight.row_bytes()) &&
        (a.rows == 1 || a.input_step >= 2 * a.weight.depth);
    const bool has_boxes = device.capability == 90 && has_own_rows,
               prefers_boxes = a.rows > 8;
    if (has_boxes && prefers_boxes) OfferBoxes(type);
    a.weight.VisitCodec(type, [&](auto codec) {
      using C = decltype(codec);
      a.rows <= 8    ? OfferStreams<C, 8>()
      : a.rows <= 16 ? OfferStreams<C, 16>()
      : a.rows <= 32 ? OfferStreams<C, 32>()
                     : OfferStreams<C, 64>();
    });
    if (has_boxes && !prefers_boxes && a.rows > 1) OfferBoxes(type);
  }

  Variants Alternatives() const {
    Variants names;
    for (size_t i = 1; i < all_.size(); ++i) names.push_back(all_[i].name);
    return names;
  }

  Shape Named(const std::string& variant) const {
    for (const Shape& shape : all_) {
      if (variant.empty() || variant == shape.name) return shape;
    }
    Decline("has no variant `" + variant + "`");
  }

  int64_t Tiles(int columns) const {
    return a_.bands * CeilDiv(a_.weight.width, columns);
  }

 private:
  // For about a block to each multiprocessor, with several pieces.
  int Splits(int columns) const {
    return std::clamp<int>(
        device_.multiprocessors / Tiles(columns), 1,
        std::clamp(a_.weight.depth / (4 * kPieceTerms), 1, kMaxSplits));
  }

  void OfferBoxes(FloatType type) {
    for (const bool reorders : {true, false}) {
      const BoxedKernel kernel =
          HopperLinearKernel(a_.weight, type, a_.rows, reorders);
      if (!kernel.symbol) continue;
      const int stages = std::min(
          (device_.shared_bytes() - 2 * kSwizzleBytes) / kernel.stage_bytes,
          kMaxStages);
      for (const int panels : {a_.weight.is_nibbles() ? 4 : 6, 0}) {
        all_.push_back({std::string(reorders ? "reordered" : "boxes") +
                            (panels ? "" : "_unfetched"),
                        kernel.symbol, kBoxedColumns, kBoxedThreads, 1,
                        Splits(kBoxedColumns),
                        stages * kernel.stage_bytes + kSwizzleBytes,
                        panels * kPanelRowBytes, kernel.rows, stages});
      }
    }
  }

  template <typename C, int kRows>
  void OfferStreams() {
    using Stream = QuantizedStream<C, kRows>;
    const int rows = std::min(a_.rows, kRows);
    // `load` is the warps of a multiprocessor. The fewer share the input, the
    // more often it is read.
    const auto offer = [&](int warps, int load) {
      const int columns = warps * kWarpSize, splits = Splits(columns),
                blocks =
                    CeilDiv(splits * Tiles(columns), device_.multiprocessors);
      const int teams =
          Stream::TeamsThatFit(warps, load / (blocks * warps), rows,
                               CeilDiv(a_.weight.depth, kPieceTerms * splits),
                               device_.shared_bytes() / blocks);
      all_.push_back(
          {"warps" + std::to_string(warps) + "_load" + std::to_string(load),
           Symbol(LinearKernel<C, kRows>), columns, columns, teams, splits,
           Stream::Bytes(warps, teams, rows),
           a_.weight.PrefetchedBytes(a_.weight.width, device_)});
    };
    const bool is_narrow = Tiles(2 * kWarpSize) < device_.multiprocessors;
    const int load = MaxWarps(kRows), fewer = kRows == 8 ? 1 : 2,
              plain = is_narrow && kRows < 64 ? fewer : 2 * fewer;
    offer(plain, load);
    offer(plain, load / 2);
    offer(3 * fewer - plain, load);
  }

  const LinearArguments& a_;
  DeviceFacts device_;
  std::vector<Shape> all_;
};

class QuantizedLinear : public Kernel {
 public:
  explicit QuantizedLinear(const Request& request) {
    const InfiniOpsValue* values = request.call.values;
    const View input = View::Of(values[kInput]);
    const DeviceFacts device = DeviceFacts::Of(request.call.device_id);
    LinearArguments& a = arguments_;
    Read(values, input);
    const Shapes shapes(a, input.float_type(), device);
    alternatives_ = shapes.Alternatives();
    const Shape shape = shapes.Named(request.variant);
    a.splits = shape.splits, a.stages = shape.stages;
    a.prefetched_bytes = shape.prefetched_bytes, box_rows_ = shape.box_rows;
    product_ =
        Launcher(shape.symbol, shape.splits * shapes.Tiles(shape.columns),
                 shape.threads, shape.teams, {shape.shared_bytes, 1, true});
    if (IsTensor(values[kOrder])) {
      gathering_ = {nullptr,
                    nullptr,
                    a.input_step,
                    Indices::Of(values[kOrder]),
                    a.weight.depth / 8,
                    a.rows};
      a.input_step = 2 * a.weight.depth;
      gather_ = Launcher(Symbol(GatherKernel),
                         CeilDiv(gathered_bytes(), 16 * kSmallThreads),
                         kSmallThreads, 1, kStartsEarly);
    }
    if (shape.splits == 1) return;
    join_ = Launcher(
        Symbol(input.float_type() == FloatType::kFloat16
                   ? JoinKernel<Half>
                   : JoinKernel<Bfloat16>),
        CeilDiv(a.rows, kSmallRows) * CeilDiv(a.weight.width, kSmallThreads),
        kSmallThreads, 1, kStartsEarly);
  }

  const Variants& Alternatives() const { return alternatives_; }

  uint64_t WorkspaceBytes() const override {
    const LinearArguments& a = arguments_;
    return gathered_bytes() +
           (a.splits > 1) * sizeof(float) * a.splits * a.rows * a.weight.width;
  }

  void Run(const InfiniOpsCall& call) const override {
    LinearArguments a = arguments_;
    a.weight.Take(call.values, kRoles);
    a.input = DataOf(call.values[kInput]), a.out = DataOf(call.values[kOut]);
    a.bias = DataOrNull(call.values[kBias]);
    char* workspace = static_cast<char*>(call.workspace);
    a.parts = reinterpret_cast<float*>(workspace + gathered_bytes());
    if (gathered_bytes() > 0) {
      GatherArguments gathering = gathering_;
      gathering.order.data = DataOf(call.values[kOrder]);
      gathering.input = std::exchange(a.input, workspace);
      gathering.gathered = reinterpret_cast<uint4*>(workspace);
      gather_(&gathering, call.stream);
    }
    if (box_rows_ > 0) {
      const QuantizedMatrix& w = a.weight;
      Describe(a.code_boxes, w.codes.data, w.row_bytes(), w.width,
               w.codes.steps[1], kBoxedColumns);
      Describe(a.input_boxes, a.input, 2 * w.depth, a.rows, a.input_step,
               box_rows_);
    }
    product_(&a, call.stream);
    join_(&a, call.stream);
  }

 private:
  void Read(const InfiniOpsValue* values, const View& input) {
    const View out = View::Of(values[kOut]);
    LinearArguments& a = arguments_;
    a.weight = QuantizedMatrix(values, kRoles);
    if (input.elements() == 0 || input.elements() / a.weight.depth > kMaxRows)
      Decline("takes from 1 to 256 rows");
    const auto input_stride = input.FlatStride(input.rank() - 1),
               out_stride = out.FlatStride(out.rank() - 1);
    if (!input_stride || !out_stride)
      Decline("the leading dimensions must flatten");
    if (!input.HasPackedRows())
      Decline("the factors must be dense and aligned along their rows");
    a.rows = input.elements() / a.weight.depth;
    a.bands = int(CeilDiv(a.rows, kBandRows));
    a.input_step = 2 * *input_stride;
    a.out_steps[0] = 2 * *out_stride, a.out_steps[1] = out.step(out.rank() - 1);
    if (IsTensor(values[kBias])) a.bias_step = View::Of(values[kBias]).step(0);
  }

  static void Describe(CUtensorMap& boxes, const char* data, uint64_t bytes,
                       uint64_t rows, uint64_t step, int box_rows) {
    if (rows == 1) step = bytes;
    if (!DescribeBoxes(boxes, const_cast<char*>(data), {bytes / 2, rows, 1, 1},
                       {step, step, step}, box_rows))
      throw Error(INFINI_OPS_FAILED, "the driver could not describe a factor");
  }

  int64_t gathered_bytes() const {
    return int64_t{16} * gathering_.rows * gathering_.packs;
  }

  LinearArguments arguments_{};
  GatherArguments gathering_{};
  int box_rows_;
  Variants alternatives_;
  Launcher gather_, product_, join_;
};

KernelPtr PrepareLinear(const Request& request) {
  return std::make_unique<QuantizedLinear>(request);
}

Variants LinearVariants(const Request& request) {
  return QuantizedLinear(request).Alternatives();
}

const Serves kLinearEntries{{kOperator}, PrepareLinear, LinearVariants};

}  // namespace
}  // namespace infini_ops
