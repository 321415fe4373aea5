// A backend in plain C: `add` on fp32 vectors, through a workspace.
//
// An `alpha` of `WAIT_ALPHA` makes a call wait for `open_gate`, or for 20 s.

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "infini_ops_abi.h"

#ifndef ABI_VERSION
#define ABI_VERSION INFINI_OPS_ABI_VERSION
#endif

#define WAIT_ALPHA 1000
#define BAD_ALPHA 1001

static atomic_int live, waiting, gate;

int live_kernels(void) { return live; }
int waiting_calls(void) { return waiting; }
void open_gate(int open) { gate = open; }

static int32_t Fail(const InfiniOpsCall* call, int32_t status,
                    const char* why) {
  snprintf(call->message, INFINI_OPS_MESSAGE_BYTES, "%s", why);
  return status;
}

static int32_t Run(void* state, const InfiniOpsCall* call) {
  const InfiniOpsValue* values = call->values;
  const int64_t count = *(int64_t*)state;
  const float alpha = values[2].kind == INFINI_OPS_VALUE_REAL
                          ? values[2].as.real
                          : values[2].as.integer;
  if (alpha == BAD_ALPHA) return Fail(call, INFINI_OPS_BAD_VALUE, "bad alpha");
  if (alpha == WAIT_ALPHA) {
    ++waiting;
    for (int i = 0; i < 20000 && !gate; ++i) usleep(1000);
    --waiting;
    if (!gate) return Fail(call, INFINI_OPS_FAILED, "the gate stayed shut");
  }
  const float* a = values[0].as.tensor->data;
  const float* b = values[1].as.tensor->data;
  float* sums = call->workspace;
  const int64_t a_step = values[0].as.tensor->strides[0];
  const int64_t b_step = values[1].as.tensor->strides[0];
  for (int64_t i = 0; i < count; ++i) {
    sums[i] = a[i * a_step] + alpha * b[i * b_step];
  }
  memcpy(values[3].as.tensor->data, sums, count * sizeof(float));
  return INFINI_OPS_OK;
}

static void Release(void* state) {
  free(state);
  --live;
}

static int32_t Prepare(const char* name, int32_t index, const char* variant,
                       const InfiniOpsCall* call, InfiniOpsKernel* kernel) {
  const int64_t* length = call->values[3].as.tensor->shape;
  for (int i = 0; i < 4; ++i) {
    if (i == 2) continue;
    const InfiniOpsTensor* tensor = call->values[i].as.tensor;
    if (call->values[i].kind != INFINI_OPS_VALUE_TENSOR || tensor->ndim != 1 ||
        tensor->dtype.code != INFINI_OPS_FLOAT || tensor->dtype.bits != 32 ||
        tensor->strides[0] > 1 || tensor->shape[0] != *length) {
      return Fail(call, INFINI_OPS_DECLINED, "takes dense fp32 vectors only");
    }
  }
  kernel->state = memcpy(malloc(sizeof(*length)), length, sizeof(*length));
  kernel->workspace_bytes = *length * sizeof(float);
  kernel->run = Run;
  kernel->release = Release;
  ++live;
  return INFINI_OPS_OK;
}

const InfiniOpsLibrary* infini_ops_library(void) {
  static const InfiniOpsLibrary library = {sizeof(library), ABI_VERSION,
                                           Prepare};
  return &library;
}
