// Shares any batch out evenly. The host reads no length, and no kernel plans:
// each warp works its own block's share out from the lengths.
//
// A row is a query and a head. A tile is the next few rows of a sequence for
// every head of the keys, and a team is the blocks that take one tile together.
// The keys of all decodes and of all long tiles are laid end to end, and each
// team gets an equal part (Osama et al., 2023). Blocks then claim the other
// tiles whole, the longest of each sequence first.
//
// Working that out takes 2 us. So where nothing can be uneven, with one
// sequence or only short ones, each has a fixed number of teams.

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
    return p.group.Divide(first + row);
  }
  __device__ char* In(const AttentionProblem& p, const HeadTensor& tensor,
                      int kv_head, int row) const {
    return tensor.At(sequence, first_token + query(p, row),
                     head(p, kv_head, row));
  }
  __device__ int head(const AttentionProblem& p, int kv_head, int row) const {
    return kv_head * p.group + p.group.Remainder(first + row);
  }

  // Returns what the row's sums are multiplied by.
  __device__ float Conclude(const AttentionProblem& p, int kv_head, int row,
                            Mass mass, bool writes_lse) const {
    const float sink = kLog2E * p.sinks.At(0, head(p, kv_head, row), -INFINITY),
                peak = fmaxf(mass.peak, sink), decay = Exp2(mass.peak - peak),
                total = mass.sum * decay + Exp2(sink - peak);
    if (__builtin_expect(writes_lse && p.lse.data != nullptr, false)) {
      *reinterpret_cast<float*>(In(p, p.lse, kv_head, row)) =
          total == 0 ? INFINITY : (peak + log2f(total)) * kLn2;
    }
    return p.v_scales.At(sequence, kv_head) * __fdividef(decay, total);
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

  bool is_fixed, has_whole_tiles, has_seams;
  bool leaves_room;  // For its neighbours on the stream to overlap it.
  SmallDivisor members, teams, tile_rows;
  SmallDivisor cuts;  // The teams of each sequence, if all are as long.
  int block_rows, tile_queries;
  int key_shift, start_steps, least_steps;
  int blocks;
  uint32_t* claims;  // Starts at 0. If null, blocks take whole tiles in turn.

  // Each team has two tiles of room: for one that it goes on with, and for one
  // that it begins.
  Seam* seams;
  Mass* masses;
  float* sums;

  // The join's blocks for each seam and head, and its warps for each row.
  SmallDivisor join_spread, join_chunks;

  __device__ int Stash(int kv_heads, int team, bool begins, int kv_head) const {
    return ((2 * team + begins) * kv_heads + kv_head) * tile_rows;
  }
};

// The host's side of one, with the kernel that joins its seams.
class Scheduler {
 public:
  // A tile has `bands` blocks for each head, which find each other's keys in
  // L2. Each multiprocessor gets about `load` blocks.
  Scheduler(const AttentionProblem& problem, Pace pace, int bands,
            const DeviceFacts& device, int load, bool may_claim);

  const Schedule& schedule() const { return schedule_; }
  uint64_t WorkspaceBytes() const;

  // Before the kernel, and after it.
  Schedule Start(void* workspace, void* stream) const;
  void Join(const AttentionProblem& problem, const Schedule& schedule,
            void* stream) const;

 private:
  void PrepareJoin(const AttentionProblem& problem, int seams);

  Schedule schedule_{};
  bool has_claims_;
  uint64_t sums_bytes_ = 0, masses_bytes_ = 0, seams_bytes_ = 0;
  Launcher join_;
};

// A block's pieces. All lanes of a warp go through them together.
class Worklist {
 public:
  __device__ Worklist(const AttentionProblem& p, const Schedule& s,
                      bool is_fixed)
      : p_(p), s_(s), is_fixed_(is_fixed), end_(is_fixed) {
    if (is_fixed) return;
    uint32_t share = 0;
    if (s.has_whole_tiles) {
      share = s.teams.Divide(Total([&](const Run& run) { return Cost(run); }));
      long_steps_ = max(uint32_t(s.kLongKeys >> s.key_shift), share / 4);
    }
    const uint32_t total = Total(InParts());
    part_ = max(s.teams.DivideUp(total), s.least_steps);
    if (team() >= s.teams) return;
    early_steps_ = int(share) - int(part_);
    position_ = team() * part_;
    end_ = min(total, position_ + part_);
    Mark({});
  }

  // Parts wait for memory and whole tiles for the tensor cores. So that they
  // overlap, teams break off at different points for their share of the latter.
  __device__ bool wants_whole() const {
    return is_done() ||
           (early_steps_ > 0 &&
            position_ >= team() * part_ + team() % 4 * (part_ / 3));
  }

  // The next of its team's part.
  __device__ Piece Next() {
    if (is_done()) return {};
    if (is_fixed_) return ++position_, Fixed();
    while (position_ < end_ && Seek(in_parts_, position_, InParts())) {
      const Run run = RunAt(in_parts_.run);
      const uint32_t each = Span(run), begin = team() * part_,
                     index = run.tiles > 1
                                 ? (position_ - in_parts_.start) / each
                                 : 0,
                     first = in_parts_.start + index * each,
                     last = first + run.steps - 1;
      // Sequences that overlap, which is invalid, can overflow the costs.
      if (first + each <= position_ || index >= run.tiles) break;
      position_ = first + each;
      const bool begins = first >= begin, ends = last < end_;
      if (last < begin || !(begins || s_.has_seams)) continue;
      Piece piece = PieceOf(run, index, member());
      if (s_.has_seams && !(begins && ends)) {
        Cut(piece, begins ? 0 : begin - first, end_ - first, begins, ends);
        if (begins) {
          Mark({RowsOf(run, index * s_.tile_rows, s_.tile_rows),
                int(min(last / part_, s_.teams - 1u))});
        }
      }
      if (piece.rows.count > 0) return piece;
    }
    end_ = 0;
    return {};
  }

