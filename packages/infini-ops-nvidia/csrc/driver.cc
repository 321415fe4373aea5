#include "driver.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <atomic>
#include <limits>
#include <map>
#include <mutex>
#include <string>

#include "kernel.h"

namespace infini_ops {
namespace {

void* OpenDriver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) throw Error(INFINI_OPS_FAILED, dlerror());
  return library;
}

// `cuda.h` renames some functions to a versioned symbol; stringify after that.
#define INFINI_OPS_SYMBOL_NAME(function) #function
#define INFINI_OPS_DRIVER_FUNCTION(member, function)                  \
  decltype(&function) member = reinterpret_cast<decltype(&function)>( \
      FindSymbol(library, INFINI_OPS_SYMBOL_NAME(function)))

struct Driver {
  void* library = OpenDriver();
  INFINI_OPS_DRIVER_FUNCTION(error_string, cuGetErrorString);
  INFINI_OPS_DRIVER_FUNCTION(device, cuDeviceGet);
  INFINI_OPS_DRIVER_FUNCTION(retain_context, cuDevicePrimaryCtxRetain);
  INFINI_OPS_DRIVER_FUNCTION(current_context, cuCtxGetCurrent);
  INFINI_OPS_DRIVER_FUNCTION(push_context, cuCtxPushCurrent);
  INFINI_OPS_DRIVER_FUNCTION(pop_context, cuCtxPopCurrent);
  INFINI_OPS_DRIVER_FUNCTION(exchange_capture_mode,
                             cuThreadExchangeStreamCaptureMode);
  INFINI_OPS_DRIVER_FUNCTION(launch, cuLaunchKernel);
  INFINI_OPS_DRIVER_FUNCTION(launch_with_attributes, cuLaunchKernelEx);
  INFINI_OPS_DRIVER_FUNCTION(set_words, cuMemsetD32Async);
  INFINI_OPS_DRIVER_FUNCTION(describe_boxes, cuTensorMapEncodeTiled);
  INFINI_OPS_DRIVER_FUNCTION(current_device, cuCtxGetDevice);
  INFINI_OPS_DRIVER_FUNCTION(load_library, cuLibraryLoadData);
  INFINI_OPS_DRIVER_FUNCTION(unload_library, cuLibraryUnload);
  INFINI_OPS_DRIVER_FUNCTION(find_kernel, cuLibraryGetKernel);
  INFINI_OPS_DRIVER_FUNCTION(find_function, cuKernelGetFunction);
  INFINI_OPS_DRIVER_FUNCTION(kernel_attribute, cuKernelGetAttribute);
  INFINI_OPS_DRIVER_FUNCTION(set_kernel_attribute, cuKernelSetAttribute);
  INFINI_OPS_DRIVER_FUNCTION(device_attribute, cuDeviceGetAttribute);
  // `cuKernelGetParamInfo` came with CUDA 12.4, so it may be null.
  using ParameterInfo = CUresult (*)(CUkernel, size_t, size_t*, size_t*);
  ParameterInfo parameter_info =
      reinterpret_cast<ParameterInfo>(dlsym(library, "cuKernelGetParamInfo"));
};

const Driver& GetDriver() {
  static const Driver driver;
  return driver;
}

void Check(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  GetDriver().error_string(result, &text);
  throw Error(INFINI_OPS_FAILED, std::string("CUDA could not ") + action +
                                     ": " + (text ? text : "unknown error"));
}

int Attribute(int device_id, CUdevice_attribute attribute) {
  CUdevice device;
  int value;
  Check(GetDriver().device(&device, device_id), "find the device");
  Check(GetDriver().device_attribute(&value, attribute, device),
        "query the device");
  return value;
}

CUdevice CurrentDevice() {
  CUdevice device;
  Check(GetDriver().current_device(&device), "find the current device");
  return device;
}

CUcontext PrimaryContext(CUdevice device) {
  static std::mutex mutex;
  static auto& contexts = *new std::map<CUdevice, CUcontext>;
  std::lock_guard<std::mutex> lock(mutex);
  CUcontext& context = contexts[device];
  if (context == nullptr)
    Check(GetDriver().retain_context(&context, device), "open the device");
  return context;
}

