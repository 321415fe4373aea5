// Shares any batch out evenly. The host reads no length, and no kernel plans:
// each warp works its own block's share out from the lengths.
//
// A row is a query and a head. A tile is the next few rows of a sequence for
// every head of the keys, and a team is the blocks that take one tile together.
// The keys of all decodes and of all long tiles are laid end to end, and each
// team gets an equal part (Osama et al., 2023). Blocks then claim the other
// tiles whole, the longest of each sequence first.

#ifndef INFINI_OPS_NVIDIA_ATTENTION_SCHEDULE_CUH_
#define INFINI_OPS_NVIDIA_ATTENTION_SCHEDULE_CUH_

#include "attention.h"
#include "formulas.cuh"

namespace infini_ops {

// Weights are `exp2(score - peak)`, with scores in base 2.
struct alignas(8) Mass {
  float peak, sum;
};

// Those of a tile, or of a block's share of one.
struct Rows {
  int sequence, first_token;  // In `q`.
  int first, count;

  __device__ int query(const AttentionProblem& p, int row) const {
    return (first + row) / p.group;
  }
  __device__ char* In(const AttentionProblem& p, const HeadTensor& tensor,
                      int kv_head, int row) const {
    return tensor.At(sequence, first_token + query(p, row),
                     head(p, kv_head, row));
  }
  __device__ int head(const AttentionProblem& p, int kv_head, int row) const {
    return kv_head * p.group + (first + row) % p.group;
  }

  // Returns what the row's sums are multiplied by.
  __device__ float Conclude(const AttentionProblem& p, int kv_head, int row,
                            Mass mass, bool writes_lse) const {
    const float sink = kLog2E * p.sinks.At(0, head(p, kv_head, row), -INFINITY),
                peak = fmaxf(mass.peak, sink), decay = Exp2(mass.peak - peak),
                total = mass.sum * decay + Exp2(sink - peak);
    if (writes_lse && p.lse.data != nullptr) {
      *reinterpret_cast<float*>(In(p, p.lse, kv_head, row)) =
          total == 0 ? INFINITY : (peak + log2f(total)) * kLn2;
    }
    return p.v_scales.At(sequence, kv_head) * decay / total;
  }
};

// What a block does at one go. There is none if it has no rows.
struct Piece {
  Rows rows;
  int kv_head;
  int diagonal;  // The key that query 0 is aligned with.
  int first_key, end_key, key_start;
  int stash;  // Where its first row waits to be joined, or -1 if it is whole.
};

// A tile that a team begins and later ones go on with.
struct Seam {
  Rows rows;
  int last_team;
};

// What a kernel is like. Costs are counted in its steps.
struct Pace {
  int block_rows, step_keys;
  int start_steps;  // What starting a piece costs.
  int least_keys;   // That are worth a part of their own.
};

struct Schedule {
  static constexpr int kFewQueries = 16, kLongKeys = 1024;

  int block_rows, tile_rows, tile_queries;
  int key_shift, start_steps, least_steps;
  int members, teams, blocks;
  bool has_whole_tiles, has_seams;
  uint32_t* claims;  // Starts at 0. Null if no block has a second whole tile.

  // Each team has two tiles of room: for one that it goes on with, and for one
  // that it begins.
  Seam* seams;
  Mass* masses;
  float* sums;

  __device__ int Stash(int kv_heads, int team, bool begins, int kv_head) const {
    return ((2 * team + begins) * kv_heads + kv_head) * tile_rows;
  }
};

// The host's side of one, with the kernel that joins its seams.
class Scheduler {
 public:
  // A tile has `bands` blocks for each head, which find each other's keys in
  // L2.
  Scheduler(const AttentionProblem& problem, Pace pace, int bands, int blocks,
            bool may_claim);

  const Schedule& schedule() const { return schedule_; }
  uint64_t WorkspaceBytes() const;

  // Before the kernel, and after it.
  Schedule Start(void* workspace, void* stream) const;
  void Join(const AttentionProblem& problem, const Schedule& schedule,
            void* stream) const;