  __device__ bool is_done() const { return position_ >= end_; }

  // With rising numbers. False once there is none left.
  __device__ bool Whole(uint32_t number, Piece& piece) {
    const uint32_t tile = s_.members.Divide(number);
    const auto count = [&](const Run& run) {
      return IsInParts(run) ? 0 : run.tiles;
    };
    const int early_steps = early_steps_;
    early_steps_ = 0;
    if (!s_.has_whole_tiles || !Seek(whole_, tile, count)) return false;
    const Run run = RunAt(whole_.run);
    if (tile - whole_.start >= run.tiles) return false;
    piece = PieceOf(run, run.tiles - 1 - (tile - whole_.start),
                    s_.members.Remainder(number));
    const int steps =
        s_.start_steps + ((piece.end_key - piece.first_key) >> s_.key_shift);
    if (2 * early_steps > 3 * steps) early_steps_ = early_steps - steps;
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

  struct Cursor {
    int run;
    uint32_t start;
  };

  __device__ int team() const { return s_.members.Divide(blockIdx.x); }
  __device__ int member() const { return s_.members.Remainder(blockIdx.x); }
  __device__ int runs() const { return p_.batch + 2 * p_.is_packed; }
  __device__ bool are_alike() const {
    return !p_.is_packed && (p_.batch == 1 || p_.lengths.data == nullptr);
  }

  __device__ Piece Fixed() const {
    const Run run = RunAt(s_.cuts.Divide(team()), false);
    const int cut = s_.cuts.Remainder(team()),
              each = s_.cuts.DivideUp(run.steps);
    Piece piece = PieceOf(run, 0, member());
    if (s_.has_seams)
      Cut(piece, cut * each, (cut + 1) * each, cut == 0, cut + 1 == s_.cuts);
    return piece;
  }

  // To those steps of its tile.
  __device__ void Cut(Piece& piece, int first, int end, bool begins,
                      bool ends) const {
    if (!ends)
      piece.end_key =
          min(piece.end_key, piece.first_key + (end << s_.key_shift));
    piece.first_key += first << s_.key_shift;
    piece.stash = s_.Stash(p_.kv_heads, team(), begins, piece.kv_head) +
                  p_.kv_heads.Divide(member()) * s_.block_rows;
  }

  __device__ Run RunAt(int index, bool may_be_packed = true) const {
    Run run{index, 0, p_.queries};
    bool is_sequence = true;
    if (may_be_packed && p_.is_packed) {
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
    run.tiles = s_.tile_rows.DivideUp(run.queries * p_.group);
    run.steps = steps(seen);
    run.fewest_steps = steps(min(seen, reach + s_.tile_queries));
    return run;
  }

  // The parts of an even batch end where its sequences do, and have as many
  // keys each.
  __device__ uint32_t Span(const Run& run) const {
    if (s_.cuts == 1) return s_.start_steps + run.steps;
    return s_.cuts.DivideUp(max(int(run.steps), 2 * s_.start_steps)) * s_.cuts;
  }
  __device__ uint32_t Cost(const Run& run) const {
    return run.tiles * Span(run);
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
  __device__ bool Seek(Cursor& at, uint32_t position, Measure measure) const {
    if (are_alike()) {
      const uint32_t each = measure(RunAt(0));
      at.run = each ? min(position / each, uint32_t(runs())) : runs();
      at.start = at.run * each;
      return at.run < runs();
    }
    const int lane = threadIdx.x % kWarpSize;
    for (int passed = kWarpSize; passed == kWarpSize && at.run < runs();
         at.run += passed) {
      uint32_t through =
          at.run + lane < runs() ? measure(RunAt(at.run + lane)) : 0;
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const uint32_t earlier = __shfl_up_sync(~0u, through, distance);
        if (lane >= distance) through += earlier;
      }
      passed = __popc(__ballot_sync(~0u, at.start + through <= position));
      through = __shfl_sync(~0u, through, passed - 1);
      if (passed > 0) at.start += through;
    }
    return at.run < runs();
  }

  __device__ Rows RowsOf(const Run& run, int first, int most) const {
    return {run.sequence, run.first_token, first,
            max(0, min(run.queries * p_.group - first, most))};
  }

  __device__ Piece PieceOf(const Run& run, int tile, int member) const {
    const Rows rows = RowsOf(
        run, tile * s_.tile_rows + p_.kv_heads.Divide(member) * s_.block_rows,
        s_.block_rows);
    const int diagonal = p_.Diagonal(run.queries, run.keys);
    return {rows,
            p_.kv_heads.Remainder(member),
            diagonal,
            max(0, diagonal + rows.query(p_, 0) - p_.left),
            min(min(run.keys.length, p_.capacity),
                diagonal + rows.query(p_, rows.count - 1) + p_.right + 1),
            run.keys.start,
            -1};
  }

  __device__ void Mark(const Seam& seam) const {
    if (s_.has_seams && threadIdx.x == 0 && member() == 0)
      s_.seams[team()] = seam;
  }

  const AttentionProblem& p_;
  const Schedule& s_;
  bool is_fixed_;
  uint32_t long_steps_ = 0, part_, position_ = 0, end_;
  int early_steps_ = 0;
  Cursor in_parts_{}, whole_{};
};

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_ATTENTION_SCHEDULE_CUH_
