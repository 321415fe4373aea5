#include "elementwise_kernels.cuh"

namespace infini_ops {
namespace {

struct Identity {
  static constexpr int kInputs = 1;

  template <typename T>
  __device__ static T Apply(const T* x, float) {
    return x[0];
  }
};

ElementwiseKernels MoveKernels(int element_bytes) {
  switch (element_bytes) {
    case 1:
      return Instantiate<Identity, uint8_t, uint8_t>();
    case 2:
      return Instantiate<Identity, uint16_t, uint16_t>();
    case 4:
      return Instantiate<Identity, uint32_t, uint32_t>();
    case 8:
      return Instantiate<Identity, uint64_t, uint64_t>();
  }
  Decline("takes elements of 1, 2, 4 or 8 bytes only");
}

}  // namespace

ElementwiseKernels CopyKernels(const View& out, const View& source) {
  if (SameDtype(out, source)) return MoveKernels(out.element_bytes());
  const FloatType source_type = source.float_type();
  return VisitFloat(out.float_type(), [&](auto to) {
    return VisitFloat(source_type, [](auto from) {
      if constexpr (std::is_same_v<decltype(to), decltype(from)>) {
        return MoveKernels(sizeof(to));
      } else {
        return Instantiate<Identity, decltype(to), decltype(from)>();
      }
    });
  });
}

}  // namespace infini_ops
