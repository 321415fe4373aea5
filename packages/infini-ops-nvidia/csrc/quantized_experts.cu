// `dequantized_experts` for so few routes that they seldom share an expert.
// Each route is a product of one row.

#include <algorithm>
#include <optional>

#include "experts.cuh"
#include "quantized_stream.cuh"

namespace infini_ops {
namespace {

using namespace op::dequantized_experts;

constexpr QuantizedRoles kFirst{kW1,     kW1Scales,    kW1Zeros,    kW1Factor,
                                kFormat, kW1GroupSize, kW1BlockRows},
    kSecond{kW2,     kW2Scales,    kW2Zeros,    kW2Factor,
            kFormat, kW2GroupSize, kW2BlockRows};
constexpr int kFewRoutes = 16, kMaxWarps = 16;

const Knob kLoad{"load", {8, kMaxWarps}};  // Warps for each multiprocessor.

// Without a gate, results are fp32.
struct ExpertArguments {
  Routes routes;
  ExpertGate gate;
  QuantizedMatrix weight;
  QuantizedMatrix::Part bias;
  const char* input;
  char* out;  // Dense, with a row to each route.
  int64_t input_step;
  int width, prefetched_bytes;
  SmallDivisor tiles, routes_per_row;
};

// With pairs, a block has two warps' columns, and otherwise one's.
template <typename C>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1)
    ExpertKernel(const __grid_constant__ ExpertArguments a) {
  using T = typename C::Element;
  extern __shared__ __align__(128) char memory[];
  const QuantizedMatrix& w = a.weight;
  const bool is_second = a.gate.kind == ExpertGate::kNone,
             has_halves = a.gate.has_pairs && !a.gate.is_interleaved;
  const int route = a.tiles.Divide(blockIdx.x),
            tile = a.tiles.Remainder(blockIdx.x);
  const auto row_of = [&](int column) -> int {
    return has_halves ? column / kWarpSize * a.width + tile * kWarpSize +
                            column % kWarpSize
                      : tile * blockDim.x + column;
  };
  // The first lets the second start only once all before it is done.
  if (!is_second) FollowPreviousKernel();
  const int expert = a.routes.ExpertOf(route);
  const bool exists = expert < a.routes.experts;
  if (is_second) {
    if (exists && threadIdx.y == 0 && row_of(threadIdx.x) < w.width)
      w.Prefetch(expert, row_of(threadIdx.x), a.prefetched_bytes);
    FollowPreviousKernel();
  }
  if (!exists) return;
  const char* input = a.input + a.routes_per_row.Divide(route) * a.input_step;
  const QuantizedStream<C, 8> stream(memory, w, {expert, input, 0, 1, 0, 1},
                                     row_of, [] {});
  const int own = threadIdx.x, output = tile * kWarpSize + own;
  if (threadIdx.y > 0 || own >= kWarpSize || output >= a.width) return;
  const auto product = [&](int column) {
    const int row = row_of(column);
    const auto* bias = reinterpret_cast<const T*>(a.bias.At(expert, row));
    return stream.Sum(0, column) * w.Factor(expert, row) +
           (a.bias.data ? float(*bias) : 0);
  };
  const int64_t place = int64_t{route} * a.width + output;
  const float x = product(a.gate.has_pairs && !has_halves ? 2 * own : own);
  if (is_second) {
    reinterpret_cast<float*>(a.out)[place] = x;
  } else if (a.gate.has_pairs) {
    reinterpret_cast<T*>(a.out)[place] = T(Gated<T>(
        a.gate, x, product(has_halves ? kWarpSize + own : 2 * own + 1)));
  } else {
    reinterpret_cast<T*>(a.out)[place] = T(x < 0 ? 0 : x * x);
  }
}

// One launch of it.
class ExpertProduct {
 public:
  ExpertProduct(const Request& request, const Routes& routes, bool is_first)
      : roles_(is_first ? kFirst : kSecond),
        bias_(is_first ? kW1Bias : kW2Bias) {
    const InfiniOpsValue* values = request.call.values;
    const View input = View::Of(values[kHiddenStates]);
    const DeviceFacts device = DeviceFacts::Of(request.call.device_id);
    ExpertArguments& a = arguments_;
    a.weight = QuantizedMatrix(values, roles_);
    a.bias = QuantizedMatrix::Part::Of(values[bias_], 0);
    if (is_first)
      a.gate = ExpertGate::Of(request.call), a.routes_per_row = routes.k;
    a.input_step = is_first ? input.step(0) : 2 * a.weight.depth;
    const int warps = a.gate.has_pairs ? 2 : 1;
    a.width = a.weight.width / warps;
    a.tiles = int(CeilDiv(a.width, kWarpSize));
    const int64_t blocks = int64_t{routes.count} * a.tiles;
    a.prefetched_bytes = a.weight.PrefetchedBytes(blocks * kWarpSize, device);
    const int pieces = CeilDiv(a.weight.depth, kPieceTerms);
    const int each = CeilDiv(blocks, device.multiprocessors),
              wanted = kLoad.Read(request, kMaxWarps) / (warps * each);
    a.weight.VisitCodec(input.float_type(), [&](auto codec) {
      using Stream = QuantizedStream<decltype(codec), 8>;
      const int teams = Stream::TeamsThatFit(warps, wanted, 1, pieces,
                                             device.shared_bytes() / each);
      launcher_ = Launcher(Symbol(ExpertKernel<decltype(codec)>), blocks,
                           warps * kWarpSize, teams,
                           {Stream::Bytes(warps, teams, 1), 1, true});
    });
  }

