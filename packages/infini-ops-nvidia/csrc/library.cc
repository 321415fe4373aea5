// What the library exports.

#include "boundary.h"
#include "driver.h"

namespace infini_ops {
namespace {

using Operators = Boundary<ContextScope, Device>;

int32_t Prepare(const char* name, int32_t index, const char* variant,
                const InfiniOpsCall* call, InfiniOpsKernel* kernel) {
  int32_t status = INFINI_OPS_OK;
  const int32_t of_scope = Report(call, [&] {
    const RelaxedCaptureScope relaxed;
    status = Operators::Prepare(name, index, variant, call, kernel);
  });
  return of_scope == INFINI_OPS_OK ? status : of_scope;
}

int32_t LoadProgram(const InfiniOpsProgram* program, void** handle) {
  return Report(program, [&] {
    const RelaxedCaptureScope relaxed;
    *handle = new Program(*program);
  });
}

int32_t LaunchProgram(void* handle, const uint32_t* grid, void** parameters,
                      const InfiniOpsCall* call) {
  return Report(call, [&] {
    static_cast<Program*>(handle)->Launch(grid, parameters, call->stream);
  });
}

}  // namespace
}  // namespace infini_ops

const InfiniOpsLibrary* infini_ops_library() {
  static constexpr InfiniOpsLibrary kLibrary{
      sizeof(InfiniOpsLibrary),
      INFINI_OPS_ABI_VERSION,
      infini_ops::Prepare,
      infini_ops::Operators::ListVariants,
      infini_ops::LoadProgram,
      infini_ops::LaunchProgram,
      infini_ops::Operators::ListEntries};
  return &kLibrary;
}

// The toolkit this library was built with, which sets the oldest usable driver.
extern "C" INFINI_OPS_EXPORT int infini_ops_nvidia_cuda_version() {
  return CUDA_VERSION;
}

#define INFINI_OPS_QUOTED(text) #text
#define INFINI_OPS_AS_TEXT(macro) INFINI_OPS_QUOTED(macro)

// What its kernels were compiled to, such as "80_90_ptx".
extern "C" INFINI_OPS_EXPORT const char* infini_ops_nvidia_code() {
  return INFINI_OPS_AS_TEXT(INFINI_OPS_CODE);
}
