#include "driver.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <limits>
#include <map>
#include <mutex>
#include <string>

#include "kernel.h"

namespace infini_ops::nvidia {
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

Launcher::Launcher(const void* symbol, int64_t blocks, int threads_x,
                   int threads_y)
    : blocks_(blocks), threads_x_(threads_x), threads_y_(threads_y) {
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
}

void Launcher::operator()(void* parameter, void* stream) const {
  if (blocks_ == 0) return;
  Check(
      GetDriver().launch(function_, blocks_, 1, 1, threads_x_, threads_y_, 1, 0,
                         static_cast<CUstream>(stream), &parameter, nullptr),
      "launch the kernel");
}

}  // namespace infini_ops::nvidia
