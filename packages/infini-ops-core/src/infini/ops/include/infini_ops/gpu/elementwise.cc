#include "elementwise.h"

#include <cstring>
#include <utility>

namespace infini_ops {
namespace {

// Narrower than this, most of a tile's threads would idle.
constexpr int64_t kMinTiledSize = 16;

bool IsVectorizable(const View& view, int operand, std::vector<Axis> axes,
                    int along, int pack_size) {
  if (axes[along].steps[operand] != view.element_bytes()) return false;
  axes.erase(axes.begin() + along);
  return StaysAligned(view, operand, axes, pack_size * view.element_bytes());
}

// The axis along which an input is contiguous while the output is not, or 0.
int FindTransposedAxis(const std::vector<View>& views,
                       const std::vector<Axis>& axes) {
  if (axes[0].size < kMinTiledSize) return 0;
  for (size_t i = 1; i < views.size(); ++i) {
    const int bytes = views[i].element_bytes();
    if (axes[0].steps[i] <= bytes) continue;
    for (size_t axis = 1; axis < axes.size(); ++axis) {
      if (axes[axis].steps[i] == bytes && axes[axis].size >= kMinTiledSize) {
        return static_cast<int>(axis);
      }
    }
  }
  return 0;
}

Axis Grouped(Axis axis, int group) {
  axis.size = CeilDiv(axis.size, group);
  for (int64_t& step : axis.steps) step *= group;
  return axis;
}

template <typename T>
uint64_t Widen(T value) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(value));
  return bits;
}

}  // namespace

Elementwise::Elementwise(const ElementwiseKernels& kernels,
                         std::vector<View> views) {
  for (size_t i = 0; i < views.size(); ++i) {
    views[i] = views[i].BroadcastTo(views[0].shape);
    const InfiniOpsDtype dtype = views[i].dtype;
    arguments_.operands[i].type = dtype.code == INFINI_OPS_BFLOAT
                                      ? FloatType::kBfloat16
                                  : dtype.bits == 16 ? FloatType::kFloat16
                                                     : FloatType::kFloat32;
  }
  std::vector<Axis> axes = Coalesce(views);
  const int transposed = kernels.tiled[0] ? FindTransposedAxis(views, axes) : 0;
  if (transposed > 0) std::swap(axes[1], axes[transposed]);
  for (size_t i = kMaxAxes; i < axes.size(); ++i) {
    host_axes_.push_back(axes[i]);
    launches_ *= axes[i].size;
  }
  if (transposed > 0) {
    PlanTiled(kernels, views, std::move(axes));
  } else {
    PlanLinear(kernels, views, std::move(axes));
  }
}

void Elementwise::PlanLinear(const ElementwiseKernels& kernels,
                             const std::vector<View>& views,
                             std::vector<Axis> axes) {
  for (size_t i = 0; i < views.size(); ++i) {
    Operand& operand = arguments_.operands[i];
    operand.step = axes[0].steps[i];
    operand.vectorized =
        IsVectorizable(views[i], i, axes, 0, kernels.pack_size);
  }
  const bool packed = arguments_.operands[0].vectorized;
  arguments_.x_size = axes[0].size;
  axes[0] = Grouped(axes[0], packed ? kernels.pack_size : 1);
  axes.resize(axes.size() - host_axes_.size());
  arguments_.walk = Walk::Over(axes);
  const int per_block = kElementwiseThreads * kernels.packs_per_thread[packed];
  launcher_ = Launcher(kernels.linear[packed],
                       CeilDiv(arguments_.walk.count, per_block),
                       kElementwiseThreads, 1, kStartsEarly);
}

void Elementwise::PlanTiled(const ElementwiseKernels& kernels,
                            const std::vector<View>& views,
                            std::vector<Axis> axes) {
  for (size_t i = 0; i < views.size(); ++i) {
    Operand& operand = arguments_.operands[i];
    operand.across = i > 0 && axes[0].steps[i] != 0 &&
                     axes[1].steps[i] == views[i].element_bytes();
    operand.step = axes[operand.across].steps[i];
    operand.vectorized =
        IsVectorizable(views[i], i, axes, operand.across, kernels.pack_size);
    arguments_.line_steps[i] = axes[!operand.across].steps[i];
  }
  arguments_.x_size = axes[0].size;
  arguments_.y_size = axes[1].size;
  const bool packed = arguments_.operands[0].vectorized;
  axes[0] = Grouped(axes[0], kernels.tile_sizes[packed]);
  axes[1] = Grouped(axes[1], kernels.tile_sizes[packed]);
  // With the shorter side walked first, the blocks in flight cover long runs of
  // both the input and the output.
  arguments_.x_axis = axes[0].size > axes[1].size;
  if (arguments_.x_axis == 1) std::swap(axes[0], axes[1]);
  axes.resize(axes.size() - host_axes_.size());
  arguments_.walk = Walk::Over(axes);
  launcher_ = Launcher(kernels.tiled[packed], arguments_.walk.count,
                       kElementwiseThreads, 1, kStartsEarly);
}

void Elementwise::Run(const Pointers& data, void* stream, uint64_t constant,
                      float alpha) const {
  ElementwiseArguments arguments = arguments_;
  arguments.constant = constant;
  arguments.alpha = alpha;
  for (int64_t launch = 0; launch < launches_; ++launch) {
    for (int i = 0; i < kMaxOperands; ++i) {
      char* pointer = data[i];
      int64_t rest = launch;
      for (const Axis& axis : host_axes_) {
        pointer += rest % axis.size * axis.steps[i];
        rest /= axis.size;
      }
      arguments.operands[i].data = pointer;
    }
    launcher_(&arguments, stream);
  }
}

uint64_t BitsOf(float value, FloatType type) {
  if (type == FloatType::kFloat16) return Widen(Half(value));
  if (type == FloatType::kBfloat16) return Widen(Bfloat16(value));
  return Widen(value);
}

}  // namespace infini_ops
