// The CUDA driver, loaded at run time so that the library opens without one.

#ifndef INFINI_OPS_NVIDIA_DRIVER_H_
#define INFINI_OPS_NVIDIA_DRIVER_H_

#include <cuda.h>

#include <cstdint>

#include "infini_ops_abi.h"

namespace infini_ops {

// Throws if `library` lacks the symbol.
void* FindSymbol(void* library, const char* name);

// Torch's context on that device. Retained for the life of the process, which
// keeps the code that captured graphs refer to loaded.
CUcontext PrimaryContext(int device_id);

// Unlike `cudaSetDevice`, going back creates no context on the other device.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  bool pushed_ = false;
};

// Lets this thread load code and create handles while a graph is captured.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope();
  ~RelaxedCaptureScope();
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

struct DeviceFacts {
  int multiprocessors;
  int capability;  // 90 for 9.0.

  static DeviceFacts Of(int device_id);

  bool has_clusters() const { return capability >= 90; }
};

void ZeroWord(void* address, void* stream);

struct LaunchOptions {
  int shared_bytes = 0;
  int cluster_blocks = 1;
  // From Hopper on, it may start once the stream's previous kernel has called
  // `LetNextKernelStart`. So it must call `WaitForPreviousKernel` before it
  // touches memory.
  bool starts_early = false;
};

inline constexpr LaunchOptions kStartsEarly{0, 1, true};

// A `__global__` function with one parameter, resolved once: the runtime's own
// launch looks it up on every call.
class Launcher {
 public:
  Launcher() = default;
  Launcher(const void* symbol, int64_t blocks, int threads_x, int threads_y = 1,
           LaunchOptions options = {});

  void operator()(void* parameter, void* stream) const;

 private:
  CUfunction function_ = nullptr;
  unsigned blocks_ = 0;
  unsigned threads_x_ = 0;
  unsigned threads_y_ = 0;
  LaunchOptions options_;
};

// A cubin that was compiled at run time. Never unloaded.
class Program {
 public:
  // Declines unless the driver reports the sizes that `program` lists. The
  // caller has confirmed how many there are.
  explicit Program(const InfiniOpsProgram& program);

  void Launch(const uint32_t* grid, void** parameters, void* stream) const;

 private:
  CUcontext context_;
  CUfunction function_ = nullptr;
  unsigned threads_;
  unsigned shared_bytes_;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_DRIVER_H_
