// The one problem that all three attention operators come down to.

#ifndef INFINI_OPS_NVIDIA_ATTENTION_H_
#define INFINI_OPS_NVIDIA_ATTENTION_H_

#include <cstdint>
#include <memory>

#include "driver.h"
#include "indices.h"
#include "kernel.h"
#include "reals.h"
#include "small_divisor.h"

namespace infini_ops {

// Lengths are clamped to this and windows to twice it, so positions fit 32
// bits.
inline constexpr int kMaxLength = 1 << 28;
inline constexpr int kNoWindow = 2 * kMaxLength;

// `[batch or blocks, tokens, heads, depth]`, with steps in bytes.
struct HeadTensor {
  char* data;
  int64_t batch_step, token_step, head_step;

#ifdef __CUDACC__
  __device__ char* At(int batch, int token, int head) const {
    return data + batch * batch_step + token * token_step + head * head_step;
  }
#endif
};

// Where one sequence's keys lie among the positions of its blocks.
struct KeyRange {
  int start, length;
};

struct CacheSlot {
  uint32_t block, high_word;  // As the table has them, and so unchecked.
  int token;
};

enum class CacheFormat : uint8_t { kLikeQueries, kE4m3, kE5m2 };

// Bytes that are 0 where a query does not see a key. They start at the key that
// query 0 is aligned with, so they are a tree of drafts or a padding mask.
struct KeyMask {
  const char* data;  // May be null.
  int64_t batch_step, query_step, key_step;

#ifdef __CUDACC__
  __device__ bool Hides(int sequence, int query, int column) const {
    return column >= 0 && !data[sequence * batch_step + query * query_step +
                                column * key_step];
  }
#endif
};

struct AttentionProblem {
  HeadTensor q, k, v, out, lse;  // `lse.data` may be null.
  int batch;
  SmallDivisor kv_heads, group;
  int depth, width;  // Of a key and of a value.
  FloatType type;
  CacheFormat format;
  Reals sinks, k_scales, v_scales;
  int queries;  // Of each sequence, or of all if they are packed.
  bool is_packed;
  Indices q_offsets, k_offsets;

  // A dense or packed cache is the case of one block to a sequence. With no
  // table, that block is the sequence's own number.
  Indices table;
  int64_t table_column_step;
  int blocks, capacity;
  SmallDivisor block_size;
  Indices lengths;  // Before `appended`. If absent, all are `known_length`.
  int known_length, appended;

  int left, right;  // How far from its diagonal a query sees.
  bool is_top_left;
  float scale, softcap;
  KeyMask mask;

#ifdef __CUDACC__
  __device__ static int Clamp(int64_t value, int least, int most) {
    return max(int64_t{least}, min(value, int64_t{most}));
  }

  __device__ KeyRange KeysOf(int sequence) const {
    if (is_packed) {
      const int64_t start = k_offsets.data ? k_offsets[sequence] : 0;
      return {table.data ? 0 : Clamp(start, -kMaxLength, kMaxLength),
              Clamp(lengths.data ? lengths[sequence]
                                 : k_offsets[sequence + 1] - start,
                    0, capacity)};
    }
    const int known = lengths.data
                          ? Clamp(lengths[sequence], -kMaxLength, kMaxLength)
                          : known_length;
    return {0, Clamp(known + appended, 0, kMaxLength)};
  }

  // The key that query 0 is aligned with.
  __device__ int Diagonal(int query_count, KeyRange keys) const {
    return is_top_left ? 0 : keys.length - query_count;
  }

  // Issues the table's load and leaves the result untouched, so that nothing
  // waits for it before `Address`.
  __device__ CacheSlot Locate(int sequence, int position, bool wanted) const {
    const bool is_inside = wanted && position >= 0 && position < capacity;
    const int column = block_size.Divide(position);
    const auto* entry = reinterpret_cast<const uint32_t*>(
        table.data + sequence * table.step + column * table_column_step);
    const uint32_t own = is_inside ? sequence : ~0u;
    const bool is_listed = is_inside && table.data != nullptr;
    return {is_listed ? entry[0] : own,
            is_listed && table.is_wide ? entry[1] : 0,
            block_size.Remainder(position)};
  }

  __device__ bool Exists(CacheSlot slot) const {
    return slot.block < blocks && slot.high_word == 0;
  }

  // Null for a slot that does not exist.
  __device__ char* Address(const HeadTensor& cache, CacheSlot slot,
                           int head) const {
    return Exists(slot) ? cache.At(slot.block, slot.token, head) : nullptr;
  }

  // From dot products, in place.
  template <int kCount>
  __device__ void Score(float (&products)[kCount], float factor) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) products[i] *= factor;
    if (__builtin_expect(!(softcap > 0), true)) return;
    const float rate = 2 / softcap;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      products[i] =
          softcap - __fdividef(2 * softcap, __expf(rate * products[i]) + 1);
    }
  }
#endif
};

// One way to compute it. The problem that it runs differs from the one that it
// was made for only in its pointers and numbers.
class AttentionMethod {
 public:
  virtual ~AttentionMethod() = default;
  virtual void Run(const AttentionProblem& problem, void* workspace,
                   void* stream) const = 0;
  virtual uint64_t WorkspaceBytes() const { return 0; }
};

using AttentionMethodPtr = std::unique_ptr<AttentionMethod>;

inline constexpr int kMaxHead = 256, kMaxLatents = 512, kMaxLatentHead = 576;

// For sequences of about `rows` queries and heads that share keys, at most 32.
// Each multiprocessor gets about `load` blocks.
AttentionMethodPtr MakeSplitAttention(const AttentionProblem& problem,
                                      const DeviceFacts& device, int rows,
                                      int load);

// For any other.
AttentionMethodPtr MakeTiledAttention(const AttentionProblem& problem,
                                      const DeviceFacts& device);

// The same, on compute capability 9.0 alone.
AttentionMethodPtr MakeHopperAttention(const AttentionProblem& problem,
                                       const DeviceFacts& device);

// Writes `[batch, appended]` new tokens to the end of each sequence.
class CacheAppend {
 public:
  explicit CacheAppend(const AttentionProblem& problem);
  void Run(const AttentionProblem& problem, const HeadTensor& k,
           const HeadTensor& v, void* stream) const;

 private:
  Launcher launcher_;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_ATTENTION_H_
