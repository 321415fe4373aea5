// `moe_sum`, and the two operators that sort routes by expert.

#include "pack.cuh"
#include "routes.cuh"
#include "row_team.cuh"

namespace infini_ops {
namespace {

constexpr int kSumThreads = 256;
constexpr int kMaxExperts = 4095;

template <typename T, typename In>
__global__ void __launch_bounds__(kSumThreads)
    RouteSumKernel(const __grid_constant__ RouteSumArguments a) {
  constexpr int kInFlight = 8;
  const unsigned pieces = (a.width + kSumThreads - 1) / kSumThreads;
  const int token = blockIdx.x / pieces,
            wanted = blockIdx.x % pieces * kSumThreads + threadIdx.x,
            column = min(wanted, a.width - 1);
  if (a.ends_a_product)
    LetNextKernelStart();  // It can load its weights meanwhile.
  FollowPreviousKernel();
  const char* input =
      a.input + token * a.input_steps[0] + column * a.input_steps[2];
  T residual(0.0f);
  if (a.residual)
    residual =
        *reinterpret_cast<const T*>(a.residual + token * a.residual_steps[0] +
                                    column * a.residual_steps[1]);
  float sum = 0;
  for (int first = 0; first < a.choices; first += kInFlight) {
    // What a route with no expert holds is loaded too, so that nothing waits.
    In values[kInFlight];
    float weights[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int j = min(first + i, a.choices - 1);
      values[i] = *reinterpret_cast<const In*>(input + j * a.input_steps[1]);
      weights[i] = a.weights == nullptr
                       ? 1
                       : *reinterpret_cast<const float*>(
                             a.weights + token * a.weight_steps[0] +
                             j * a.weight_steps[1]);
    }
    const int own = first + threadIdx.x % kInFlight;
    const bool counts =
        own < a.choices && a.routes.ExpertOf(token, own) < a.routes.experts;
    const unsigned counted = __ballot_sync(~0u, counts);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      sum += counted >> i & 1 ? weights[i] * float(values[i]) : 0;
  }
  if (wanted == column)
    *reinterpret_cast<T*>(a.out + token * a.out_steps[0] +
                          column * a.out_steps[1]) = T(sum + float(residual));
}

// A tensor of int32. It has no data if the operator lacks it.
struct Integers {
  char* data;
  int64_t steps[2];
  int size;

  static Integers Of(const InfiniOpsValue& value) {
    if (!IsTensor(value)) return {};
    const View view = View::Of(value);
    if (view.shape[0] > INT32_MAX - kMaxThreads)
      Decline("an output is too long");
    return {nullptr,
            {view.step(0), view.step(view.rank() - 1)},
            int(view.shape[0])};
  }

  __device__ void Set(int row, int value, int column = 0) const {
    if (data)
      *reinterpret_cast<int*>(data + row * steps[0] + column * steps[1]) =
          value;
  }

  __device__ void Fill(int begin, int end, int value) const {
    for (int i = begin + threadIdx.x; i < end; i += blockDim.x) Set(i, value);
  }
};

enum Output {
  kOrder,
  kBlockExperts,
  kTotal,  // Of `moe_align_block_size`.
  kTokens,
  kPlaces,
  kOffsets,
  kScaleOffsets,
  kFirstSizes,
  kSecondSizes,
  kOutputs,
};

struct SortArguments {
  Routes routes;
  Integers outputs[kOutputs];
  int block_size, widths[3];
  bool swaps;
};

struct Starts {
  int padded, scaled;

