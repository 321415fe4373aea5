// A few neighbouring elements, moved with one instruction where possible.

#ifndef INFINI_OPS_PORTABLE_PACK_CUH_
#define INFINI_OPS_PORTABLE_PACK_CUH_

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "platform.h"
#include "view.h"

namespace infini_ops {

template <int kBytes>
using Word =
    std::conditional_t<kBytes == 1, uint8_t,
                       std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;

// Held as whole words: as separate 16-bit values the compiler would unpack each
// load at once, and wait for it before issuing the next.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  using Storage = Word<sizeof(T) * kCount>;
  Storage words[sizeof(T) * kCount / sizeof(Storage)];

  __device__ T Get(int i) const {
    T value;
    memcpy(&value, reinterpret_cast<const char*>(words) + i * sizeof(T),
           sizeof(T));
    return value;
  }

  __device__ void Set(int i, T value) {
    memcpy(reinterpret_cast<char*>(words) + i * sizeof(T), &value, sizeof(T));
  }
};

// The last dimension of a tensor, in packs.
struct Line {
  char* data;
  int64_t step;  // Bytes from one pack to the next.

  static Line Of(const View& view, int pack) {
    return {nullptr, view.step(view.rank() - 1) * pack};
  }

  template <typename P>
  __device__ P& At(int64_t row_offset, int64_t index) const {
    return *reinterpret_cast<P*>(data + row_offset + index * step);
  }
};

// Calls `visit` with a value of the C++ type that `type` names.
template <typename Visitor>
auto VisitFloat(FloatType type, Visitor visit) {
  if (type == FloatType::kFloat16) return visit(Half{});
  if (type == FloatType::kBfloat16) return visit(Bfloat16{});
  return visit(float{});
}

}  // namespace infini_ops

#endif  // INFINI_OPS_PORTABLE_PACK_CUH_
