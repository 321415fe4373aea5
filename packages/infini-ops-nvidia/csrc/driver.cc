#include "driver.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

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
  INFINI_OPS_DRIVER_FUNCTION(load_module, cuModuleLoadData);
  INFINI_OPS_DRIVER_FUNCTION(unload_module, cuModuleUnload);
  INFINI_OPS_DRIVER_FUNCTION(find_function, cuModuleGetFunction);
  INFINI_OPS_DRIVER_FUNCTION(function_attribute, cuFuncGetAttribute);
  INFINI_OPS_DRIVER_FUNCTION(set_function_attribute, cuFuncSetAttribute);
  INFINI_OPS_DRIVER_FUNCTION(device_attribute, cuDeviceGetAttribute);
  // `cuFuncGetParamInfo` came with CUDA 12.4, so it may be null.
  using ParameterInfo = CUresult (*)(CUfunction, size_t, size_t*, size_t*);
  ParameterInfo parameter_info =
      reinterpret_cast<ParameterInfo>(dlsym(library, "cuFuncGetParamInfo"));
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

int Attribute(CUfunction function, CUfunction_attribute attribute) {
  int value;
  Check(GetDriver().function_attribute(&value, attribute, function),
        "query the kernel");
  return value;
}

void ReserveSharedMemory(CUfunction function, int bytes) {
  Check(GetDriver().set_function_attribute(
            function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes),
        "reserve shared memory");
}

void ConfirmParameters(CUfunction function, const InfiniOpsProgram& program) {
  const auto info = GetDriver().parameter_info;
  if (info == nullptr) Decline("the driver cannot list a kernel's parameters");
  size_t offset, bytes;
  for (int i = 0; i < program.parameter_count; ++i) {
    if (info(function, i, &offset, &bytes) != CUDA_SUCCESS ||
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

void ReserveResources(CUfunction function, const InfiniOpsProgram& program) {
  const int most_bytes = Attribute(
      program.device_id, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  const int fixed_bytes =
      Attribute(function, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
  RequireAtMost(Attribute(function, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
                program.threads, "threads in a block");
  RequireAtMost(most_bytes - fixed_bytes, program.shared_bytes,
                "bytes of shared memory");
  ReserveSharedMemory(function, program.shared_bytes);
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

CUcontext PrimaryContext(int device_id) {
  static std::mutex mutex;
  static auto& contexts = *new std::map<int, CUcontext>;
  std::lock_guard<std::mutex> lock(mutex);
  CUcontext& context = contexts[device_id];
  if (context == nullptr) {
    CUdevice device;
    Check(GetDriver().device(&device, device_id), "find the device");
    Check(GetDriver().retain_context(&context, device), "open the device");
  }
  return context;
}

ContextScope::ContextScope(CUcontext context) {
  const Driver& driver = GetDriver();
  CUcontext current = nullptr;
  Check(driver.current_context(&current), "read the current context");
  if (current == context) return;
  Check(driver.push_context(context), "switch to the tensors' device");
  pushed_ = true;
}

ContextScope::~ContextScope() {
  CUcontext popped;
  if (pushed_) GetDriver().pop_context(&popped);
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

Launcher::Launcher(const void* symbol, int64_t blocks, int threads_x,
                   int threads_y, LaunchOptions options)
    : blocks_(blocks),
      threads_x_(threads_x),
      threads_y_(threads_y),
      options_(options) {
  if (blocks > std::numeric_limits<int32_t>::max()) {
    Decline("the tensor needs more blocks than one launch can have");
  }
  const cudaError_t result = cudaGetFuncBySymbol(&function_, symbol);
  if (result != cudaSuccess) {
    cudaGetLastError();
    throw Error(INFINI_OPS_FAILED,
                std::string("CUDA could not load the kernel: ") +
                    cudaGetErrorString(result));
  }
  // Only code that was compiled for Hopper has the instruction that waits.
  options_.starts_early =
      options.starts_early &&
      Attribute(function_, CU_FUNC_ATTRIBUTE_PTX_VERSION) >= 90;
  // Plans share the function, so only sizes past the default limit may set it.
  if (options.shared_bytes > 48 << 10)
    ReserveSharedMemory(function_, options.shared_bytes);
}

void Launcher::operator()(void* parameter, void* stream) const {
  if (blocks_ == 0) return;
  if (options_.cluster_blocks <= 1 && !options_.starts_early) {
    return Check(
        GetDriver().launch(function_, blocks_, 1, 1, threads_x_, threads_y_, 1,
                           options_.shared_bytes, static_cast<CUstream>(stream),
                           &parameter, nullptr),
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
  Check(GetDriver().launch_with_attributes(&config, function_, &parameter,
                                           nullptr),
        "launch the kernel");
}

Program::Program(const InfiniOpsProgram& program)
    : context_(PrimaryContext(program.device_id)),
      threads_(program.threads),
      shared_bytes_(program.shared_bytes) {
  const ContextScope scope(context_);
  const Driver& driver = GetDriver();
  CUmodule module;
  Check(driver.load_module(&module, program.binary), "load the kernel");
  try {
    Check(driver.find_function(&function_, module, program.name),
          "find the kernel");
    ReserveResources(function_, program);
    ConfirmParameters(function_, program);
  } catch (const Error&) {
    driver.unload_module(module);
    throw;
  }
}

void Program::Launch(const uint32_t* grid, void** parameters,
                     void* stream) const {
  const ContextScope scope(context_);
  Check(GetDriver().launch(function_, grid[0], grid[1], grid[2], threads_, 1, 1,
                           shared_bytes_, static_cast<CUstream>(stream),
                           parameters, nullptr),
        "launch the kernel");
}

}  // namespace infini_ops