 private:
  Schedule schedule_{};
  bool has_claims_;
  uint64_t sums_bytes_ = 0, masses_bytes_ = 0, seams_bytes_ = 0;
  Launcher join_;
};

// A block's pieces. All lanes of a warp go through them together.
class Worklist {
 public:
  __device__ Worklist(const AttentionProblem& p, const Schedule& s)
      : p_(p), s_(s) {
    if (s.has_whole_tiles) {
      const uint32_t share =
          Total([&](const Run& run) { return Cost(run); }) / s.teams;
      long_steps_ = max(uint32_t(s.kLongKeys >> s.key_shift), share / 4);
    }
    const uint32_t total = Total(InParts());
    part_ = max((total + s.teams - 1) / s.teams, uint32_t(s.least_steps));
    if (team() >= s.teams) return;
    position_ = team() * part_;
    end_ = min(total, position_ + part_);
    Mark({});
  }

  // The next of its team's part.
  __device__ Piece Next() {
    while (position_ < end_ && Seek(position_, InParts())) {
      const Run run = RunAt(run_);
      const uint32_t each = s_.start_steps + run.steps, begin = team() * part_,
                     index = (position_ - run_start_) / each,
                     first = run_start_ + index * each,
                     last = first + run.steps - 1;
      // Sequences that overlap, which is invalid, can overflow the costs.
      if (first + each <= position_ || index >= run.tiles) break;
      position_ = first + each;
      const bool begins = first >= begin, ends = last < end_;
      if (last < begin || !(begins || s_.has_seams)) continue;
      const int member = blockIdx.x % s_.members;
      Piece piece = PieceOf(run, index, member);
      if (s_.has_seams && !(begins && ends)) {
        const int origin = piece.first_key;
        if (!begins) piece.first_key += (begin - first) << s_.key_shift;
        if (!ends)
          piece.end_key =
              min(piece.end_key, origin + int((end_ - first) << s_.key_shift));
        piece.stash = s_.Stash(p_.kv_heads, team(), begins, piece.kv_head) +
                      member / p_.kv_heads * s_.block_rows;
        if (begins) {
          Mark({RowsOf(run, index * s_.tile_rows, s_.tile_rows),
                int(min(last / part_, s_.teams - 1u))});
        }
      }
      if (piece.rows.count > 0) return piece;
    }
    end_ = run_ = run_start_ = 0;
    return {};
  }

  __device__ bool is_done() const { return position_ >= end_; }

  // After those, with rising numbers. False once there is none left.
  __device__ bool Whole(uint32_t number, Piece& piece) {
    const uint32_t tile = number / s_.members;
    const auto count = [&](const Run& run) {
      return IsInParts(run) ? 0 : run.tiles;
    };
    if (!s_.has_whole_tiles || !Seek(tile, count)) return false;
    const Run run = RunAt(run_);
    if (tile - run_start_ >= run.tiles) return false;
    piece =
        PieceOf(run, run.tiles - 1 - (tile - run_start_), number % s_.members);
    return true;
  }

 private:
  // A sequence. Packed tokens before the first and after the last are runs too,
  // with no keys.
  struct Run {
    int sequence, first_token, queries;
    KeyRange keys;
    uint32_t tiles, steps, fewest_steps;  // Steps are a tile's, and estimates.
  };

  __device__ int team() const { return blockIdx.x / s_.members; }
  __device__ int runs() const { return p_.batch + 2 * p_.is_packed; }
  __device__ bool are_alike() const {
    return !p_.is_packed && (p_.batch == 1 || p_.lengths.data == nullptr);
  }

