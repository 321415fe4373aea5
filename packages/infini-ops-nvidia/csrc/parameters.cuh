// What a short kernel can do with its parameter before the last kernel ends.

#ifndef INFINI_OPS_NVIDIA_PARAMETERS_CUH_
#define INFINI_OPS_NVIDIA_PARAMETERS_CUH_

#include <cstdint>

namespace infini_ops {

// Brings each line of it into the constant cache. The branch, which does
// nothing, also keeps the assembler from moving earlier work below a wait.
template <typename Arguments>
__device__ void Touch(const Arguments& a) {
  const auto* words = reinterpret_cast<const uint32_t*>(&a);
  uint32_t mixed = words[sizeof(a) / 4 - 1];
#pragma unroll
  for (int i = 0; i < sizeof(a) / 4; i += 16) mixed ^= words[i];
  if (mixed == 0x9E3779B9) asm volatile("nanosleep.u32 0;");
}

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_PARAMETERS_CUH_
