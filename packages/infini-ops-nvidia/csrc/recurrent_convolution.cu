// `causal_conv1d`, a token at a time. A thread holds the latest inputs of one
// channel of a sequence.

#include "formulas.cuh"
#include "pack.cuh"
#include "parameters.cuh"
#include "recurrent_sequences.cuh"
#include "small_divisor.h"
#include "strided.cuh"

namespace infini_ops {
namespace {

using namespace op::causal_conv1d;

constexpr RecurrentRoles kRoles{kState, kOut, kCuSeqlens, kStateIndices,
                                kHasInitialState};
constexpr int kThreads = 128, kWindow = 4;

struct ConvolutionArguments {
  Strided<3> x, state, out;
  Strided<2> weight;
  Strided<1> bias;
  RecurrentSequences sequences;
  SmallDivisor strips;
  int channels;
  int first_tap, first_kept;  // In the window, which ends with the newest.
  bool activates;
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    ConvolutionKernel(const __grid_constant__ ConvolutionArguments a) {
  const int number = a.strips.Divide(blockIdx.x),
            channel = a.strips.Remainder(blockIdx.x) * kThreads + threadIdx.x;
  if (channel < a.channels) {
    a.weight.Prefetch(channel, 0), a.bias.Prefetch(channel);
    if (!a.sequences.indices.data) a.state.Prefetch(number, channel, 0);
  }
  const int batch = a.sequences.BatchOf(number);
  const Strided<1> x = a.x.Along<1>(batch, 0, channel),
                   out = a.out.Along<1>(batch, 0, channel),
                   weights = a.weight.Along<1>(channel, 0);
  Touch(a);
  FollowPreviousKernel();
  if (channel >= a.channels) return;

  const RecurrentSequence sequence = a.sequences.At(number);
  const Strided<1> state =
      a.state.Along<2>(sequence.slot, channel, -a.first_kept);
  using Bits = Word<sizeof(T)>;
  const auto input = [&](int token) -> uint32_t {
    return token < sequence.end ? x.At<Bits>(token) : 0;
  };
  uint32_t window[kWindow] = {}, taps[kWindow] = {},
           next = input(sequence.first);
  const uint32_t bias = a.bias.Bits(channel);
#pragma unroll
  for (int i = 0; i < kWindow; ++i) {
    if (sequence.is_read && i >= a.first_kept) window[i] = state.At<Bits>(i);
    if (i >= a.first_tap) taps[i] = weights.Bits(i - a.first_tap);
  }
#pragma unroll 1
  for (int token = sequence.first_written; token < sequence.end_written;
       ++token) {
    float sum = 0;
    if (sequence.Has(token)) {
#pragma unroll
      for (int i = 0; i < kWindow; ++i) {
        window[i] = i + 1 < kWindow ? window[i + 1] : next;
        const T value = Pack<T, 1>{Bits(window[i])}.Get(0);
        if (i >= a.first_tap) sum += float(value) * a.weight.Value(taps[i]);
      }
      next = input(token + 1);
      sum += a.bias.Value(bias);
      if (a.activates) sum = TimesSigmoid<T>(sum, sum);
    }
    out.At<T>(token) = T(sum);
  }
#pragma unroll
  for (int i = 0; i < kWindow; ++i) {
    if (sequence.first < sequence.end && i >= a.first_kept)
      state.At<Bits>(i) = window[i];
  }
}

template <typename Visitor>
void ForEachTensor(ConvolutionArguments& a, Visitor visit) {
  visit(a.x, kX), visit(a.state, kState), visit(a.out, kOut);
  visit(a.weight, kWeight), visit(a.bias, kBias);
}

KernelPtr PrepareConvolution(const Request& request) {
  const InfiniOpsValue* values = request.call.values;
  const Sizes weight = View::Of(values[kWeight]).shape;
  const int64_t strips = CeilDiv(weight[0], kThreads),
                kept = IsTensor(values[kState])
                           ? View::Of(values[kState]).shape[2]
                           : 0;
  if (weight[1] == 0 || weight[1] > kWindow || kept > kWindow)
    Decline("takes 1 to 4 taps, and a state of up to 4 inputs");
  if (weight[0] > 1 << 30) Decline("takes up to 2^30 channels");
  ConvolutionArguments planned{};
  ForEachTensor(planned, [&](auto& tensor, int position) {
    tensor = tensor.Of(values[position]);
  });
  planned.sequences = RecurrentSequences::Of(values, kRoles, strips);
  planned.strips = strips, planned.channels = weight[0];
  planned.first_tap = kWindow - weight[1], planned.first_kept = kWindow - kept;
  planned.activates = !IsNone(values[kActivation]);
  const void* symbol = VisitFloat(planned.x.type, [](auto element) {
    return Symbol(ConvolutionKernel<decltype(element)>);
  });
  const Launcher launcher(symbol, planned.sequences.count * strips, kThreads, 1,
                          kStartsEarly);
  return KernelOf([=](const InfiniOpsCall& call) {
    ConvolutionArguments a = planned;
    ForEachTensor(a, [&](auto& tensor, int position) {
      tensor.data = DataOrNull(call.values[position]);
    });
    a.sequences.Take(call.values, kRoles);
    launcher(&a, call.stream);
  });
}

const Serves kConvolutionEntries{{kOperator}, PrepareConvolution};

}  // namespace
}  // namespace infini_ops
