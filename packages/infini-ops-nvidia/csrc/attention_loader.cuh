// The tiled attention's first warpgroup, which fetches pieces and their rows.
// It copies rows one by one, so pages may have any size. Hopper's copy engine
// takes the steps that are whole boxes of rows.

#ifndef INFINI_OPS_NVIDIA_ATTENTION_LOADER_CUH_
#define INFINI_OPS_NVIDIA_ATTENTION_LOADER_CUH_

#include "attention_buffers.cuh"
#include "hopper.cuh"

namespace infini_ops {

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
      : a_(a), p_(a.problem), s_(a.schedule), buffers_(buffers) {}

  __device__ void Run() {
    Worklist list(p_, s_, s_.is_fixed);
    for (uint32_t round = 0;;) {
      Piece piece{};
      if (!list.wants_whole()) {
        piece = list.Next();
      } else if (!list.Whole(Claim(round++), piece) && list.is_done()) {
        break;
      }
      if (piece.rows.count > 0) Load(Examine(piece));
    }
    Announce({});
    buffers_.signals.q.Fill(pieces_);
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  using Keys = Quarter<B::kKeys>;
  using Queries = Quarter<B::kRows>;

  __device__ uint32_t Claim(uint32_t round) {
    if (round == 0 || s_.claims == nullptr)
      return round * gridDim.x + blockIdx.x;
    uint32_t& claimed = buffers_.signals.claimed[round % 2];
    if (threadIdx.x == 0) claimed = gridDim.x + atomicAdd(s_.claims, 1);
    asm volatile("bar.sync 1, %0;" ::"n"(kWarpgroupSize) : "memory");
    return claimed;
  }

  __device__ void Announce(const Loaded& piece) {
    buffers_.signals.q.WaitForRoom(pieces_);
    if (threadIdx.x == 0) {
      buffers_.signals.pieces[pieces_ % B::kPieces] = piece;
      buffers_.signals.q.FillAfterStores(pieces_);
    }
  }

  // Leaves out the padding at its ends. True if there is none between them.
  __device__ bool Trim(Piece& piece) const {
    const char* mask = p_.mask.data + piece.rows.sequence * p_.mask.batch_step;
    uint32_t count = 0, end = 0, from_end = 0;
#pragma unroll 8
    for (int key = piece.first_key + threadIdx.x % kWarpSize;
         key < piece.end_key; key += kWarpSize) {
      const bool is_seen = mask[key * p_.mask.key_step];
      count += is_seen, end = is_seen ? key + 1 : end;
      from_end = max(from_end, is_seen ? uint32_t(piece.end_key - key) : 0);
    }
    piece.first_key = piece.end_key - __reduce_max_sync(~0u, from_end);
    piece.end_key = max(piece.first_key, int(__reduce_max_sync(~0u, end)));
    return __reduce_add_sync(~0u, count) == piece.end_key - piece.first_key;
  }

  // A box must not cross pages, nor reach keys that the piece does not have:
  // their values may be NaN.
  __device__ Loaded Examine(Piece piece) const {
    const bool is_masked = p_.mask.data && !(p_.is_top_left && Trim(piece));
    const bool is_aligned = p_.capacity == p_.block_size ||
                            (piece.first_key & (a_.box_rows - 1)) == 0;
    const bool has_boxes = a_.box_rows > 0 && is_aligned &&
                           piece.key_start >= 0 &&
                           piece.key_start + piece.end_key <= p_.capacity;
    const int boxed =
        has_boxes ? (piece.end_key - piece.first_key) / B::kKeys : 0;
    return {piece, is_masked ? piece.diagonal : kNoWindow,
            piece.first_key + boxed * B::kKeys};
  }

  template <int kColumns>
  __device__ void CopyBoxes(Barrier& full, uint32_t target,
                            const HeadTensor& cache, const CUtensorMap& boxes,
                            CacheSlot slot, const Piece& piece) {
    if (threadIdx.x % kWarpSize >= Keys::kCount ||
        Keys::own() & (a_.box_rows - 1))
      return full.Arrive();
    constexpr int kPanels = PanelsOf(2 * kColumns);
    const int head = cache.head_step ? piece.kv_head : 0,
              block = !p_.Exists(slot)   ? -1
                      : cache.batch_step ? int(slot.block)
                                         : 0;
    const bool is_alone = piece.rows.first == 0 && piece.rows.count < B::kRows;
    full.ArriveExpecting(kPanels * a_.box_rows * kPanelRowBytes);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      CopyBox(target + PackOffset<B::kKeys>(Keys::own(), 8 * panel), boxes,
              {64 * panel, slot.token, head, block}, full,
              is_alone ? Reuse::kNone : Reuse::kLikely);
    }
  }

