// The elementwise engine: any formula over any strides and broadcasting.

#ifndef INFINI_OPS_PORTABLE_ELEMENTWISE_H_
#define INFINI_OPS_PORTABLE_ELEMENTWISE_H_

#include <array>
#include <cstdint>
#include <vector>

#include "platform.h"
#include "view.h"
#include "walk.h"

namespace infini_ops {

// How one operand is reached along the axis it is moved on.
struct Operand {
  char* data;  // Null for the input that is a constant.
  int64_t step;
  FloatType type;   // Read only by kernels for mixed dtypes.
  bool vectorized;  // Whole packs are contiguous and aligned.
  bool across;      // Tile kernel: read along y, then transposed.
};

// Operand 0 is the output.
struct ElementwiseArguments {
  Operand operands[kMaxOperands];
  uint64_t constant;  // Bits of the value an input without data stands for.
  float alpha;
  int32_t x_axis;  // Tile kernel: which axis of `walk` is x.
  int64_t x_size;
  int64_t y_size;
  int64_t line_steps[kMaxOperands];
  Walk walk;
};

inline constexpr int kElementwiseThreads = 256;

// One formula for one set of dtypes. Index 0 moves single elements, and index 1
// packs of `pack_size`.
struct ElementwiseKernels {
  int pack_size;
  const void* linear[2];
  int packs_per_thread[2];
  const void* tiled[2];
  int tile_sizes[2];
};

enum class Formula {
  kAdd,  // `a + alpha * b`
  kMultiply,
  kDivide,
  kDivideTrunc,
  kDivideFloor,
};

// `views` are the output, then the inputs. Both decline unsupported dtypes.
ElementwiseKernels BinaryKernels(Formula formula,
                                 const std::vector<View>& views);
ElementwiseKernels CopyKernels(const View& out, const View& source);

class Elementwise {
 public:
  using Pointers = std::array<char*, kMaxOperands>;

  // `views` are the output, then the inputs that have data, which broadcast to
  // it. If the formula has one input more, that is the constant.
  Elementwise(const ElementwiseKernels& kernels, std::vector<View> views);

  static Elementwise Copy(const View& out, const View& source) {
    return Elementwise(CopyKernels(out, source), {out, source});
  }

  void Run(const Pointers& data, void* stream, uint64_t constant = 0,
           float alpha = 1) const;

 private:
  void PlanLinear(const ElementwiseKernels& kernels,
                  const std::vector<View>& views, std::vector<Axis> axes);
  void PlanTiled(const ElementwiseKernels& kernels,
                 const std::vector<View>& views, std::vector<Axis> axes);

  ElementwiseArguments arguments_{};
  Launcher launcher_;
  std::vector<Axis> host_axes_;  // Those past `kMaxAxes`: a launch per step.
  int64_t launches_ = 1;
};

uint64_t BitsOf(float value, FloatType type);

}  // namespace infini_ops

#endif  // INFINI_OPS_PORTABLE_ELEMENTWISE_H_
