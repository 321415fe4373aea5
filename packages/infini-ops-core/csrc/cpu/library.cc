// What the library exports.

#include "boundary.h"

namespace {

struct NoScope {
  explicit NoScope(int) {}
};

}  // namespace

const InfiniOpsLibrary* infini_ops_library() {
  return &infini_ops::Boundary<NoScope>::kLibrary;
}

// How many of AVX2 and AVX-512 the processor can run. Asked of the portable
// build.
extern "C" INFINI_OPS_EXPORT int infini_ops_cpu_level() {
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
  if (!(HAS("avx2") && HAS("fma") && HAS("f16c"))) return 0;
  return HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl")
             ? 2
             : 1;
#else
  return 0;
#endif
}
