// Attention for many rows. Blocks stay resident. One warpgroup copies rows into
// shared memory, one by one, so pages may have any size. Two others compute,
// and hide one step's softmax behind the previous step's product with the
// values (Shah et al., 2024).
//
// `Cores` says how a kind of GPU multiplies.

#ifndef INFINI_OPS_NVIDIA_ATTENTION_TILED_CUH_
#define INFINI_OPS_NVIDIA_ATTENTION_TILED_CUH_

#include "attention_softmax.cuh"
#include "barrier.cuh"

namespace infini_ops {

inline constexpr int kWarpgroupSize = 4 * kWarpSize, kGroupRows = 64;
inline constexpr int kComputingThreads = 2 * kWarpgroupSize;
inline constexpr int kTiledThreads = kWarpgroupSize + kComputingThreads;

struct TiledArguments {
  AttentionProblem problem;
  Schedule schedule;
};

// Buffers that are filled and emptied in turn. `use` counts those so far. Of
// each `kSharers` threads that compute, one says when all are done with one.
template <int kStages, int kSharers = kWarpSize>
struct Ring {
  Barrier full[kStages], empty[kStages];

  __device__ void Prepare(int fillers) {
    for (int i = 0; i < kStages; ++i)
      full[i].Expect(fillers), empty[i].Expect(kComputingThreads / kSharers);
  }
  __device__ void WaitForRoom(uint32_t use) {
    empty[use % kStages].Wait(use / kStages - 1);
  }
  __device__ void Fill(uint32_t use) {
    full[use % kStages].ArriveAfterCopies();
  }
  __device__ void FillAfterStores(uint32_t use) {
    full[use % kStages].Arrive();
  }
  __device__ void WaitForData(uint32_t use) {
    full[use % kStages].Wait(use / kStages);
  }
  __device__ void Release(uint32_t use) {
    __syncwarp();
    if (threadIdx.x % kSharers == 0) empty[use % kStages].Arrive();
  }
};

// With 128 rows each warpgroup has half of them, and with 64, half of the
// values' columns. Latent attention's values may be the start of its keys.
template <int kDepthValue, int kWidthValue, int kRowsValue, int kKeysValue,
          int kStagesValue, bool kValuesAreKeys = false>
struct Buffers {
  static constexpr int kDepth = kDepthValue, kWidth = kWidthValue,
                       kRows = kRowsValue, kKeys = kKeysValue,
                       kStages = kStagesValue;
  static constexpr bool kHasValues = !kValuesAreKeys;
  static constexpr int kGroupWidth = kRows == kGroupRows ? kWidth / 2 : kWidth;
  static constexpr int kQueryPanelBytes = kRows * kPanelRowBytes,
                       kPanelBytes = kKeys * kPanelRowBytes;
  static constexpr int kQueryBytes = PanelsOf(2 * kDepth) * kQueryPanelBytes,
                       kKeyBytes = PanelsOf(2 * kDepth) * kPanelBytes,
                       kValueBytes = PanelsOf(2 * kWidth) * kPanelBytes;
  static constexpr int kBytes =
      kSwizzleBytes + kQueryBytes +
      kStages * (kKeyBytes + kHasValues * kValueBytes);
  static_assert(kHasValues || kStages > 2,
                "a step holds two and awaits a third");

  struct Signals {
    Ring<1, 1> q;  // Each thread reads `piece`, so each answers for itself.
    Ring<kStages> k, v;
    Piece piece;  // Comes with `q`.
    uint32_t claimed[2];
  };

  Signals& signals;
  uint32_t q;

  __device__ uint32_t k(uint32_t use) const {
    return q + kQueryBytes + use % kStages * kKeyBytes;
  }
  __device__ uint32_t v(uint32_t use) const {
    return kHasValues ? k(0) + kStages * kKeyBytes + use % kStages * kValueBytes
                      : k(use);
  }

