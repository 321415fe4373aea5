#include "view.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "kernel.h"

namespace infini_ops {
namespace {

int AlignmentOf(uint64_t address, int limit) {
  return static_cast<int>(std::gcd<uint64_t, uint64_t>(address, limit));
}

}  // namespace

View View::Of(const InfiniOpsTensor& tensor) {
  if (tensor.device_type != INFINI_OPS_DEVICE_TYPE) {
    Decline("a tensor is not on the device");
  }
  return {tensor.dtype, Sizes(tensor.shape, tensor.shape + tensor.ndim),
          Sizes(tensor.strides, tensor.strides + tensor.ndim),
          AlignmentOf(reinterpret_cast<uintptr_t>(tensor.data),
                      INFINI_OPS_MAX_ALIGNMENT)};
}

View View::Contiguous(InfiniOpsDtype dtype, const Sizes& shape) {
  View view{dtype, shape, Sizes(shape.size(), 1), INFINI_OPS_MAX_ALIGNMENT};
  for (int dim = view.rank() - 2; dim >= 0; --dim) {
    view.strides[dim] = view.strides[dim + 1] * shape[dim + 1];
  }
  return view;
}

int64_t View::elements() const {
  int64_t product = 1;
  for (int64_t size : shape) product *= size;
  return product;
}

FloatType View::float_type() const {
  if (dtype.code == INFINI_OPS_BFLOAT) return FloatType::kBfloat16;
  if (dtype.code == INFINI_OPS_FLOAT && dtype.bits == 16) {
    return FloatType::kFloat16;
  }
  if (dtype.code == INFINI_OPS_FLOAT && dtype.bits == 32) {
    return FloatType::kFloat32;
  }
  Decline("takes float32, float16 and bfloat16 only");
}

View View::BroadcastTo(const Sizes& target) const {
  View view{dtype, target, Sizes(target.size(), 0), alignment};
  const int added = view.rank() - rank();
  for (int dim = 0; dim < rank(); ++dim) {
    if (shape[dim] != 1) view.strides[added + dim] = strides[dim];
  }
  return view;
}

View View::Narrow(int dim, int64_t start, int64_t length) const {
  View view = *this;
  view.shape[dim] = length;
  view.alignment =
      AlignmentOf(start * strides[dim] * element_bytes(), alignment);
  return view;
}

View View::Select(int dim) const {
  View view = *this;
  view.shape.erase(view.shape.begin() + dim);
  view.strides.erase(view.strides.begin() + dim);
  return view;
}

View View::Unsqueeze(int dim) const {
  View view = *this;
  view.shape.insert(view.shape.begin() + dim, 1);
  view.strides.insert(view.strides.begin() + dim, 0);
  return view;
}

View View::Transposed() const {
  View view = *this;
  std::swap(view.shape[rank() - 1], view.shape[rank() - 2]);
  std::swap(view.strides[rank() - 1], view.strides[rank() - 2]);
  return view;
}

View View::MovedLast(int64_t dim) const {
  if (rank() == 0) return Unsqueeze(0);
  if (dim < 0) dim += rank();
  View view = Select(dim);
  view.shape.push_back(shape[dim]);
  view.strides.push_back(strides[dim]);
  return view;
}

View View::InPacksOf(int count) const {
  View view = *this;
  view.shape.back() /= count;
  view.strides.back() *= count;
  return view;
}

std::optional<int64_t> View::FlatStride(int count) const {
  int64_t stride = 0, covered = 1;
  for (int dim = count - 1; dim >= 0; --dim) {
    if (shape[dim] == 1) continue;
    if (covered == 1) stride = strides[dim];
    if (strides[dim] != stride * covered) return std::nullopt;
    covered *= shape[dim];
  }
  return stride;
}

bool View::HasPackedRows(int bytes) const {
  for (int dim = 0; dim + 1 < rank(); ++dim) {
    if (shape[dim] > 1 && step(dim) % bytes != 0) return false;
  }
  return (strides.back() == 1 || shape.back() == 1) && alignment % bytes == 0 &&
         shape.back() * element_bytes() % bytes == 0;
}

std::vector<Axis> Coalesce(const std::vector<View>& views) {
  std::vector<Axis> sorted;
  for (int dim = views[0].rank() - 1; dim >= 0; --dim) {
    Axis axis{views[0].shape[dim]};
    if (axis.size == 1) continue;
    for (size_t i = 0; i < views.size(); ++i) {
      axis.steps[i] = views[i].strides[dim] * views[i].element_bytes();
    }
    sorted.push_back(axis);
  }
  std::stable_sort(
      sorted.begin(), sorted.end(),
      [](const Axis& a, const Axis& b) { return a.steps[0] < b.steps[0]; });

  const auto continues = [](const Axis& inner, const Axis& outer) {
    for (int i = 0; i < kMaxOperands; ++i) {
      if (inner.steps[i] * inner.size != outer.steps[i]) return false;
    }
    return true;
  };
  std::vector<Axis> axes;
  for (const Axis& axis : sorted) {
    if (!axes.empty() && continues(axes.back(), axis)) {
      axes.back().size *= axis.size;
    } else {
      axes.push_back(axis);
    }
  }
  if (axes.empty()) axes.emplace_back();
  return axes;
}

bool StaysAligned(const View& view, int operand, const std::vector<Axis>& axes,
                  int bytes) {
  return view.alignment % bytes == 0 &&
         std::all_of(axes.begin(), axes.end(), [&](const Axis& axis) {
           return axis.steps[operand] % bytes == 0;
         });
}

}  // namespace infini_ops