// Scopes, in all threads, that have left another context than the primary one
// current. Nearly always there are none.
std::atomic<int> scopes_away{0};

thread_local bool offers_clusters = true;

void ConfirmParameters(CUkernel kernel, const InfiniOpsProgram& program) {
  const auto info = GetDriver().parameter_info;
  if (info == nullptr) Decline("the driver cannot list a kernel's parameters");
  size_t offset, bytes;
  for (int i = 0; i < program.parameter_count; ++i) {
    if (info(kernel, i, &offset, &bytes) != CUDA_SUCCESS ||
        bytes != program.parameter_bytes[i]) {
      Decline("parameter " + std::to_string(i) + " is not as expected");
    }
  }
}

void RequireAtMost(int limit, int needed, const char* resource) {
  if (needed <= limit) return;
  throw Error(INFINI_OPS_FAILED, "it needs " + std::to_string(needed) + " " +
                                     resource + ", but the device offers " +
                                     std::to_string(limit));
}

void ReserveResources(const Function& function,
                      const InfiniOpsProgram& program) {
  const int most_bytes = Attribute(
      program.device_id, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  const int fixed_bytes =
      function.Attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
  RequireAtMost(function.Attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
                program.threads, "threads in a block");
  RequireAtMost(most_bytes - fixed_bytes, program.shared_bytes,
                "bytes of shared memory");
  function.ReserveSharedMemory(program.shared_bytes);
}

}  // namespace

void* FindSymbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) {
    throw Error(INFINI_OPS_FAILED,
                std::string("the installed CUDA lacks `") + name + "`");
  }
  return symbol;
}

Device::Device(int id) {
  Check(GetDriver().device(&handle, id), "find the device");
  primary = PrimaryContext(handle);
}

ContextScope::ContextScope(const Device& device) {
  const Driver& driver = GetDriver();
  CUcontext current = nullptr;
  Check(driver.current_context(&current), "read the current context");
  if (current == device.primary) return;
  CUdevice in_use;
  // A context that has been destroyed has no device.
  is_away_ = current != nullptr &&
             driver.current_device(&in_use) == CUDA_SUCCESS &&
             in_use == device.handle;
  if (is_away_) {
    ++scopes_away;
    return;
  }
  Check(driver.push_context(device.primary), "switch to the tensors' device");
  pushed_ = true;
}

ContextScope::~ContextScope() {
  CUcontext popped;
  if (pushed_) GetDriver().pop_context(&popped);
  if (is_away_) --scopes_away;
}

Function::Function(CUkernel kernel) : kernel_(kernel) {
  const Driver& driver = GetDriver();
  Check(driver.push_context(PrimaryContext(CurrentDevice())),
        "open the device");
  const CUresult result = driver.find_function(&in_primary_, kernel);
  CUcontext popped;
  driver.pop_context(&popped);
  Check(result, "load the kernel");
}

CUfunction Function::Current() const {
  return scopes_away.load(std::memory_order_relaxed) == 0
             ? in_primary_
             : reinterpret_cast<CUfunction>(kernel_);
}

int Function::Attribute(CUfunction_attribute attribute) const {
  int value;
  Check(
      GetDriver().kernel_attribute(&value, attribute, kernel_, CurrentDevice()),
      "query the kernel");
  return value;
}

void Function::ReserveSharedMemory(int bytes) const {
  Check(GetDriver().set_kernel_attribute(
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes, kernel_,
            CurrentDevice()),
        "reserve shared memory");
}

WithoutClusters::WithoutClusters() { offers_clusters = false; }
WithoutClusters::~WithoutClusters() { offers_clusters = true; }

bool DeviceFacts::has_clusters() const {
  return capability >= 90 && offers_clusters;
}

RelaxedCaptureScope::RelaxedCaptureScope() {
  Check(GetDriver().exchange_capture_mode(&mode_), "set the capture mode");
}

RelaxedCaptureScope::~RelaxedCaptureScope() {
  GetDriver().exchange_capture_mode(&mode_);
}

