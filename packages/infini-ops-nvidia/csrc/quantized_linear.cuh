// What the kernels of `dequantized_linear` share.

#ifndef INFINI_OPS_NVIDIA_QUANTIZED_LINEAR_CUH_
#define INFINI_OPS_NVIDIA_QUANTIZED_LINEAR_CUH_

#include "quantized_matrix.cuh"

namespace infini_ops {

// A block takes a band of the input's rows.
inline constexpr int kBandRows = 64;

// Steps are in bytes.
struct LinearArguments {
  CUtensorMap code_boxes, input_boxes;
  QuantizedMatrix weight;
  const char *input, *bias;
  char* out;
  float* parts;  // `[splits, rows, width]`.
  int64_t input_step, bias_step, out_steps[2];
  int rows, prefetched_bytes, stages;
  SmallDivisor splits, bands;

  template <typename T>
  __device__ void Store(int row, int column, float sum) const {
    sum *= weight.Factor(0, column);
    if (bias)
      sum += float(*reinterpret_cast<const T*>(bias + column * bias_step));
    *reinterpret_cast<T*>(out + row * out_steps[0] + column * out_steps[1]) =
        T(sum);
  }

  __device__ float& Part(int split, int row, int column) const {
    return parts[int64_t{split * rows + row} * weight.width + column];
  }
};

// A block's part of the product.
struct LinearTile {
  int split, first_row, rows, first_column;

  __device__ LinearTile(const LinearArguments& a, int columns) {
    const int place = a.splits.Divide(blockIdx.x);
    split = a.splits.Remainder(blockIdx.x);
    first_row = a.bands.Remainder(place) * kBandRows;
    rows = min(a.rows - first_row, kBandRows);
    first_column = a.bands.Divide(place) * columns;
  }

  template <typename T>
  __device__ void Store(const LinearArguments& a, int row, int column,
                        float sum) const {
    if (a.splits == 1) return a.Store<T>(first_row + row, column, sum);
    a.Part(split, first_row + row, column) = sum;
  }
};

// Hopper's kernel reads boxes of this many rows of the weight, for stages of
// two pieces.
inline constexpr int kBoxedColumns = 128, kStageTerms = 2 * kPieceTerms,
                     kBoxedThreads = 5 * kBoxedColumns, kMaxStages = 4;

struct BoxedKernel {
  const void* symbol;  // Null if there is none for that weight.
  int rows, stage_bytes;
};

BoxedKernel HopperLinearKernel(const QuantizedMatrix& weight, FloatType type,
                               int rows, bool reorders);

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_QUANTIZED_LINEAR_CUH_