  int64_t input_step() const { return arguments_.input_step; }

  void Run(const InfiniOpsCall& call, const Routes& routes, const char* input,
           char* out) const {
    ExpertArguments a = arguments_;
    a.routes = routes, a.input = input, a.out = out;
    a.weight.Take(call.values, roles_);
    a.bias.data = DataOrNull(call.values[bias_]);
    launcher_(&a, call.stream);
  }

 private:
  QuantizedRoles roles_;
  int bias_;
  ExpertArguments arguments_{};
  Launcher launcher_;
};

Routes FewRoutes(const InfiniOpsValue* values) {
  const View ids = View::Of(values[kTopkIds]);
  const int64_t experts = values[kW1].as.tensor->shape[0];
  if (experts == 0 || ids.elements() == 0 ||
      ids.elements() > std::max<int64_t>(kFewRoutes, experts))
    Decline("takes from 1 to 16 routes, or as many as there are experts");
  if (!View::Of(values[kHiddenStates]).HasPackedRows())
    Decline("the factors must be dense and aligned along their rows");
  return Routes::Of(ids.shape[0], ids.shape[1], experts, values[kTopkIds],
                    values[kExpertMap]);
}

class QuantizedExperts : public Kernel {
 public:
  explicit QuantizedExperts(const Request& request)
      : routes_(FewRoutes(request.call.values)),
        first_(request, routes_, true),
        second_(request, routes_, false),
        sum_(request.call, routes_, /*is_fused=*/true) {}

  uint64_t WorkspaceBytes() const override {
    return sum_.bytes() + routes_.count * second_.input_step();
  }

  void Run(const InfiniOpsCall& call) const override {
    char *results = static_cast<char*>(call.workspace),
         *inner = results + sum_.bytes();
    const Routes routes = sum_.RoutesOf(call);
    first_.Run(call, routes, DataOf(call.values[kHiddenStates]), inner);
    second_.Run(call, routes, inner, results);
    sum_.Run(call);
  }

 private:
  static_assert(kResidual == op::fused_experts::kResidual,
                "the gate and the sum read `fused_experts`'s parameters");

  Routes routes_;
  ExpertProduct first_, second_;
  ExpertSum sum_;
};

KernelPtr PrepareExperts(const Request& request) {
  return std::make_unique<QuantizedExperts>(request);
}

Variants ExpertVariants(const Request&) { return kLoad.Besides(kMaxWarps); }

const Serves kExpertEntries{{kOperator}, PrepareExperts, ExpertVariants};

}  // namespace
}  // namespace infini_ops
