// The CUDA driver, loaded at run time so that the library opens without one.

#ifndef INFINI_OPS_NVIDIA_DRIVER_H_
#define INFINI_OPS_NVIDIA_DRIVER_H_

#include <cuda.h>

#include <cstdint>

#include "infini_ops_abi.h"
#include "kernel.h"
#include "launch_options.h"

namespace infini_ops {

// Throws if `library` lacks the symbol.
void* FindSymbol(void* library, const char* name);

// Its primary context is retained for the life of the process, which keeps the
// code that captured graphs refer to loaded.
struct Device {
  explicit Device(int id);
  CUdevice handle;
  CUcontext primary;
};

// Makes a context of the device current. One that already is, such as a green
// one, stays: torch's streams are then its own. Unlike `cudaSetDevice`, going
// back creates no context on the other device.
class ContextScope {
 public:
  explicit ContextScope(const Device& device);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  bool pushed_ = false, is_away_ = false;
};

// A kernel for any context of one device.
class Function {
 public:
  Function() = default;
  explicit Function(CUkernel kernel);

  // For a launch within a `ContextScope`.
  CUfunction Current() const;

  int Attribute(CUfunction_attribute attribute) const;
  void ReserveSharedMemory(int bytes) const;

 private:
  CUkernel kernel_ = nullptr;
  CUfunction in_primary_ = nullptr;  // Saves the driver a search.
};

// A launch whose clusters are larger than the stream's part of the GPU allows.
struct ClusterTooLarge : Error {
  ClusterTooLarge()
      : Error(INFINI_OPS_FAILED, "the cluster does not fit the partition") {}
};

// While one lives, this thread's `DeviceFacts` offer no clusters.
struct WithoutClusters {
  WithoutClusters();
  ~WithoutClusters();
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

  bool has_clusters() const;
  // The most for one block. Most other GPUs have the least of these.
  int shared_bytes() const {
    return (capability == 90 ? 227 : capability == 80 ? 163 : 99) << 10;
  }
};

void ZeroWord(void* address, void* stream);

// Tells Hopper's copy engine of a tensor of 16-bit elements, innermost size
// first. A box is `rows` of 64, laid out as `CopyRows` does. Elements outside
// the tensor read as zeros. False if the driver cannot describe it.
bool DescribeBoxes(CUtensorMap& boxes, void* data, const uint64_t (&sizes)[4],
                   const uint64_t (&outer_steps)[3], uint32_t rows);

// A `__global__` function with one parameter, resolved once: the runtime's own
// launch looks it up on every call.
class Launcher {
 public:
  Launcher() = default;
  Launcher(const void* symbol, int64_t blocks, int threads_x, int threads_y = 1,
           LaunchOptions options = {});

  void operator()(void* parameter, void* stream) const;

 private:
  Function function_;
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
  Device device_;
  Function function_;
  unsigned threads_;
  unsigned shared_bytes_;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_DRIVER_H_
