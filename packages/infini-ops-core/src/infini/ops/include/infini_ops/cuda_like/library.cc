// What the library exports.

#include "boundary.h"
#include "platform.h"

namespace infini_ops {
namespace {

class DeviceScope {
 public:
  explicit DeviceScope(int device_id) : device_id_(device_id) {
    Check(INFINI_OPS_RUNTIME(GetDevice)(&previous_), "read the current device");
    if (previous_ != device_id)
      Check(INFINI_OPS_RUNTIME(SetDevice)(device_id),
            "switch to the tensors' device");
  }
  ~DeviceScope() {
    if (previous_ != device_id_)
      static_cast<void>(INFINI_OPS_RUNTIME(SetDevice)(previous_));
  }
  DeviceScope(const DeviceScope&) = delete;

 private:
  int device_id_, previous_;
};

}  // namespace
}  // namespace infini_ops

const InfiniOpsLibrary* infini_ops_library() {
  return &infini_ops::Boundary<infini_ops::DeviceScope>::kLibrary;
}
