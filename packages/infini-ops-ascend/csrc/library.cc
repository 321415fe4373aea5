// What the library exports.

#include "boundary.h"
#include "cann.h"

const InfiniOpsLibrary* infini_ops_library() {
  return &infini_ops::Boundary<infini_ops::ascend::DeviceScope>::kLibrary;
}
