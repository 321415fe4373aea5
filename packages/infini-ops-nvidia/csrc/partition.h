// Kernels that use clusters, on a stream whose part of the GPU may be too small
// for them. A plan serves every stream, so only the launch can tell.

#ifndef INFINI_OPS_NVIDIA_PARTITION_H_
#define INFINI_OPS_NVIDIA_PARTITION_H_

#include <mutex>
#include <string>

#include "driver.h"
#include "kernel.h"

namespace infini_ops {

// For a kernel of one launch and no workspace.
template <KernelPtr (&kPrepare)(const Request&)>
KernelPtr InAnyPartition(const Request& request) {
  class Fitted : public Kernel {
   public:
    explicit Fitted(const Request& request)
        : name_(request.operator_name),
          variant_(request.variant),
          whole_(kPrepare(request)) {}

    void Run(const InfiniOpsCall& call) const override {
      try {
        whole_->Run(call);
      } catch (const ClusterTooLarge&) {
        std::call_once(prepared_, [&] {
          const RelaxedCaptureScope relaxed;
          const WithoutClusters scope;
          unclustered_ = kPrepare({name_, variant_, call});
        });
        unclustered_->Run(call);
      }
    }

   private:
    std::string name_, variant_;
    KernelPtr whole_;
    mutable std::once_flag prepared_;
    mutable KernelPtr unclustered_;
  };
  return std::make_unique<Fitted>(request);
}

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_PARTITION_H_
