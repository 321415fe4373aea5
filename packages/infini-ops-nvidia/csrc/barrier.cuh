// Barriers in shared memory, which some threads arrive at and others wait for.

#ifndef INFINI_OPS_NVIDIA_BARRIER_CUH_
#define INFINI_OPS_NVIDIA_BARRIER_CUH_

#include "row_copy.cuh"

namespace infini_ops {

class Barrier {
 public:
  __device__ void Expect(int arrivals) {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(SharedAddress(this)),
        "r"(arrivals)
        : "memory");
  }

  __device__ void Arrive() {
    asm volatile(
        "mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(SharedAddress(this))
        : "memory");
  }

  // The phase also waits for that many bytes from Hopper's copy engine.
  __device__ void ArriveExpecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(
                     SharedAddress(this)),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's copies so far have landed.
  __device__ void ArriveAfterCopies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(
                     SharedAddress(this))
                 : "memory");
  }

  // Until it has completed `phase`, counted from 0. Phase -1 is complete at
  // once.
  __device__ void Wait(int phase) {
#define INFINI_OPS_WAIT(kind)                                   \
  asm volatile("{.reg .pred done;\nretry: mbarrier." kind       \
               "_wait.parity.shared::cta.b64 done, [%0], %1;\n" \
               "@!done bra retry;}" ::"r"(SharedAddress(this)), \
               "r"(phase & 1)                                   \
               : "memory")
#if __CUDA_ARCH__ >= 900
    INFINI_OPS_WAIT("try");
#else
    INFINI_OPS_WAIT("test");
#endif
#undef INFINI_OPS_WAIT
  }

 private:
  uint64_t state_;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_BARRIER_CUH_
