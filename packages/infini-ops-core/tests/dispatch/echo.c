// Writes to its output what it is told of its first two parameters.

#include "infini_ops_abi.h"

static int32_t run(void* state, const InfiniOpsCall* call) {
  const InfiniOpsDtype dtype = call->values[0].as.tensor->dtype;
  const InfiniOpsValue* list = &call->values[1];
  int64_t* out = call->values[call->count - 1].as.tensor->data;
  *out++ = dtype.code, *out++ = dtype.bits, *out++ = dtype.lanes;
  *out++ = list->kind == INFINI_OPS_VALUE_INTEGER_LIST;
  for (int i = 0; i < list->count; ++i) *out++ = list->as.integers[i];
  return INFINI_OPS_OK;
}

static int32_t prepare(const char* name, int32_t index, const char* variant,
                       const InfiniOpsCall* call, InfiniOpsKernel* kernel) {
  kernel->run = run;
  return INFINI_OPS_OK;
}

const InfiniOpsLibrary* infini_ops_library(void) {
  static const InfiniOpsLibrary library = {sizeof(library),
                                           INFINI_OPS_ABI_VERSION, prepare};
  return &library;
}
