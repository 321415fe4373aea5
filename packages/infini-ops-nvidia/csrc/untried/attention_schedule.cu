#include <algorithm>

#include "attention_schedule.cuh"
#include "instructions.cuh"

namespace infini_ops {
namespace {

constexpr int kJoinWarps = 4, kMaxSpread = 16;
constexpr int kWarpColumns = 4 * kWarpSize;

struct JoinArguments {
  AttentionProblem problem;
  Schedule schedule;
};

// Blocks for each seam and head.
__host__ __device__ int Spread(const AttentionProblem& p, const Schedule& s) {
  const int rows =
      p.queries * p.group < s.tile_rows ? p.queries * p.group : s.tile_rows;
  const int spread =
      (rows * ((p.width - 1) / kWarpColumns + 1) - 1) / kJoinWarps + 1;
  return spread < kMaxSpread ? spread : kMaxSpread;
}

// A warp to some columns of a row. The order is fixed, and so is the result.
template <typename T>
__global__ void __launch_bounds__(kJoinWarps* kWarpSize)
    JoinKernel(const __grid_constant__ JoinArguments a) {
  constexpr int kInFlight = 16;
  const AttentionProblem& p = a.problem;
  const Schedule& s = a.schedule;
  const int spread = Spread(p, s), chunks = (p.width - 1) / kWarpColumns + 1,
            kv_head = blockIdx.x / spread % p.kv_heads,
            team = blockIdx.x / spread / p.kv_heads;
  LetNextKernelStart();  // A product can then load its weights meanwhile.
  WaitForPreviousKernel();
  const Seam seam = s.seams[team];
  for (int unit = blockIdx.x % spread * kJoinWarps + threadIdx.x / kWarpSize;
       unit < seam.rows.count * chunks; unit += spread * kJoinWarps) {
    const int row = unit / chunks, column = unit % chunks * kWarpColumns +
                                            threadIdx.x % kWarpSize * 4;
    if (column >= p.width) continue;
    Mass total{kLowest, 0};
    float4 sum{};
    for (int first = team; first <= seam.last_team; first += kInFlight) {
      Mass masses[kInFlight];
      float4 sums[kInFlight];
      float peak = total.peak;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const bool exists = first + i <= seam.last_team;
        const int64_t place =
            s.Stash(p.kv_heads, first + i, first + i == team, kv_head) + row;
        masses[i] = exists ? s.masses[place] : Mass{kLowest, 0};
        sums[i] = exists ? *reinterpret_cast<const float4*>(
                               s.sums + place * p.width + column)
                         : float4{};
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

}  // namespace

Scheduler::Scheduler(const AttentionProblem& p, Pace pace, int bands,
                     int blocks, bool may_claim) {
  Schedule& s = schedule_;
  s.block_rows = pace.block_rows;
  s.tile_rows = bands * pace.block_rows;
  s.tile_queries = std::min<int>(p.queries, CeilDiv(s.tile_rows, p.group));
  while (1 << s.key_shift < pace.step_keys) ++s.key_shift;
  s.start_steps = pace.start_steps;
  s.least_steps = CeilDiv(pace.least_keys, pace.step_keys);
  s.members = bands * p.kv_heads;
  s.has_whole_tiles = may_claim && p.queries > s.kFewQueries;

  // Bounds, whatever the lengths are.
  const int64_t each = CeilDiv(int64_t{p.queries} * p.group, s.tile_rows),
                tiles = p.is_packed ? each + p.batch + 1 : each * p.batch,
                keys = std::min<int64_t>(
                    p.capacity, int64_t{p.left} + p.right + s.tile_queries),
                steps = std::max<int64_t>(CeilDiv(keys, pace.step_keys), 1);
  if (tiles > (1 << 30) / s.members ||
      tiles > (1 << 30) / (steps + s.start_steps))
    Decline("there are too many queries and keys");

  const bool are_all_whole =
      s.has_whole_tiles && !p.is_packed && keys <= s.kLongKeys;
  const int64_t parts = tiles * std::max<int64_t>(steps / s.least_steps, 1);
  s.teams = std::clamp<int64_t>(blocks / s.members, 1, parts);
  s.has_seams = s.teams > 1 && steps >= 2 * s.least_steps && !are_all_whole;
  s.blocks = s.teams * s.members;
  if (s.has_whole_tiles)
    s.blocks = std::max<int64_t>(s.blocks,
                                 std::min<int64_t>(blocks, tiles * s.members));
  has_claims_ = s.has_whole_tiles && tiles * s.members > s.blocks;
  if (!s.has_seams) return;

  const uint64_t rows = uint64_t{2} * s.teams * p.kv_heads * s.tile_rows;
  sums_bytes_ = rows * p.width * sizeof(float);
  masses_bytes_ = rows * sizeof(Mass);
  seams_bytes_ = s.teams * sizeof(Seam);
  join_ = Launcher(Symbol(p.type == FloatType::kFloat16 ? JoinKernel<Half>
                                                        : JoinKernel<Bfloat16>),
                   std::min<int64_t>(s.teams - 1, tiles == 1 ? 1 : s.teams) *
                       p.kv_heads * Spread(p, s),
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