  template <bool kIsKeys>
  __device__ void Copy(uint32_t use, CacheSlot slot, const Piece& piece,
                       bool is_boxed) {
    constexpr int kColumns = kIsKeys ? B::kDepth : B::kWidth;
    auto& ring = kIsKeys ? buffers_.signals.k : buffers_.signals.v;
    const HeadTensor& cache = kIsKeys ? p_.k : p_.v;
    const uint32_t target = kIsKeys ? buffers_.k(use) : buffers_.v(use);
    ring.WaitForRoom(use);
    if constexpr (Cores::kCopiesBoxes) {
      if (__builtin_expect(is_boxed, true)) {
        return CopyBoxes<kColumns>(ring.full[use % B::kStages], target, cache,
                                   kIsKeys ? a_.key_boxes : a_.value_boxes,
                                   slot, piece);
      }
    }
    const char* row = p_.Address(cache, slot, piece.kv_head);
    const int columns = kIsKeys ? p_.depth : p_.width;
    if (__builtin_expect(p_.format == CacheFormat::kLikeQueries, true)) {
      CopyRows<Keys::kCount, B::kKeys, 2 * kColumns, Reuse::kLikely>(
          target, Keys::first(), row, 2 * columns);
      return ring.Fill(use);
    }
    WidenRows<Keys::kCount, B::kKeys, 2 * kColumns, T>(
        target, Keys::first(), row, columns, p_.format == CacheFormat::kE5m2);
    Cores::Fence();
    ring.FillAfterStores(use);
  }

  __device__ void Load(const Loaded& piece) {
    const auto locate = [&](int step) {
      const int key = piece.first_key + step * B::kKeys + Keys::own();
      return p_.Locate(piece.rows.sequence, piece.key_start + key,
                       key < piece.end_key);
    };
    CacheSlot earlier{}, slot = locate(0);
    const auto query = [&] {
      return Queries::own() < piece.rows.count
                 ? piece.rows.In(p_, p_.q, piece.kv_head, Queries::own())
                 : nullptr;
    };
    // Its buffer may be free only once the previous piece has nearly ended.
    if (const char* row = query()) PrefetchToL2(row, 2 * p_.depth);
    const int steps = B::Steps(piece),
              boxed = (piece.end_boxed - piece.first_key) / B::kKeys;
#pragma unroll 1
    for (int step = 0; step <= steps; ++step) {
      const CacheSlot next = locate(step + 1);
      if (step < steps) Copy<true>(use_ + step, slot, piece, step < boxed);
      if (step == 0) {
        Announce(piece);
        CopyRows<Queries::kCount, B::kRows, 2 * B::kDepth, Reuse::kLikely>(
            buffers_.q(pieces_), Queries::first(), query(), 2 * p_.depth);
        buffers_.signals.q.Fill(pieces_++);
      } else if constexpr (B::kHasValues) {
        Copy<false>(use_ + step - 1, earlier, piece, step <= boxed);
      }
      earlier = slot, slot = next;
    }
    use_ += steps;
  }

  const TiledArguments& a_;
  const AttentionProblem& p_;
  const Schedule& s_;
  B buffers_;
  uint32_t pieces_ = 0, use_ = 0;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_ATTENTION_LOADER_CUH_
