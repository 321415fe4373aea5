// `acme::softcap` of dense float32 tensors. Slot 8 takes what it declines.

#include <math.h>
#include <stdio.h>

#include "acme_operands.h"
#include "infini_ops_abi.h"

// How many elements it has, or -1 unless it is dense float32.
static int64_t dense_floats(const InfiniOpsValue* value) {
  const InfiniOpsTensor* tensor = value->as.tensor;
  if (tensor->dtype.code != INFINI_OPS_FLOAT || tensor->dtype.bits != 32)
    return -1;
  int64_t count = 1;
  for (int dim = tensor->ndim - 1; dim >= 0; --dim) {
    if (tensor->shape[dim] != 1 && tensor->strides[dim] != count) return -1;
    count *= tensor->shape[dim];
  }
  return count;
}

static int32_t run(void* state, const InfiniOpsCall* call) {
  const InfiniOpsValue* values = call->values;
  const float* x = values[INFINI_OPS_ACME_SOFTCAP_X].as.tensor->data;
  float* out = values[INFINI_OPS_ACME_SOFTCAP_OUT].as.tensor->data;
  const float cap = infini_ops_number(&values[INFINI_OPS_ACME_SOFTCAP_CAP]);
  const int64_t count = dense_floats(&values[INFINI_OPS_ACME_SOFTCAP_X]);
  for (int64_t i = 0; i < count; ++i) out[i] = cap * tanhf(x[i] / cap);
  return INFINI_OPS_OK;
}

// Once for each set of shapes, strides and dtypes.
static int32_t prepare(const char* name, int32_t index, const char* variant,
                       const InfiniOpsCall* call, InfiniOpsKernel* kernel) {
  if (dense_floats(&call->values[INFINI_OPS_ACME_SOFTCAP_X]) < 0 ||
      dense_floats(&call->values[INFINI_OPS_ACME_SOFTCAP_OUT]) < 0) {
    snprintf(call->message, INFINI_OPS_MESSAGE_BYTES, "takes dense float32");
    return INFINI_OPS_DECLINED;
  }
  kernel->run = run;
  return INFINI_OPS_OK;
}

static const InfiniOpsEntry* list_entries(int32_t position) {
  static const InfiniOpsEntry entry = {INFINI_OPS_ACME_SOFTCAP_OPERATOR,
                                       .index = 21, .schema_version = 1};
  return position == 0 ? &entry : NULL;
}

const InfiniOpsLibrary* infini_ops_library(void) {
  static const InfiniOpsLibrary library = {.size = sizeof(library),
                                           .version = INFINI_OPS_ABI_VERSION,
                                           .prepare = prepare,
                                           .list_entries = list_entries};
  return &library;
}
