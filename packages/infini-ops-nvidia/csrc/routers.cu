// The three routers. A block takes a token, and a thread an expert, whose rank
// is the count of those that beat it.

#include "driver.h"
#include "kernel.h"
#include "pack.cuh"
#include "row_team.cuh"

namespace infini_ops {
namespace {

enum class Scoring : int { kNone, kSoftmax, kSigmoid };

// `[tokens, k or experts]`, or along the last of those alone.
struct Table {
  char* data;
  int64_t row_step, column_step;
  InfiniOpsDtype dtype;

  static Table Of(const InfiniOpsValue& value) {
    if (!IsTensor(value)) return {};
    const View view = View::Of(value);
    return {nullptr, view.rank() == 2 ? view.step(0) : 0,
            view.step(view.rank() - 1), view.dtype};
  }

  template <typename T>
  __device__ T& At(int row, int column) const {
    return *reinterpret_cast<T*>(data + row * row_step + column * column_step);
  }

  __device__ float Real(int column) const {
    if (data == nullptr) return 0;
    return dtype.bits == 32                 ? At<float>(0, column)
           : dtype.code == INFINI_OPS_FLOAT ? float(At<Half>(0, column))
                                            : float(At<Bfloat16>(0, column));
  }
};

enum Role { kLogits, kChoiceBias, kPadding, kWeights, kIds, kSources, kRoles };

struct RouterArguments {
  Table tables[kRoles];
  int experts, count, group_size,
      kept_groups;  // `group_size` is 0 with no groups.
  Scoring scoring;
  bool renormalizes;
  float factor;
};

struct Maximum {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Ties go to the lower index. No key is NaN.
__device__ int RankAmong(const float* keys, int begin, int end, int own) {
  const float key = keys[own];
  int rank = 0;
#pragma unroll 16
  for (int i = begin; i < end; ++i)
    rank += keys[i] > key || (keys[i] == key && i < own);
  return rank;
}

__device__ float WithoutNan(float key) { return key == key ? key : -INFINITY; }

template <typename T>
__global__ void __launch_bounds__(kMaxThreads)
    RouterKernel(const __grid_constant__ RouterArguments a) {
  __shared__ float keys[kMaxThreads], best[2][kMaxThreads], sums[kMaxThreads];
  const Table* tables = a.tables;
  const int token = blockIdx.x, expert = min(int(threadIdx.x), a.experts - 1);
  const bool exists = threadIdx.x < a.experts;
  FollowPreviousKernel();
  const float given = float(tables[kLogits].At<T>(token, expert)),
              bias = tables[kChoiceBias].Real(expert);
  const bool is_padding =
      tables[kPadding].data && tables[kPadding].At<bool>(0, token);
  float score = given;
  if (a.scoring == Scoring::kSoftmax) {
    score = expf(given - ReduceInBlock(given, Maximum{}));
    __syncthreads();
    score /= ReduceInBlock(exists ? score : 0, Sum{});
  } else if (a.scoring == Scoring::kSigmoid) {
    score = 1 / (1 + expf(-given));
  }

  if (a.group_size == 0) {
    score = score == score ? score : 0;
    keys[threadIdx.x] = WithoutNan(score + bias);
  } else {
    score = isfinite(given) ? float(T(score)) : 0;
    const float key = isfinite(given)
                          ? WithoutNan(float(T(score + float(T(bias)))))
                          : -INFINITY;
    const int group = expert / a.group_size, first = group * a.group_size;
    keys[threadIdx.x] = key;
    __syncthreads();
    const int rank = RankAmong(keys, first, first + a.group_size, expert);
    if (exists && rank < 2) best[rank][group] = key;
    __syncthreads();
    if (exists && rank == 0)
      sums[group] =
          WithoutNan(float(T(key + (a.group_size > 1 ? best[1][group] : 0))));
    __syncthreads();
    if (RankAmong(sums, 0, a.experts / a.group_size, group) >= a.kept_groups)
      keys[threadIdx.x] = -INFINITY;
  }
  __syncthreads();
  const int rank = RankAmong(keys, 0, a.experts, expert);
  const bool is_chosen = exists && rank < a.count;
  if (a.renormalizes) {
    const float total = ReduceInBlock(is_chosen ? score : 0, Sum{});
    score /= a.group_size ? total + 1e-20f : total > 0 ? total : 1;
  }
  if (!is_chosen) return;
  tables[kWeights].At<float>(token, rank) = score * a.factor;
  if (tables[kIds].dtype.bits == 64) {
    tables[kIds].At<int64_t>(token, rank) = is_padding ? -1 : expert;
  } else {
    tables[kIds].At<int>(token, rank) = is_padding ? -1 : expert;
  }
  if (tables[kSources].data)
    tables[kSources].At<int>(token, rank) = rank * gridDim.x + token;
}

KernelPtr PrepareRouter(const Request& request) {
  const InfiniOpsValue* values = request.call.values;
  const View logits = View::Of(values[0]);
  if (logits.shape[1] > kMaxThreads) Decline("takes up to 1024 experts");
  RouterArguments arguments{};
  std::array<int, kRoles> positions;
  int renormalize, factor = kAbsent;
  if (request.operator_name == op::topk_softmax::kOperator) {
    using namespace op::topk_softmax;
    positions = {kGatingOutput, kBias,        kIsPadding,
                 kTopkWeights,  kTopkIndices, kTokenExpertIndices};
    renormalize = kRenormalize, arguments.scoring = Scoring::kSoftmax;
  } else if (request.operator_name == op::topk_sigmoid::kOperator) {
    using namespace op::topk_sigmoid;
    positions = {kGatingOutput, kEScoreCorrectionBias, kIsPadding, kTopkWeights,
                 kTopkIds,      kTokenExpertIndices};
    renormalize = kRenormalize, factor = kRoutedScalingFactor;
    arguments.scoring = Scoring::kSigmoid;
  } else {
    using namespace op::grouped_topk;
    positions = {kScores, kBias, kAbsent, kTopkValues, kTopkIndices, kAbsent};
    renormalize = kRenormalize, factor = kRoutedScalingFactor;
    arguments.scoring =
        values[kScoringFunc].as.integer ? Scoring::kSigmoid : Scoring::kNone;
    arguments.group_size = logits.shape[1] / values[kNumExpertGroup].as.integer;
    arguments.kept_groups = values[kTopkGroup].as.integer;
  }
  if (const InfiniOpsValue& bias = values[positions[kChoiceBias]];
      IsTensor(bias))
    View::Of(bias).float_type();  // Declines others.
  for (int i = 0; i < kRoles; ++i) {
    if (positions[i] != kAbsent)
      arguments.tables[i] = Table::Of(values[positions[i]]);
  }
  arguments.experts = logits.shape[1];
  arguments.count = values[positions[kIds]].as.tensor->shape[1];
  arguments.renormalizes = values[renormalize].as.integer != 0;
  const Launcher launcher(
      VisitFloat(
          logits.float_type(),
          [](auto element) { return Symbol(RouterKernel<decltype(element)>); }),
      logits.shape[0],
      RowTeam::Of(std::max(arguments.experts, kWarpSize), kMaxThreads, 1)
          .threads,
      1, kStartsEarly);
  return KernelOf([=](const InfiniOpsCall& call) {
    RouterArguments a = arguments;
    for (int i = 0; i < kRoles; ++i) {
      if (positions[i] != kAbsent)
        a.tables[i].data = DataOrNull(call.values[positions[i]]);
    }
    a.factor = factor == kAbsent ? 1 : NumberOf(call.values[factor]);
    launcher(&a, call.stream);
  });
}

const Serves kRouterEntries{
    {op::topk_softmax::kOperator, op::topk_sigmoid::kOperator,
     op::grouped_topk::kOperator},
    PrepareRouter};

}  // namespace
}  // namespace infini_ops
