// Plans the prefill path: sorts its units longest first, and cuts those that would finish late.
#pragma once
#include "plan/line.cuh"
#include "plan/tiles.cuh"
#include "ptx/sync.cuh"

// A tile that is not full runs a little faster. Counting it as full cuts it at the same keys as its
// neighbours, which then share them in L2, and that is worth more.
DEVICE int prefill_cost(const PlanParams& p, const Unit& unit) {
  return unit.steps * p.prefill_step_cost + p.prefill_unit_cost;
}

// Tiles by cost, four classes to an octave, dearest first. The sort is coarse on purpose: within a
// class, units of one head and request stay together, and so share their keys in L2.
struct CostClasses {
  static constexpr int kCount = 96;
  int tiles[kCount];
  u64 cost[kCount];
  int first_tile[kCount];
  int dearest, cheapest;  // classes in use
  int longest;

  DEVICE static int of(int cost) {
    return min(max((127 + 31) * 4 - (__float_as_int(float(cost)) >> 21), 0), kCount - 1);
  }

  DEVICE void clear() {
    if (threadIdx.x < kCount) tiles[threadIdx.x] = 0, cost[threadIdx.x] = 0;
    if (threadIdx.x == 0) dearest = kCount, cheapest = -1, longest = 0;
  }

  DEVICE void add(int tile_cost) {
    const int c = of(tile_cost);
    atomicAdd(&tiles[c], 1);
    atomicAdd(&cost[c], u64(tile_cost));
    atomicMin(&dearest, c);
    atomicMax(&cheapest, c);
    atomicMax(&longest, tile_cost);
  }
};

// A stable counting sort, since the order decides where cuts fall, and so how results round.
DEVICE int sort_units(const PlanParams& p, int tiles, CostClasses& classes) {
  __shared__ int placed[kPlanWarps + 1][CostClasses::kCount];  // the last row: by earlier rounds
  const bool has_class = threadIdx.x < CostClasses::kCount;
  int count = 0;
  const int before = running_sum(has_class ? classes.tiles[threadIdx.x] : 0, count);
  if (has_class) classes.first_tile[threadIdx.x] = before, placed[kPlanWarps][threadIdx.x] = 0;

  for (int first = 0; count > 0 && first < tiles; first += kPlanThreads) {
    const int index = first + threadIdx.x, warp = threadIdx.x / 32;
    Unit unit = index < tiles ? p.tiles[index] : Unit{};
    const int c = unit.team_shift == kPrefillTile ? CostClasses::of(prefill_cost(p, unit)) : -1;
    const u32 alike = ptx::lanes_alike<7>(c);
    const int rank_in_warp = __popc(alike & ((1u << lane_index()) - 1));
    for (int i = lane_index(); i < CostClasses::kCount; i += 32) placed[warp][i] = 0;
    __syncwarp();
    if (c >= 0 && rank_in_warp == 0) placed[warp][c] = __popc(alike);
    __syncthreads();
    if (has_class) {
      int sum = placed[kPlanWarps][threadIdx.x];
      UNROLL
      for (int w = 0; w <= kPlanWarps; ++w) {
        const int own = placed[w][threadIdx.x];
        placed[w][threadIdx.x] = sum;
        sum += own;
      }
    }
    __syncthreads();
    if (c >= 0) {
      unit.team_shift = 0;
      Unit* to =
          p.prefill_units + classes.first_tile[c] * p.kv_heads + placed[warp][c] + rank_in_warp;
      for (unit.kv_head = 0; unit.kv_head < p.kv_heads; ++unit.kv_head)
        to[unit.kv_head * classes.tiles[c]] = unit;
    }
    __syncthreads();
  }
  return count * p.kv_heads;
}

// Whether dealing all units back and forth would load some block beyond `late`.
DEVICE bool dealing_ends_late(const PlanParams& p, int count, int blocks, float late) {
  float load = 0;
  for (int round = 0; threadIdx.x < blocks && dealt_index(round, threadIdx.x, blocks) < count;
       ++round)
    load += prefill_cost(p, p.prefill_units[dealt_index(round, threadIdx.x, blocks)]);
  int late_blocks = 0;
  running_sum<int>(load > late, late_blocks);
  return late_blocks > 0;
}

// How many of the sorted units to cut, so that no block runs long past `fair`, the mean load.
DEVICE int units_to_cut(const PlanParams& p, const CostClasses& classes, int count, int blocks,
                        float fair) {
  if (p.max_splits == 1 || classes.cheapest < 0) return 0;
  const float late = 1.02f * fair + p.prefill_merge_cost;

  // Cut the units that would end late even if they started right after the cut ones.
  int cut = 0, c = classes.dearest;
  float cut_load = 0;
  for (; c <= classes.cheapest; ++c) {
    if (classes.tiles[c] == 0) continue;
    if (cut_load + float(classes.cost[c]) / classes.tiles[c] <= late) break;
    cut += classes.tiles[c] * p.kv_heads;
    cut_load += float(classes.cost[c]) * p.kv_heads / blocks;
  }

  // With few units to a block, no small ones even out the end. Two rounds of them pair up long with
  // short, so cut what is over.
  if (cut == 0 && count <= 3 * blocks)
    return dealing_ends_late(p, count, blocks, late + p.prefill_merge_cost) ? count % (2 * blocks)
                                                                            : 0;

  // The longest of the rest run in waves. If their last wave would end late, cut that many more.
  int alike = 0;
  float alike_cost = 0;
  for (int i = c; i <= min(c + 1, classes.cheapest); ++i)
    alike += classes.tiles[i], alike_cost += classes.cost[i];
  if (alike > 0 && cut_load + ceil_div(alike * p.kv_heads, blocks) * alike_cost / alike > late)
    cut += alike * p.kv_heads % blocks;
  return cut;
}

DEVICE void plan_prefill(const PlanParams& p, int tiles, CostClasses& classes, int first_seat,
                         float fair) {
  const int blocks = p.blocks - first_seat;
  const int count = sort_units(p, tiles, classes);
  int cut = units_to_cut(p, classes, count, blocks, fair);
  // A few stragglers in the queue would keep the cut pieces from sharing their merges.
  if (cut > 0 && count - cut <= blocks / 4) cut = count;

  i64 total = 0;
  for (int first = 0; first < cut; first += kPlanThreads) {
    const int index = first + threadIdx.x;
    const i64 start =
        running_sum<i64>(index < cut ? prefill_cost(p, p.prefill_units[index]) : 0, total);
    if (index < cut) p.line[index] = start;
  }
  if (threadIdx.x == 0) {
    p.line[cut] = total;
    // Dealing needs blocks that start level, and tickets mend what the costs get wrong.
    const int dealt = cut > 0 ? 0 : min(count, (first_seat == 0 ? 2 : 1) * blocks);
    *p.queue = {cut, count - cut, dealt, first_seat};
  }
  __syncthreads();
  const Line line = {p.prefill_units,
                     p.line,
                     cut,
                     classes.longest,
                     p.prefill_step_cost,
                     p.prefill_unit_cost,
                     p.prefill_merge_cost,
                     cut == count ? p.prefill_shared_piece_cost : p.prefill_piece_cost,
                     0.85f,
                     p.max_splits};
  line.share_out(p, p.prefill_shares, first_seat, blocks);
}
