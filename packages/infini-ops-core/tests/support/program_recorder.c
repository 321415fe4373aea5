// A library that loads any program, and records each launch in place of
// running it.

#include <stdlib.h>
#include <string.h>

#include "infini_ops_abi.h"

#define MAX_PARAMETERS 128
#define SHARED_BYTES 232448  // An H100's, per block.

typedef struct {
  int32_t count;
  uint32_t bytes[MAX_PARAMETERS];
} Layout;

uint32_t last_grid[3];
int32_t last_count;
uint64_t last_parameters[MAX_PARAMETERS];

static int32_t Prepare(const char* name, int32_t index, const char* variant,
                       const InfiniOpsCall* call, InfiniOpsKernel* kernel) {
  return INFINI_OPS_DECLINED;
}

static int32_t Load(const InfiniOpsProgram* program, void** handle) {
  if (program->shared_bytes > SHARED_BYTES) {
    strcpy(program->message, "it needs too much shared memory");
    return INFINI_OPS_FAILED;
  }
  Layout* layout = *handle = malloc(sizeof(Layout));
  layout->count = program->parameter_count;
  memcpy(layout->bytes, program->parameter_bytes,
         layout->count * sizeof(uint32_t));
  return INFINI_OPS_OK;
}

static int32_t Launch(void* handle, const uint32_t* grid, void** parameters,
                      const InfiniOpsCall* call) {
  const Layout* layout = handle;
  memcpy(last_grid, grid, sizeof(last_grid));
  memset(last_parameters, 0, sizeof(last_parameters));
  last_count = layout->count;
  for (int i = 0; i < layout->count; ++i) {
    memcpy(&last_parameters[i], parameters[i], layout->bytes[i]);
  }
  return INFINI_OPS_OK;
}

const InfiniOpsLibrary* infini_ops_library(void) {
  static const InfiniOpsLibrary library = {
      sizeof(library), INFINI_OPS_ABI_VERSION, Prepare, NULL, Load, Launch};
  return &library;
}
