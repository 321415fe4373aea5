// `rms_norm` of dense fp32 matrices. With `MISREADS`, it takes `eps` for a real
// number whatever it is.

#include <math.h>
#include <stdio.h>

#include "infini_ops/operands.h"
#include "infini_ops_abi.h"

static const InfiniOpsTensor* tensor(const InfiniOpsCall* call, int position) {
  return call->values[position].as.tensor;
}

static int32_t run(void* state, const InfiniOpsCall* call) {
  const InfiniOpsValue* given = &call->values[INFINI_OPS_RMS_NORM_EPS];
  const double eps = MISREADS ? given->as.real : infini_ops_number(given);
  const InfiniOpsTensor* input = tensor(call, INFINI_OPS_RMS_NORM_INPUT);
  const float *x = input->data,
              *weight = tensor(call, INFINI_OPS_RMS_NORM_WEIGHT)->data;
  float* out = tensor(call, INFINI_OPS_RMS_NORM_OUT)->data;
  const int64_t width = input->shape[1];
  for (int64_t row = 0; row < input->shape[0]; ++row) {
    double sum = 0;
    for (int64_t i = row * width; i < (row + 1) * width; ++i)
      sum += x[i] * x[i];
    for (int64_t i = row * width; i < (row + 1) * width; ++i)
      out[i] = x[i] / sqrt(sum / width + eps) * weight[i % width];
  }
  return INFINI_OPS_OK;
}

static int is_dense(const InfiniOpsTensor* t, int rank) {
  return t->dtype.code == INFINI_OPS_FLOAT && t->dtype.bits == 32 &&
         t->ndim == rank && t->strides[rank - 1] == 1 &&
         (rank == 1 || t->strides[0] == t->shape[1]);
}

static int32_t prepare(const char* name, int32_t index, const char* variant,
                       const InfiniOpsCall* call, InfiniOpsKernel* kernel) {
  kernel->run = run;
  snprintf(call->message, INFINI_OPS_MESSAGE_BYTES, "takes dense fp32");
  return is_dense(tensor(call, INFINI_OPS_RMS_NORM_INPUT), 2) &&
                 is_dense(tensor(call, INFINI_OPS_RMS_NORM_WEIGHT), 1) &&
                 is_dense(tensor(call, INFINI_OPS_RMS_NORM_OUT), 2)
             ? INFINI_OPS_OK
             : INFINI_OPS_DECLINED;
}

static const InfiniOpsEntry* list_entries(int32_t position) {
  static const InfiniOpsEntry entry = {INFINI_OPS_RMS_NORM_OPERATOR, 21, 1};
  return position == 0 ? &entry : NULL;
}

const InfiniOpsLibrary* infini_ops_library(void) {
  static const InfiniOpsLibrary library = {.size = sizeof(library),
                                           .version = INFINI_OPS_ABI_VERSION,
                                           .prepare = prepare,
                                           .list_entries = list_entries};
  return &library;
}