DeviceFacts DeviceFacts::Of(int device_id) {
  return {
      Attribute(device_id, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      10 * Attribute(device_id, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
          Attribute(device_id, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)};
}

void ZeroWord(void* address, void* stream) {
  Check(GetDriver().set_words(reinterpret_cast<CUdeviceptr>(address), 0, 1,
                              static_cast<CUstream>(stream)),
        "clear a counter");
}

bool DescribeBoxes(CUtensorMap& boxes, void* data, const uint64_t (&sizes)[4],
                   const uint64_t (&outer_steps)[3], uint32_t rows) {
  const uint32_t box[] = {64, rows, 1, 1}, every[] = {1, 1, 1, 1};
  return GetDriver().describe_boxes(
             &boxes, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, data, sizes,
             outer_steps, box, every, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

Launcher::Launcher(const void* symbol, int64_t blocks, int threads_x,
                   int threads_y, LaunchOptions options)
    : blocks_(blocks),
      threads_x_(threads_x),
      threads_y_(threads_y),
      options_(options) {
  if (blocks > std::numeric_limits<int32_t>::max()) {
    Decline("the tensor needs more blocks than one launch can have");
  }
  cudaKernel_t kernel;
  const cudaError_t result = cudaGetKernel(&kernel, symbol);
  if (result != cudaSuccess) {
    cudaGetLastError();
    throw Error(INFINI_OPS_FAILED,
                std::string("CUDA could not load the kernel: ") +
                    cudaGetErrorString(result));
  }
  function_ = Function(kernel);
  // Only code that was compiled for Hopper has the instruction that waits.
  options_.starts_early =
      options.starts_early &&
      function_.Attribute(CU_FUNC_ATTRIBUTE_PTX_VERSION) >= 90;
  if (options.shared_bytes == 0) return;
  // Plans share the function, so its limit only ever rises.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (options.shared_bytes >
      function_.Attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)) {
    function_.ReserveSharedMemory(options.shared_bytes);
  }
}

void Launcher::operator()(void* parameter, void* stream) const {
  if (blocks_ == 0) return;
  if (options_.cluster_blocks <= 1 && !options_.starts_early) {
    return Check(
        GetDriver().launch(function_.Current(), blocks_, 1, 1, threads_x_,
                           threads_y_, 1, options_.shared_bytes,
                           static_cast<CUstream>(stream), &parameter, nullptr),
        "launch the kernel");
  }
  CUlaunchAttribute attributes[2];
  CUlaunchConfig config{blocks_,
                        1,
                        1,
                        threads_x_,
                        threads_y_,
                        1,
                        unsigned(options_.shared_bytes),
                        static_cast<CUstream>(stream),
                        attributes,
                        0};
  if (options_.cluster_blocks > 1) {
    CUlaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    cluster.value.clusterDim = {unsigned(options_.cluster_blocks), 1, 1};
  }
  if (options_.starts_early) {
    CUlaunchAttribute& early = attributes[config.numAttrs++];
    early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    early.value.programmaticStreamSerializationAllowed = 1;
  }
  const CUresult result = GetDriver().launch_with_attributes(
      &config, function_.Current(), &parameter, nullptr);
  if (result == CUDA_ERROR_INVALID_CLUSTER_SIZE) throw ClusterTooLarge();
  Check(result, "launch the kernel");
}

Program::Program(const InfiniOpsProgram& program)
    : device_(program.device_id),
      threads_(program.threads),
      shared_bytes_(program.shared_bytes) {
  const ContextScope scope(device_);
  const Driver& driver = GetDriver();
  CUlibrary library;
  Check(driver.load_library(&library, program.binary, nullptr, nullptr, 0,
                            nullptr, nullptr, 0),
        "load the kernel");
  try {
    CUkernel kernel;
    Check(driver.find_kernel(&kernel, library, program.name),
          "find the kernel");
    function_ = Function(kernel);
    ReserveResources(function_, program);
    ConfirmParameters(kernel, program);
  } catch (const Error&) {
    driver.unload_library(library);
    throw;
  }
}

void Program::Launch(const uint32_t* grid, void** parameters,
                     void* stream) const {
  const ContextScope scope(device_);
  Check(GetDriver().launch(function_.Current(), grid[0], grid[1], grid[2],
                           threads_, 1, 1, shared_bytes_,
                           static_cast<CUstream>(stream), parameters, nullptr),
        "launch the kernel");
}

}  // namespace infini_ops