  __device__ void ReleaseKeys(uint32_t use) const {
    if (kHasValues) signals.k.Release(use);
  }
  __device__ void WaitForValues(uint32_t use) const {
    if (kHasValues) signals.v.WaitForData(use);
  }
  __device__ void ReleaseValues(uint32_t use) const {
    (kHasValues ? signals.v : signals.k).Release(use);
  }

  // A piece that sees no key takes one step all the same.
  __device__ static int Steps(const Piece& piece) {
    return max(1, (piece.end_key - piece.first_key + kKeys - 1) / kKeys);
  }
};

// Each warp of the first group copies a quarter of a matrix.
template <int kRows>
struct Quarter {
  static constexpr int kCount = kRows / 4;
  __device__ static int first() { return threadIdx.x / kWarpSize % 4 * kCount; }
  // The one whose address this thread gives.
  __device__ static int own() { return first() + threadIdx.x % kCount; }
};

template <typename T, typename B, typename Cores>
class Loader {
 public:
  __device__ Loader(const TiledArguments& a, B buffers)
      : p_(a.problem), s_(a.schedule), buffers_(buffers) {}

  __device__ void Run() {
    Worklist list(p_, s_);
    bool is_claiming = false;
    for (uint32_t round = 0;;) {
      Piece piece;
      if (!is_claiming) {
        piece = list.Next();
        is_claiming = piece.rows.count == 0;
      } else if (!list.Whole(Claim(round++), piece)) {
        break;
      }
      if (piece.rows.count > 0) Load(piece);
    }
    Announce({});
    buffers_.signals.q.Fill(pieces_);
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  using Keys = Quarter<B::kKeys>;
  using Queries = Quarter<B::kRows>;

  __device__ uint32_t Claim(uint32_t round) {
    if (round == 0) return blockIdx.x;
    if (s_.claims == nullptr) return ~0u;
    uint32_t& claimed = buffers_.signals.claimed[round % 2];
    if (threadIdx.x == 0) claimed = gridDim.x + atomicAdd(s_.claims, 1);
    asm volatile("bar.sync 1, %0;" ::"n"(kWarpgroupSize) : "memory");
    return claimed;
  }

  __device__ void Announce(const Piece& piece) {
    buffers_.signals.q.WaitForRoom(pieces_);
    if (threadIdx.x == 0) {
      buffers_.signals.piece = piece;
      buffers_.signals.q.FillAfterStores(0);
    }
  }

  template <int kColumns>
  __device__ void Copy(Ring<B::kStages>& ring, uint32_t use, uint32_t target,
                       const char* row, int columns) {
    ring.WaitForRoom(use);
    if (p_.format == CacheFormat::kLikeQueries) {
      CopyRows<Keys::kCount, B::kKeys, 2 * kColumns, Reuse::kLikely>(
          target, Keys::first(), row, 2 * columns);
      return ring.Fill(use);
    }
    WidenRows<Keys::kCount, B::kKeys, 2 * kColumns, T>(
        target, Keys::first(), row, columns, p_.format == CacheFormat::kE5m2);
    Cores::Fence();
    ring.FillAfterStores(use);
  }

  __device__ void Load(const Piece& piece) {
    auto& signals = buffers_.signals;
    const auto locate = [&](int step) {
      const int key = piece.first_key + step * B::kKeys + Keys::own();
      return p_.Locate(piece.rows.sequence, piece.key_start + key,
                       key < piece.end_key);
    };
    const auto copy_keys = [&](uint32_t use, CacheSlot slot) {
      Copy<B::kDepth>(signals.k, use, buffers_.k(use),
                      p_.Address(p_.k, slot, piece.kv_head), p_.depth);
    };
    const char* query =
        Queries::own() < piece.rows.count
            ? piece.rows.In(p_, p_.q, piece.kv_head, Queries::own())
            : nullptr;
    // Its buffer is free only once the previous piece has nearly ended.
    if (query) PrefetchToL2(query, 2 * p_.depth);
    CacheSlot slot = locate(0);
    copy_keys(use_, slot);
    Announce(piece);
    CopyRows<Queries::kCount, B::kRows, 2 * B::kDepth, Reuse::kLikely>(
        buffers_.q, Queries::first(), query, 2 * p_.depth);
    signals.q.Fill(pieces_++);
#pragma unroll 1
    for (int step = 1, steps = B::Steps(piece); step <= steps; ++step, ++use_) {
      const CacheSlot next = locate(step);
      if (step < steps) copy_keys(use_ + 1, next);
      if constexpr (B::kHasValues) {
        Copy<B::kWidth>(signals.v, use_, buffers_.v(use_),
                        p_.Address(p_.v, slot, piece.kv_head), p_.width);
      }
      slot = next;
    }
  }

  const AttentionProblem& p_;
  const Schedule& s_;
  B buffers_;
  uint32_t pieces_ = 0, use_ = 0;
};

// Keeps the compiler from moving uses of these across this point.
template <int kCount>
__device__ void Pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <typename T, typename B, typename Cores>
__device__ void Compute(const TiledArguments& a, B buffers, int group) {
  constexpr int kKeys = B::kKeys;
  const AttentionProblem& p = a.problem;
  auto& signals = buffers.signals;
  const int first_row = B::kRows == kGroupRows ? 0 : group * kGroupRows,
            first_column = B::kRows == kGroupRows ? group * B::kGroupWidth : 0;
  const int row = first_row + threadIdx.x / kWarpSize % 4 * 16 +
                  threadIdx.x % kWarpSize / 4;

  for (uint32_t pieces = 0, use = 0;; ++pieces) {
    signals.q.WaitForData(pieces);
    const Piece piece = signals.piece;
    if (piece.rows.count == 0) break;
    if (__shfl_sync(~0u, row - row % Cores::kRowsTogether >= piece.rows.count,
                    0)) {
      signals.q.Release(pieces);
      for (const uint32_t end = use + B::Steps(piece); use != end; ++use) {
        signals.k.WaitForData(use), buffers.ReleaseKeys(use);
        buffers.WaitForValues(use), buffers.ReleaseValues(use);
      }
      continue;
    }
    float scores[kKeys / 2], sums[B::kGroupWidth / 2] = {};
    uint32_t weights[kKeys / 4];
    RunningSoftmax<kKeys / 2> softmax(p, piece, row);

    const auto start_scores = [&](uint32_t at) {
      Cores::template StartScores<T, B>(
          scores, buffers.q + first_row * kPanelRowBytes, buffers.k(at));
    };
    const auto start_sums = [&] {
      Cores::template StartSums<T, B>(
          sums, weights, buffers.v(use) + first_column / 64 * B::kPanelBytes);
    };
    const auto round_weights = [&] {
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        weights[i] = RoundPair<T>(scores[2 * i], scores[2 * i + 1]);
        asm volatile("" : "+r"(weights[i])::"memory");
      }
      Pin(sums);
    };

    // The wait for the next keys ends a basic block. Without that, ptxas moves
    // the wait for the sums ahead of the exponentials that should hide it.
    const auto weigh = [&](uint32_t at, int base) {
      const bool is_last = base + kKeys >= piece.end_key;
      Pin(scores);
      buffers.ReleaseKeys(at);
      if (is_last) signals.q.Release(pieces);
      softmax.Step(p, piece, base, scores);
      Pin(scores);
      if (!is_last) signals.k.WaitForData(at + 1);
    };
    const auto end_sums = [&] {
      Cores::template Wait<0>();
      Pin(sums);
      buffers.ReleaseValues(use++);
    };

    signals.k.WaitForData(use);
    Cores::Fence();
    start_scores(use);
    Cores::template Wait<0>();
    weigh(use, piece.first_key);
    round_weights();
#pragma unroll 1
    for (int base = piece.first_key + kKeys; base < piece.end_key;
         base += kKeys) {
      buffers.WaitForValues(use);
      Cores::Fence();
      start_scores(use + 1);
      start_sums();
      Cores::template Wait<1>();
      weigh(use + 1, base);
      end_sums();
#pragma unroll
      for (int i = 0; i < B::kGroupWidth / 2; ++i)
        sums[i] *= softmax.decay[i / 2 % 2];
      round_weights();
    }
    buffers.WaitForValues(use);
    Cores::Fence();
    start_sums();
    end_sums();
    StoreRows<T>(p, a.schedule, piece, row, first_column, softmax, sums);
  }
}

template <typename T, typename B, typename Cores>
__global__ void __launch_bounds__(kTiledThreads, 1)
    TiledKernel(const __grid_constant__ TiledArguments a) {
  extern __shared__ char memory[];
  __shared__ typename B::Signals signals;
  const B buffers{signals, (SharedAddress(memory) + kSwizzleBytes - 1) /
                               kSwizzleBytes * kSwizzleBytes};
  if (threadIdx.x == 0) {
    signals.q.Prepare(kWarpgroupSize + 1);
    signals.k.Prepare(kWarpgroupSize);
    signals.v.Prepare(kWarpgroupSize);
  }
  __syncthreads();
  // Through a shuffle, so that the compiler knows that a warp agrees on it.
  const int group = __shfl_sync(~0u, threadIdx.x / kWarpgroupSize, 0);
  if (group == 0) {
    Cores::GiveRegisters();
    Loader<T, B, Cores>(a, buffers).Run();
  } else {
    Cores::TakeRegisters();
    Compute<T, B, Cores>(a, buffers, group - 1);
  }
}

template <typename Cores, typename B>
class TiledAttention : public AttentionMethod {
  // For a run whose values turn out to be the start of its keys.
  using Joined = std::conditional_t<
      B::kDepth == kMaxLatentHead,
      Buffers<B::kDepth, B::kWidth, B::kRows, B::kKeys, 2 * B::kStages, true>,
      B>;

