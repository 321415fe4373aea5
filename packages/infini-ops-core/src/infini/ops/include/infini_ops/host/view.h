// A tensor's layout without its data, and the reshaping done on it at plan
// time.

#ifndef INFINI_OPS_PORTABLE_VIEW_H_
#define INFINI_OPS_PORTABLE_VIEW_H_

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "infini_ops_abi.h"

namespace infini_ops {

using Sizes = std::vector<int64_t>;

enum class FloatType : uint8_t { kFloat32, kFloat16, kBfloat16 };

struct View {
  InfiniOpsDtype dtype;
  Sizes shape;
  Sizes strides;  // In elements.
  int alignment;  // Of the first element, in bytes.

  // Declines tensors whose DLPack device is not `INFINI_OPS_DEVICE_TYPE`.
  static View Of(const InfiniOpsTensor& tensor);
  static View Of(const InfiniOpsValue& value) { return Of(*value.as.tensor); }
  static View Contiguous(InfiniOpsDtype dtype, const Sizes& shape);

  int rank() const { return static_cast<int>(shape.size()); }
  int element_bytes() const { return dtype.bits * dtype.lanes / 8; }
  int64_t elements() const;

  // Declines any other dtype.
  FloatType float_type() const;

  View BroadcastTo(const Sizes& target) const;
  View Narrow(int dim, int64_t start, int64_t length) const;
  View Select(int dim) const;  // Index 0 of `dim`.
  View Unsqueeze(int dim) const;
  View Transposed() const;  // Swaps the last two dimensions.
  View MovedLast(
      int64_t dim) const;  // `dim` may be negative; a 0-d view gains it.
  View InPacksOf(
      int count) const;  // Every `count`-th element of the last dimension.

  int64_t step(int dim) const { return strides[dim] * element_bytes(); }

  // The stride that walks the first `count` dimensions as one, if there is one.
  std::optional<int64_t> FlatStride(int count) const;

  // Whether the last dimension is dense, and is whole aligned packs of `bytes`.
  bool HasPackedRows(int bytes = 16) const;
};

inline bool SameDtype(const View& a, const View& b) {
  return a.dtype.code == b.dtype.code && a.dtype.bits == b.dtype.bits &&
         a.dtype.lanes == b.dtype.lanes;
}

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline constexpr int kMaxOperands = 3;

// One dimension of a loop over several operands at once.
struct Axis {
  int64_t size = 1;
  std::array<int64_t, kMaxOperands> steps{};  // In bytes.
};

// The fewest axes that visit same-shaped `views` together, from the smallest
// step of `views[0]` to its largest. Never empty.
std::vector<Axis> Coalesce(const std::vector<View>& views);

// Whether every position along `axes` keeps `operand` aligned to `bytes`.
bool StaysAligned(const View& view, int operand, const std::vector<Axis>& axes,
                  int bytes);

}  // namespace infini_ops

#endif  // INFINI_OPS_PORTABLE_VIEW_H_
