// A small tensor of floats of any width, as a kernel reads it.

#ifndef INFINI_OPS_NVIDIA_REALS_H_
#define INFINI_OPS_NVIDIA_REALS_H_

#include "kernel.h"
#include "platform.h"
#include "view.h"

namespace infini_ops {

struct Reals {
  char* data;  // Set for each launch; null if the argument is no tensor.
  int64_t row_step, column_step;
  FloatType type;

  // It is broadcast to any matrix.
  static Reals Of(const InfiniOpsValue& value) {
    if (!IsTensor(value)) return {};
    const View view = View::Of(value).BroadcastTo({1, 1});
    return {nullptr, view.step(0), view.step(1), view.float_type()};
  }

#ifdef __CUDACC__
  __device__ float At(int64_t row, int64_t column, float if_absent = 1) const {
    if (data == nullptr) return if_absent;
    const void* address = data + row * row_step + column * column_step;
    if (type == FloatType::kFloat32) return *static_cast<const float*>(address);
    return type == FloatType::kFloat16
               ? float(*static_cast<const Half*>(address))
               : float(*static_cast<const Bfloat16*>(address));
  }
#endif
};

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_REALS_H_
