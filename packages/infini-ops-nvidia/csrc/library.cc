// The operator table, and what the library exports.

#include "driver.h"
#include "gpu_operators.h"
#include "partition.h"

namespace infini_ops {

KernelPtr PrepareSoftmax(const Request& request);
KernelPtr PrepareArgmax(const Request& request);
KernelPtr PrepareEmbedding(const Request& request);
KernelPtr PrepareCacheWrite(const Request& request);
KernelPtr PrepareRotary(const Request& request);
KernelPtr PrepareSampling(const Request& request);
KernelPtr PrepareAttention(const Request& request);
KernelPtr PrepareFlatProduct(const Request& request);

Variants SoftmaxVariants(const Request& request);
Variants AttentionVariants(const Request& request);
Variants FlatProductVariants(const Request& request);

namespace {

std::vector<Entry> Entries() {
  std::vector<Entry> entries = PortableEntries(/*product_index=*/1);
  const Entry own[] = {
      {"softmax", InAnyPartition<PrepareSoftmax>, SoftmaxVariants},
      {"scaled_softmax", InAnyPartition<PrepareSoftmax>, SoftmaxVariants},
      {"causal_softmax", InAnyPartition<PrepareSoftmax>, SoftmaxVariants},
      {"argmax", InAnyPartition<PrepareArgmax>},
      {"embedding", PrepareEmbedding},
      {"rotary_embedding", PrepareRotary},
      {"reshape_and_cache_flash", PrepareCacheWrite},
      {"top_k_top_p_sampling_from_logits", InAnyPartition<PrepareSampling>},
      {"scaled_dot_product_attention", PrepareAttention, AttentionVariants},
      {"flash_attn_varlen_func", PrepareAttention, AttentionVariants},
      {"flash_attn_with_kvcache", PrepareAttention, AttentionVariants},
      {"gemm", PrepareFlatProduct, FlatProductVariants},
      {"matmul", PrepareFlatProduct, FlatProductVariants},
      {"mm", PrepareFlatProduct, FlatProductVariants},
      {"addmm", PrepareFlatProduct, FlatProductVariants},
      {"linear", PrepareFlatProduct, FlatProductVariants},
  };
  entries.insert(entries.end(), std::begin(own), std::end(own));
  return entries;
}

using Operators = Boundary<Entries, ContextScope, Device>;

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
      sizeof(InfiniOpsLibrary), INFINI_OPS_ABI_VERSION,
      infini_ops::Prepare,      infini_ops::Operators::ListVariants,
      infini_ops::LoadProgram,  infini_ops::LaunchProgram};
  return &kLibrary;
}

// The toolkit this library was built with, which sets the oldest usable driver.
extern "C" INFINI_OPS_EXPORT int infini_ops_nvidia_cuda_version() {
  return CUDA_VERSION;
}
