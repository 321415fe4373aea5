// `gated_delta_rule`: reads a call, and picks its kernel.

#include <algorithm>
#include <cmath>

#include "recurrent_delta_rule.cuh"

namespace infini_ops {
namespace {

using namespace op::gated_delta_rule;

constexpr RecurrentRoles kRoles{kState, kOut, kCuSeqlens, kStateIndices,
                                kHasInitialState};

// Chunks pay from this many tokens for each sequence.
constexpr int kLongTokens = 8;

template <typename Visitor>
void ForEachTensor(DeltaArguments& a, Visitor visit) {
  visit(a.q, kQ), visit(a.k, kK), visit(a.v, kV), visit(a.out, kOut);
  visit(a.state, kState), visit(a.g, kG), visit(a.beta, kBeta);
  visit(a.a_log, kALog), visit(a.dt_bias, kDtBias);
}

// The first is the plain one.
std::vector<std::pair<std::string, DeltaKernel>> Kernels(
    const Request& request) {
  const InfiniOpsValue* values = request.call.values;
  const DeviceFacts device = DeviceFacts::Of(request.call.device_id);
  const View v = View::Of(values[kV]), state = View::Of(values[kState]);
  const int64_t sequences = RecurrentSequences::Of(values, kRoles, 1).count,
                tokens = v.shape[0] * v.shape[1];
  if (state.shape[2] == 0 || state.shape[2] > kMaxDeltaDepth)
    Decline("takes heads of 1 to 128");
  std::vector<std::pair<std::string, DeltaKernel>> kernels;
  const auto offer = [&](const char* name, DeltaKernel kernel, bool is_plain) {
    kernels.emplace(is_plain ? kernels.begin() : kernels.end(), name, kernel);
  };
  offer("narrow", DeltaByToken(v.float_type(), 1), true);
  if (state.HasPackedRows()) {
    offer("wide", DeltaByToken(v.float_type(), 4),
          sequences * state.shape[1] > device.multiprocessors / 2);
  }
  bool has_chunks =
      v.float_type() == FloatType::kBfloat16 && tokens > sequences;
  for (const int position : {kQ, kK, kV, kOut})
    has_chunks &= View::Of(values[position]).HasPackedRows();
  if (has_chunks)
    offer("chunks", DeltaByChunk(device), tokens >= kLongTokens * sequences);
  return kernels;
}

DeltaKernel NamedKernel(const Request& request) {
  for (const auto& [name, kernel] : Kernels(request)) {
    if (request.variant.empty() || request.variant == name) return kernel;
  }
  Decline("has no variant `" + request.variant + "`");
}

KernelPtr PrepareDeltaRule(const Request& request) {
  const InfiniOpsValue* values = request.call.values;
  const DeltaKernel kernel = NamedKernel(request);
  const Sizes state = View::Of(values[kState]).shape;
  const int64_t strips = CeilDiv(state[3], kernel.columns);
  DeltaArguments planned{};
  ForEachTensor(planned, [&](auto& tensor, int position) {
    tensor = tensor.Of(values[position]);
  });
  planned.sequences = RecurrentSequences::Of(values, kRoles, state[1] * strips);
  planned.strips = strips, planned.heads = state[1];
  planned.group = state[1] / View::Of(values[kQ]).shape[2];
  planned.depth = state[2], planned.width = state[3];
  planned.scale = 1 / std::sqrt(double(state[2]));
  planned.normalizes = values[kUseQkL2norm].as.integer;
  const Launcher launcher(
      kernel.symbol, planned.sequences.count * state[1] * strips, kWarpSize,
      kernel.warps, {kernel.shared_bytes, 1, true});
  return KernelOf([=](const InfiniOpsCall& call) {
    DeltaArguments a = planned;
    ForEachTensor(a, [&](auto& tensor, int position) {
      tensor.data = DataOrNull(call.values[position]);
    });
    a.sequences.Take(call.values, kRoles);
    if (!IsNone(call.values[kScale])) a.scale = NumberOf(call.values[kScale]);
    launcher(&a, call.stream);
  });
}

Variants DeltaRuleVariants(const Request& request) {
  Variants names;
  for (const auto& named : Kernels(request)) names.push_back(named.first);
  return {names.begin() + 1, names.end()};
}

const Serves kDeltaRuleEntries{
    {kOperator}, PrepareDeltaRule, DeltaRuleVariants};

}  // namespace
}  // namespace infini_ops
