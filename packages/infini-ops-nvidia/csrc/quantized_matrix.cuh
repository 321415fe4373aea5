// A quantised weight as kernels read it, and the `Codec` that suits it.

#ifndef INFINI_OPS_NVIDIA_QUANTIZED_MATRIX_CUH_
#define INFINI_OPS_NVIDIA_QUANTIZED_MATRIX_CUH_

#include <algorithm>

#include "driver.h"
#include "quantized_codes.cuh"
#include "small_divisor.h"

namespace infini_ops {

// Kernels take that many terms at a time.
inline constexpr int kPieceTerms = 128;

// Where an operator has the parts of one.
struct QuantizedRoles {
  int codes, scales, zeros, factor, format, group_size, block_rows;
};

struct QuantizedMatrix {
  // Steps are in bytes: of an expert, a row and a column.
  struct Part {
    const char* data;
    int64_t steps[3];

    // `columns` is 0 for a vector.
    static Part Of(const InfiniOpsValue& value, int columns = 1) {
      Part part{};
      if (!IsTensor(value)) return part;
      const View view = View::Of(value);
      for (int i = 0; i < view.rank(); ++i)
        part.steps[i + 2 + columns - view.rank()] = view.step(i);
      return part;
    }

    __device__ const char* At(int expert, int row) const {
      return data + expert * steps[0] + row * steps[1];
    }
  };

  Part codes, scales, zeros, factor;
  int width, depth;
  SmallDivisor group_size, block_rows;
  Codes kind;
  FloatType scale_type;
  bool has_e4m3_scales;

  QuantizedMatrix() = default;

  QuantizedMatrix(const InfiniOpsValue* values, const QuantizedRoles& at)
      : codes(Part::Of(values[at.codes])),
        scales(Part::Of(values[at.scales])),
        zeros(Part::Of(values[at.zeros])),
        factor(Part::Of(values[at.factor], 0)) {
    const std::string format = values[at.format].as.string;
    kind = format == "e4m3"   ? Codes::kE4m3
           : format == "int8" ? Codes::kInt8
           : format == "int4" ? Codes::kInt4
                              : Codes::kE2m1;
    if (kind == Codes::kE2m1 && format != "e2m1")
      Decline("takes no format `" + format + "`");
    const View view = View::Of(values[at.codes]),
               of_scales = View::Of(values[at.scales]);
    const int64_t rows = view.shape[view.rank() - 2], bytes = view.shape.back();
    if (std::min(rows, bytes) == 0 || std::max(rows, bytes) > kMaxSize)
      Decline("takes sizes from 1 to 2^26");
    if (!view.HasPackedRows())
      Decline("the factors must be dense and aligned along their rows");
    width = rows, depth = bytes * (is_nibbles() ? 2 : 1);
    group_size =
        int(of_scales.shape.back() == 1 ? 2 * kMaxSize
                                        : values[at.group_size].as.integer);
    block_rows = int(std::min(values[at.block_rows].as.integer, rows));
    if (std::max(scales.steps[2], zeros.steps[2]) * of_scales.shape.back() >
        UINT32_MAX)
      Decline("takes rows of scales of up to 4 GiB");
    has_e4m3_scales = of_scales.dtype.code == INFINI_OPS_FLOAT8_E4M3FN;
    scale_type = kind == Codes::kE2m1 ? FloatType{} : of_scales.float_type();
  }

  bool is_nibbles() const {
    return kind == Codes::kInt4 || kind == Codes::kE2m1;
  }

  int row_bytes() const { return depth >> is_nibbles(); }

  void Take(const InfiniOpsValue* values, const QuantizedRoles& at) {
    codes.data = DataOf(values[at.codes]);
    scales.data = DataOf(values[at.scales]);
    zeros.data = DataOrNull(values[at.zeros]);
    factor.data = DataOrNull(values[at.factor]);
  }

  // Of each of that many rows, to keep the memory busy while the kernels before
  // this one end.
  int PrefetchedBytes(int64_t rows, const DeviceFacts& device) const {
    return std::min<int64_t>(row_bytes(), (kPrefetchedCodes >> is_nibbles()) *
                                              device.multiprocessors / rows /
                                              128 * 128);
  }

