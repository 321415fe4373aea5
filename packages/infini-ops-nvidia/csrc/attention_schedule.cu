#include <algorithm>

#include "attention_schedule.cuh"
#include "instructions.cuh"
#include "parameters.cuh"

namespace infini_ops {
namespace {

constexpr int kJoinWarps = 4, kMaxSpread = 32;
constexpr int kWarpColumns = 4 * kWarpSize;

struct JoinArguments {
  AttentionProblem problem;
  Schedule schedule;
};

// A warp to some columns of a row. The order is fixed, and so is the result.
template <typename T, int kInFlight>
__global__ void __launch_bounds__(kJoinWarps* kWarpSize, 1)
    JoinKernel(const __grid_constant__ JoinArguments a) {
  const AttentionProblem& p = a.problem;
  const Schedule& s = a.schedule;
  LetNextKernelStart();  // A product can then load its weights meanwhile.
  const int head = s.join_spread.Divide(blockIdx.x),
            kv_head = p.kv_heads.Remainder(head),
            index = p.kv_heads.Divide(head),
            team = s.is_fixed ? index * s.cuts : index;
  Seam seam{{index, 0, 0, p.queries * p.group}, team + s.cuts - 1};
  Touch(a);
  WaitForPreviousKernel();
  if (!s.is_fixed) seam = s.seams[team];
#pragma unroll 1
  for (int unit = s.join_spread.Remainder(blockIdx.x) * kJoinWarps +
                  threadIdx.x / kWarpSize;
       unit < seam.rows.count * s.join_chunks;
       unit += s.join_spread * kJoinWarps) {
    const int row = s.join_chunks.Divide(unit),
              column = s.join_chunks.Remainder(unit) * kWarpColumns +
                       threadIdx.x % kWarpSize * 4;
    if (column >= p.width) continue;
    Mass total{kLowest, 0};
    float4 sum{};
    // Only the first team has begun the tile, and so has it in its second room.
    const uint32_t room = p.kv_heads * s.tile_rows;
    uint32_t place = s.Stash(p.kv_heads, team, false, kv_head) + row,
             begins = 1;
#pragma unroll 1
    for (int left = seam.last_team - team; left >= 0;
         left -= kInFlight, place += 2 * kInFlight * room, begins = 0) {
      Mass masses[kInFlight];
      float4 sums[kInFlight];
      float peak = total.peak;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const uint32_t own = place + (i == 0 ? begins : 2 * i) * room;
        const Mass* mass = s.masses + Settled(own);
        const float* part = s.sums + Settled(own * p.width + column);
        masses[i] = i <= left ? *mass : Mass{kLowest, 0};
        sums[i] = i <= left ? *reinterpret_cast<const float4*>(part) : float4{};
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) peak = fmaxf(peak, masses[i].peak);
      const float decay = Exp2(total.peak - peak);
      total = {peak, total.sum * decay};
      sum = {sum.x * decay, sum.y * decay, sum.z * decay, sum.w * decay};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float share = Exp2(masses[i].peak - peak);
        total.sum += share * masses[i].sum;
        sum = {sum.x + share * sums[i].x, sum.y + share * sums[i].y,
               sum.z + share * sums[i].z, sum.w + share * sums[i].w};
      }
    }
    const float factor =
        seam.rows.Conclude(p, kv_head, row, total, column == 0);
    *reinterpret_cast<uint2*>(seam.rows.In(p, p.out, kv_head, row) +
                              2 * column) =
        total.sum == 0 ? uint2{}
                       : uint2{RoundPair<T>(sum.x * factor, sum.y * factor),
                               RoundPair<T>(sum.z * factor, sum.w * factor)};
  }
}

template <typename T>
const void* JoinOf(int pieces) {
  return Symbol(pieces <= 4    ? JoinKernel<T, 4>
                : pieces <= 8  ? JoinKernel<T, 8>
                : pieces <= 16 ? JoinKernel<T, 16>
                               : JoinKernel<T, 36>);
}

// Nearly as many, with which no sequence of an even batch is cut needlessly.
int EvenTeams(int teams, int batch) {
  for (int fewer = teams; 10 * fewer >= 9 * teams; --fewer) {
    if (fewer % batch == 0 || batch % fewer == 0) return fewer;
  }
  return teams;
}

}  // namespace