  __device__ Starts operator()(Starts a, Starts b) const {
    return {a.padded + b.padded, a.scaled + b.scaled};
  }
};

// A block to each expert, and one to the routes with none. Each counts them
// all, and a warp then places its own stretch.
__global__ void __launch_bounds__(kMaxThreads)
    SortKernel(const __grid_constant__ SortArguments a) {
  __shared__ int counts[kMaxExperts + 1], of_warp[kMaxThreads / kWarpSize];
  const Routes& routes = a.routes;
  const int expert = blockIdx.x, warp = threadIdx.x / kWarpSize,
            lane = threadIdx.x % kWarpSize;
  const int share = (routes.count + blockDim.x - 1) / blockDim.x * kWarpSize;
  const int begin = warp * share, end = min(begin + share, routes.count);
  for (int i = threadIdx.x; i <= expert; i += blockDim.x) counts[i] = 0;
  __syncthreads();
  int own = 0;
#pragma unroll 4
  for (int route = begin + lane; route < end; route += kWarpSize) {
    const int found = routes.ExpertOf(route);
    if (found <= expert) atomicAdd(counts + found, 1);
    own += found == expert;
  }
  own = __reduce_add_sync(~0u, own);
  if (lane == 0) of_warp[warp] = own;
  __syncthreads();
  const auto rounded = [](int count, int size) {
    return (count + size - 1) / size * size;
  };
  Starts starts{};
  for (int i = threadIdx.x; i < expert; i += blockDim.x)
    starts = starts(
        starts, {rounded(counts[i], a.block_size), rounded(counts[i], 128)});
  starts = ReduceInBlock(starts, Starts{});

  const Integers* out = a.outputs;
  const bool is_real = expert < routes.experts;
  const int start = starts.padded, count = is_real ? counts[expert] : 0;
  int place = start + __reduce_add_sync(~0u, lane < warp ? of_warp[lane] : 0);
#pragma unroll 4
  for (int first = begin; first < end; first += kWarpSize) {
    const int route = first + lane;
    const bool is_own = route < end && routes.ExpertOf(route) == expert;
    const unsigned owners = __ballot_sync(~0u, is_own);
    const int row = place + __popc(owners & ((1u << lane) - 1));
    place += __popc(owners);
    if (!is_own) continue;
    if (is_real) out[kOrder].Set(row, route);
    out[kTokens].Set(row, route / routes.k);
    out[kPlaces].Set(route, is_real ? row : start);
  }
  const int stop = start + rounded(count, a.block_size);
  out[kOrder].Fill(start + count, is_real ? stop : out[kOrder].size,
                   routes.count);
  if (out[kTotal].data) {
    out[kBlockExperts].Fill(
        start / a.block_size,
        is_real ? stop / a.block_size : out[kBlockExperts].size,
        is_real ? expert : -1);
  }
  if (threadIdx.x != 0) return;
  out[kOffsets].Set(expert, start);
  out[kScaleOffsets].Set(expert, starts.scaled);
  if (!is_real) return out[kTotal].Set(0, start);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    out[kFirstSizes + i].Set(expert, count, a.swaps);
    out[kFirstSizes + i].Set(expert, a.widths[i], !a.swaps);
    out[kFirstSizes + i].Set(expert, a.widths[i + 1], 2);
  }
}

KernelPtr PrepareSort(const Request& request) {
  const InfiniOpsValue* values = request.call.values;
  const InfiniOpsValue none{};
  std::array<int, kOutputs> positions;
  positions.fill(kAbsent);
  SortArguments arguments{};
  int map = kAbsent;
  int64_t experts;
  const int64_t* shape = values[0].as.tensor->shape;
  if (request.operator_name == op::moe_align_block_size::kOperator) {
    using namespace op::moe_align_block_size;
    positions[kOrder] = kSortedTokenIds, positions[kBlockExperts] = kExpertsIds;
    positions[kTotal] = kNumTokensPostPad, map = kExpertMap;
    experts = values[kNumExperts].as.integer;
    arguments.block_size = values[kBlockSize].as.integer;
  } else {
    using namespace op::get_cutlass_moe_mm_data;
    positions[kTokens] = kInputPermutation,
    positions[kPlaces] = kOutputPermutation;
    positions[kOffsets] = kExpertOffsets,
    positions[kScaleOffsets] = kBlockscaleOffsets;
    positions[kFirstSizes] = kProblemSizes1,
    positions[kSecondSizes] = kProblemSizes2;
    experts = values[kNumExperts].as.integer;
    const int n = values[kN].as.integer;
    arguments.block_size = 1;
    arguments.widths[0] = values[kIsGated].as.integer ? 2 * n : n;
    arguments.widths[1] = values[kK].as.integer, arguments.widths[2] = n;
    arguments.swaps =
        shape[0] * shape[1] <= 64 && !IsTensor(values[kBlockscaleOffsets]);
  }
  if (experts > kMaxExperts) Decline("takes up to 4095 experts");
  arguments.routes = Routes::Of(shape[0], shape[1], experts, values[0],
                                map == kAbsent ? none : values[map]);
  for (int i = 0; i < kOutputs; ++i) {
    if (positions[i] != kAbsent)
      arguments.outputs[i] = Integers::Of(values[positions[i]]);
  }
  const Launcher launcher(Symbol(SortKernel), experts + 1,
                          arguments.routes.count <= 1024 ? 128 : kMaxThreads);
  return KernelOf([=](const InfiniOpsCall& call) {
    SortArguments a = arguments;
    a.routes.ids.data = DataOf(call.values[0]);
    if (map != kAbsent) a.routes.map.data = DataOrNull(call.values[map]);
    for (int i = 0; i < kOutputs; ++i) {
      if (positions[i] != kAbsent)
        a.outputs[i].data = DataOrNull(call.values[positions[i]]);
    }
    launcher(&a, call.stream);
  });
}

KernelPtr PrepareSum(const Request& request) {
  using namespace op::moe_sum;
  const InfiniOpsValue* values = request.call.values;
  const View input = View::Of(values[kInput]), out = View::Of(values[kOutput]);
  const RouteSum sum(out.shape[0], out.shape[1], out.float_type(), false);
  const RouteSumArguments arguments{
      Routes::Of(input.shape[0], input.shape[1], INT32_MAX, values[kTopkIds],
                 values[kExpertMap]),
      nullptr,
      nullptr,
      nullptr,
      {input.step(0), input.step(1), input.step(2)},
      {},
      {out.step(0), out.step(1)},
      int(input.shape[1]),
      int(input.shape[2])};
  return KernelOf([=](const InfiniOpsCall& call) {
    RouteSumArguments a = arguments;
    a.routes.ids.data = DataOrNull(call.values[kTopkIds]);
    a.routes.map.data = DataOrNull(call.values[kExpertMap]);
    a.input = DataOf(call.values[kInput]), a.out = DataOf(call.values[kOutput]);
    sum(a, call.stream);
  });
}

const Serves kSortEntries{{op::moe_align_block_size::kOperator,
                           op::get_cutlass_moe_mm_data::kOperator},
                          PrepareSort};
const Serves kSumEntries{{op::moe_sum::kOperator}, PrepareSum};

}  // namespace

RouteSum::RouteSum(int64_t tokens, int64_t width, FloatType type,
                   bool is_wide) {
  if (width > kMaxWidth) Decline("takes rows of up to 2^30");
  const void* symbol = VisitFloat(type, [&](auto element) {
    using T = decltype(element);
    return is_wide ? Symbol(RouteSumKernel<T, float>)
                   : Symbol(RouteSumKernel<T, T>);
  });
  launcher_ = Launcher(symbol, tokens * CeilDiv(width, kSumThreads),
                       kSumThreads, 1, kStartsEarly);
}

}  // namespace infini_ops