  __device__ Run RunAt(int index) const {
    Run run{index, 0, p_.queries};
    bool is_sequence = true;
    if (p_.is_packed) {
      const auto start_of = [&](int i) {
        return i == 0 ? 0
               : i > p_.batch + 1
                   ? p_.queries
                   : p_.Clamp(p_.q_offsets[i - 1], 0, p_.queries);
      };
      is_sequence = index > 0 && index <= p_.batch;
      run = {is_sequence ? index - 1 : 0, start_of(index)};
      run.queries = max(0, start_of(index + 1) - run.first_token);
    }
    if (is_sequence) run.keys = p_.KeysOf(run.sequence);
    const int reach = p_.Diagonal(run.queries, run.keys) + p_.right;
    const int seen =
        min(min(run.keys.length, p_.capacity),
            min(reach + run.queries, p_.left + p_.right + s_.tile_queries));
    const auto steps = [&](int keys) {
      return (max(keys - 1, 0) >> s_.key_shift) + 1;
    };
    run.tiles =
        uint32_t(run.queries * p_.group + s_.tile_rows - 1) / s_.tile_rows;
    run.steps = steps(seen);
    run.fewest_steps = steps(min(seen, reach + s_.tile_queries));
    return run;
  }

  __device__ uint32_t Cost(const Run& run) const {
    return run.tiles * (s_.start_steps + run.steps);
  }
  __device__ bool IsInParts(const Run& run) const {
    return run.queries <= s_.kFewQueries || run.fewest_steps > long_steps_;
  }

  struct CostInParts {
    const Worklist& list;
    __device__ uint32_t operator()(const Run& run) const {
      return list.IsInParts(run) ? list.Cost(run) : 0;
    }
  };
  __device__ CostInParts InParts() const { return {*this}; }

  template <typename Measure>
  __device__ uint32_t Total(Measure measure) const {
    if (are_alike()) return runs() * measure(RunAt(0));
    uint32_t total = 0;
#pragma unroll 2
    for (int i = threadIdx.x % kWarpSize; i < runs(); i += kWarpSize)
      total += measure(RunAt(i));
    return __reduce_add_sync(~0u, total);
  }

  // Moves on to the run that holds `position`, if there is one.
  template <typename Measure>
  __device__ bool Seek(uint32_t position, Measure measure) {
    if (are_alike()) {
      const uint32_t each = measure(RunAt(0));
      run_ = each ? min(position / each, uint32_t(runs())) : runs();
      run_start_ = run_ * each;
      return run_ < runs();
    }
    const int lane = threadIdx.x % kWarpSize;
    for (int passed = kWarpSize; passed == kWarpSize && run_ < runs();
         run_ += passed) {
      uint32_t through = run_ + lane < runs() ? measure(RunAt(run_ + lane)) : 0;
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const uint32_t earlier = __shfl_up_sync(~0u, through, distance);
        if (lane >= distance) through += earlier;
      }
      passed = __popc(__ballot_sync(~0u, run_start_ + through <= position));
      through = __shfl_sync(~0u, through, passed - 1);
      if (passed > 0) run_start_ += through;
    }
    return run_ < runs();
  }

  __device__ Rows RowsOf(const Run& run, int first, int most) const {
    return {run.sequence, run.first_token, first,
            max(0, min(run.queries * p_.group - first, most))};
  }

  __device__ Piece PieceOf(const Run& run, int tile, int member) const {
    const Rows rows =
        RowsOf(run, tile * s_.tile_rows + member / p_.kv_heads * s_.block_rows,
               s_.block_rows);
    const int diagonal = p_.Diagonal(run.queries, run.keys);
    return {rows,
            member % p_.kv_heads,
            diagonal,
            max(0, diagonal + rows.query(p_, 0) - p_.left),
            min(min(run.keys.length, p_.capacity),
                diagonal + rows.query(p_, rows.count - 1) + p_.right + 1),
            run.keys.start,
            -1};
  }

  __device__ void Mark(const Seam& seam) const {
    if (s_.has_seams && threadIdx.x == 0 && blockIdx.x % s_.members == 0)
      s_.seams[team()] = seam;
  }

  const AttentionProblem& p_;
  const Schedule& s_;
  uint32_t long_steps_ = 0, part_, position_ = 0, end_ = 0, run_start_ = 0;
  int run_ = 0;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_ATTENTION_SCHEDULE_CUH_