Scheduler::Scheduler(const AttentionProblem& p, Pace pace, int bands,
                     const DeviceFacts& device, int load, bool may_claim) {
  const int blocks = load * device.multiprocessors,
            room = device.multiprocessors / 2;
  Schedule& s = schedule_;
  s.block_rows = pace.block_rows;
  s.tile_rows = bands * pace.block_rows;
  s.tile_queries = std::min<int>(p.queries, CeilDiv(s.tile_rows, p.group));
  while (1 << s.key_shift < pace.step_keys) ++s.key_shift;
  s.start_steps = pace.start_steps;
  s.least_steps = CeilDiv(pace.least_keys, pace.step_keys);
  s.members = bands * p.kv_heads;

  // Bounds, whatever the lengths are.
  const int64_t each = CeilDiv(int64_t{p.queries} * p.group, s.tile_rows),
                tiles = p.is_packed ? each + p.batch + 1 : each * p.batch,
                keys = std::min<int64_t>(
                    p.capacity, int64_t{p.left} + p.right + s.tile_queries),
                steps = std::max<int64_t>(CeilDiv(keys, pace.step_keys), 1);
  const int most_teams = std::max(blocks / s.members, 1);
  const int64_t most_cuts = std::max<int64_t>(steps / s.least_steps, 1);
  s.is_fixed = !p.is_packed && each == 1 &&
               (p.batch == 1 || keys <= s.kLongKeys) &&
               (!may_claim || p.batch <= most_teams);
  s.has_whole_tiles = may_claim && !s.is_fixed && p.queries > s.kFewQueries;
  if (s.is_fixed) {
    int64_t cuts = std::clamp<int64_t>(most_teams / p.batch, 1, most_cuts);
    // If there is a short join anyway, idle multiprocessors halve the pieces.
    if (cuts > 1 && cuts <= 8)
      cuts = std::clamp<int64_t>(room / s.members / p.batch, cuts, 2 * cuts);
    s.teams = p.batch * cuts;
  } else {
    s.teams = std::min<int64_t>(most_teams, tiles * most_cuts);
    if (!s.has_whole_tiles) s.teams = EvenTeams(s.teams, p.batch);
  }
  if (!s.has_whole_tiles && s.teams % p.batch == 0) s.cuts = s.teams / p.batch;
  if (tiles > (1 << 30) / s.members ||
      tiles > (1 << 30) / (steps + 2 * s.start_steps + s.cuts))
    Decline("there are too many queries and keys");

  s.blocks = s.teams * s.members;
  if (s.has_whole_tiles)
    s.blocks = std::max<int64_t>(s.blocks,
                                 std::min<int64_t>(blocks, tiles * s.members));
  s.leaves_room = s.blocks <= room;
  const bool are_tiles_alike =
      !p.is_packed && p.lengths.step == 0 && p.right == kNoWindow;
  has_claims_ =
      s.has_whole_tiles && tiles * s.members > s.blocks && !are_tiles_alike;
  const bool are_all_whole =
      s.has_whole_tiles && !p.is_packed && keys <= s.kLongKeys;
  s.has_seams =
      s.is_fixed ? s.cuts > 1 : s.teams > 1 && most_cuts > 1 && !are_all_whole;
  if (s.has_seams) PrepareJoin(p, s.is_fixed ? p.batch : s.teams - 1);
}

void Scheduler::PrepareJoin(const AttentionProblem& p, int seams) {
  Schedule& s = schedule_;
  const uint64_t rows = uint64_t{2} * s.teams * p.kv_heads * s.tile_rows;
  sums_bytes_ = rows * p.width * sizeof(float);
  masses_bytes_ = rows * sizeof(Mass);
  seams_bytes_ = s.teams * sizeof(Seam);
  s.join_chunks = CeilDiv(p.width, kWarpColumns);
  const int units =
      std::min<int>(p.queries * p.group, s.tile_rows) * s.join_chunks;
  s.join_spread = std::min<int>(CeilDiv(units, kJoinWarps), kMaxSpread);
  const int pieces = CeilDiv(s.teams, p.batch) + !s.is_fixed;
  join_ = Launcher(p.type == FloatType::kFloat16 ? JoinOf<Half>(pieces)
                                                 : JoinOf<Bfloat16>(pieces),
                   int64_t{seams} * p.kv_heads * s.join_spread,
                   kJoinWarps * kWarpSize, 1, kStartsEarly);
}

uint64_t Scheduler::WorkspaceBytes() const {
  return sums_bytes_ + masses_bytes_ + seams_bytes_ +
         has_claims_ * sizeof(uint32_t);
}

Schedule Scheduler::Start(void* workspace, void* stream) const {
  Schedule s = schedule_;
  char* next = static_cast<char*>(workspace);
  s.sums = reinterpret_cast<float*>(next);
  s.masses = reinterpret_cast<Mass*>(next += sums_bytes_);
  s.seams = reinterpret_cast<Seam*>(next += masses_bytes_);
  if (has_claims_) {
    s.claims = reinterpret_cast<uint32_t*>(next + seams_bytes_);
    ZeroWord(s.claims, stream);
  }
  return s;
}

void Scheduler::Join(const AttentionProblem& problem, const Schedule& schedule,
                     void* stream) const {
  JoinArguments arguments{problem, schedule};
  join_(&arguments, stream);
}

}  // namespace infini_ops