 public:
  TiledAttention(const AttentionProblem& p, const DeviceFacts& device)
      : scheduler_(p, {B::kRows, B::kKeys, 1, 2 * B::kKeys}, Bands(p, device),
                   device.multiprocessors, true),
        apart_(For<B>(p)),
        joined_(For<Joined>(p)) {}

  uint64_t WorkspaceBytes() const override {
    return scheduler_.WorkspaceBytes();
  }

  void Run(const AttentionProblem& p, void* workspace,
           void* stream) const override {
    TiledArguments arguments{p, scheduler_.Start(workspace, stream)};
    const bool is_joined =
        p.width <= p.depth && std::memcmp(&p.k, &p.v, sizeof(p.k)) == 0;
    (is_joined ? joined_ : apart_)(&arguments, stream);
    scheduler_.Join(p, arguments.schedule, stream);
  }

 private:
  // A few blocks' rows on many keys go together, while teams stay small enough
  // to fill the GPU.
  static int Bands(const AttentionProblem& p, const DeviceFacts& device) {
    const int64_t queries = p.is_packed && p.batch > 1 ? 1 : p.queries,
                  bands = CeilDiv(queries * p.group, B::kRows);
    return p.capacity >= 8 * queries &&
                   8 * bands * p.kv_heads <= device.multiprocessors
               ? bands
               : 1;
  }

  template <typename Shape>
  Launcher For(const AttentionProblem& p) const {
    return Launcher(Symbol(p.type == FloatType::kFloat16
                               ? TiledKernel<Half, Shape, Cores>
                               : TiledKernel<Bfloat16, Shape, Cores>),
                    scheduler_.schedule().blocks, kTiledThreads, 1,
                    {Shape::kBytes});
  }

  Scheduler scheduler_;
  Launcher apart_, joined_;
};

template <typename Cores, typename B, typename... Larger>
AttentionMethodPtr FirstThatFits(const AttentionProblem& p,
                                 const DeviceFacts& device) {
  if constexpr (sizeof...(Larger) > 0) {
    if (p.depth > B::kDepth || p.width > B::kWidth)
      return FirstThatFits<Cores, Larger...>(p, device);
  }
  return std::make_unique<TiledAttention<Cores, B>>(p, device);
}

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_ATTENTION_TILED_CUH_