  __device__ void Prefetch(int expert, int row, int bytes) const {
    if (bytes == 0) return;
    PrefetchToL2(codes.At(expert, row), bytes);
    const char* scale = scales.At(expert, block_rows.Divide(row));
    PrefetchToL2(scale - reinterpret_cast<uint64_t>(scale) % 16, 16);
  }

  __device__ float Factor(int expert, int row) const {
    return factor.data ? *reinterpret_cast<const float*>(factor.At(expert, row))
                       : 1;
  }

  // Calls `visit` with a `Codec` for an input of `type`.
  template <typename Visit>
  void VisitCodec(FloatType type, Visit visit) const {
    if (type == FloatType::kFloat32) Decline("takes 16-bit factors only");
    type == FloatType::kFloat16 ? VisitCodec<Half>(visit)
                                : VisitCodec<Bfloat16>(visit);
  }

 private:
  static constexpr int64_t kMaxSize = 1 << 26;
  static constexpr int64_t kPrefetchedCodes =
      64 << 10;  // For each multiprocessor.

  template <typename T, typename Visit>
  void VisitCodec(Visit visit) const {
    const auto suits = [&](Codes wanted, int group) {
      return kind == wanted && group_size % group == 0;
    };
    if (suits(Codes::kE4m3, 128)) return visit(Codec<T, Codes::kE4m3, 128>());
    if (suits(Codes::kInt8, 128)) return visit(Codec<T, Codes::kInt8, 128>());
    if (suits(Codes::kInt4, 128)) return visit(Codec<T, Codes::kInt4, 128>());
    if (suits(Codes::kInt4, 32)) return visit(Codec<T, Codes::kInt4, 32>());
    if (suits(Codes::kE2m1, 32) && !has_e4m3_scales)
      return visit(Codec<T, Codes::kE2m1, 32>());
    if (suits(Codes::kE2m1, 16) && has_e4m3_scales)
      return visit(Codec<T, Codes::kE2m1, 16>());
    Decline("takes no groups of that size in that format");
  }
};

// Keeps an address in a register, where a loop would work it out anew.
template <typename Address>
__device__ Address Kept(Address address) {
  if constexpr (sizeof(address) == sizeof(uint64_t)) {
    asm volatile("" : "+l"(address));
  } else {
    asm volatile("" : "+r"(address));
  }
  return address;
}

// The scales and zeros that one row has in a piece. They stay as they are
// stored until they are used, so that nothing waits for them before that.
template <typename C>
class ScaleReader {
 public:
  static constexpr int kGroups = kPieceTerms / C::kGroup;

  __device__ ScaleReader(const QuantizedMatrix& w, int expert, int row) {
    const int block = w.block_rows.Divide(min(row, w.width - 1));
    scales_at_ = w.scales.At(expert, block) - w.scales.data;
    zeros_at_ = w.zeros.At(expert, block) - w.zeros.data;
  }

  // For a loop that loads in each turn.
  __device__ void Keep() {
    scales_at_ = Kept(scales_at_), zeros_at_ = Kept(zeros_at_);
  }

  // Past the row's end it repeats the last.
  __device__ void Load(const QuantizedMatrix& w, int first) {
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const uint32_t group =
          w.group_size.Divide(min(first + i * C::kGroup, w.depth - 1));
      scales_[i] = C::LoadScale(
          w.scales.data + scales_at_ + group * uint32_t(w.scales.steps[2]),
          w.scale_type);
      zeros_[i] =
          C::kHasZeros && w.zeros.data
              ? uint8_t(w.zeros.data[zeros_at_ +
                                     group * uint32_t(w.zeros.steps[2])])
              : C::kPlainZero;
    }
  }

  // What the sums of decoded weights are multiplied by.
  __device__ float scale(const QuantizedMatrix& w, int group = 0) const {
    return C::kFoldsScales ? 1 : C::ScaleOf(scales_[group], w.scale_type);
  }
  __device__ uint32_t term(const QuantizedMatrix& w, int group = 0) const {
    return C::Term(C::ScaleOf(scales_[group], w.scale_type), zeros_[group]);
  }

 private:
  int64_t scales_at_, zeros_at_;
  uint32_t scales_[kGroups], zeros_[kGroups];
};

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_QUANTIZED_MATRIX_CUH_
