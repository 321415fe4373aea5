// What the library exports.

#include "boundary.h"
#include "operators.h"

const InfiniOpsLibrary* infini_ops_library() {
  return &infini_ops::Boundary<infini_ops::cambricon::DeviceScope>::kLibrary;
}

// Writes three numbers for the CNNL that is loaded, then three for its CNRT.
extern "C" INFINI_OPS_EXPORT void infini_ops_cambricon_versions(int* numbers) {
  cnnlGetLibVersion(&numbers[0], &numbers[1], &numbers[2]);
  cnrtGetLibVersion(&numbers[3], &numbers[4], &numbers[5]);
}
