// Plans the prefill path: sorts its work tiles longest first, and splits those that would finish
// late.
#pragma once
#include "ptx/sync.cuh"
#include "schedule/planner/query_tiles.cuh"
#include "schedule/planner/stream_k.cuh"

// A tile that is not full runs a little faster. Counting it as full splits it at the same keys as
// its neighbours, which then share them in L2, and that is worth more.
DEVICE int prefill_cost(const PlanParams& p, const WorkTile& tile) {
  return tile.keys.steps * p.prefill_step_cost + p.prefill_tile_cost;
}

// Tiles by cost, four classes to an octave, costliest first. The sort is coarse on purpose: within
// a class, tiles of one head and request stay together, and so share their keys in L2.
struct CostClasses {
  static constexpr int kCount = 96;
  int tiles[kCount];
  u64 cost[kCount];
  int first_tile[kCount];
  int costliest, cheapest;  // classes in use
  int longest;

  // A float's exponent and two leading fraction bits are its logarithm, in quarters of an octave.
  DEVICE static int of(int cost) {
    return min(max((127 + 31) * 4 - (__float_as_int(float(cost)) >> 21), 0), kCount - 1);
  }

  DEVICE void clear() {
    if (threadIdx.x < kCount) tiles[threadIdx.x] = 0, cost[threadIdx.x] = 0;
    if (threadIdx.x == 0) costliest = kCount, cheapest = -1, longest = 0;
  }

  DEVICE void add(int tile_cost) {
    const int c = of(tile_cost);
    atomicAdd(&tiles[c], 1);
    atomicAdd(&cost[c], u64(tile_cost));
    atomicMin(&costliest, c);
    atomicMax(&cheapest, c);
    atomicMax(&longest, tile_cost);
  }
};

// A stable counting sort, since the order decides where splits fall, and so how results round.
DEVICE int sort_tiles(const PlanParams& p, int query_tiles, CostClasses& classes) {
  __shared__ int placed[kPlanWarps + 1][CostClasses::kCount];  // the last row: by earlier rounds
  const bool has_class = threadIdx.x < CostClasses::kCount;
  int count = 0;
  const int before = running_sum(has_class ? classes.tiles[threadIdx.x] : 0, count);
  if (has_class) classes.first_tile[threadIdx.x] = before, placed[kPlanWarps][threadIdx.x] = 0;

  for (int first = 0; count > 0 && first < query_tiles; first += kPlanThreads) {
    const int index = first + threadIdx.x, warp = threadIdx.x / 32;
    WorkTile tile = index < query_tiles ? p.query_tiles[index] : WorkTile{};
    const int c = tile.team_shift == kPrefillTile ? CostClasses::of(prefill_cost(p, tile)) : -1;
    const u32 alike = ptx::lanes_alike<7>(c);
    const int order_in_warp = __popc(alike & ((1u << lane_index()) - 1));
    for (int i = lane_index(); i < CostClasses::kCount; i += 32) placed[warp][i] = 0;
    __syncwarp();
    if (c >= 0 && order_in_warp == 0) placed[warp][c] = __popc(alike);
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
      tile.team_shift = 0;
      const int order = placed[warp][c] + order_in_warp;
      WorkTile* to = p.prefill_tiles + classes.first_tile[c] * p.kv_heads +
                     (p.heads_share_keys ? order * p.kv_heads : order);
      const int apart = p.heads_share_keys ? 1 : classes.tiles[c];
      for (tile.rows.kv_head = 0; tile.rows.kv_head < p.kv_heads; ++tile.rows.kv_head)
        to[tile.rows.kv_head * apart] = tile;
    }
    __syncthreads();
  }
  return count * p.kv_heads;
}

// Whether assigning all tiles statically would load some block beyond `late`.
DEVICE bool static_assignment_ends_late(const PlanParams& p, int count, int blocks, float late) {
  float load = 0;
  for (int round = 0; threadIdx.x < blocks && assigned_tile(round, threadIdx.x, blocks) < count;
       ++round)
    load += prefill_cost(p, p.prefill_tiles[assigned_tile(round, threadIdx.x, blocks)]);
  int late_blocks = 0;
  running_sum<int>(load > late, late_blocks);
  return late_blocks > 0;
}

// How many of the sorted tiles to split, so that no block runs long past `fair`, the mean load.
DEVICE int tiles_to_split(const PlanParams& p, const CostClasses& classes, int count, int blocks,
                          float fair) {
  if (p.max_splits == 1 || classes.cheapest < 0) return 0;
  const float late = 1.02f * fair + p.prefill_merge_cost;

  // Split the tiles that would end late even if they started right after the split ones.
  int split = 0, c = classes.costliest;
  float split_load = 0;
  for (; c <= classes.cheapest; ++c) {
    if (classes.tiles[c] == 0) continue;
    if (split_load + float(classes.cost[c]) / classes.tiles[c] <= late) break;
    split += classes.tiles[c] * p.kv_heads;
    split_load += float(classes.cost[c]) * p.kv_heads / blocks;
  }

  // With few tiles to a block, there are no small ones to even out the end. Every two rounds pair
  // long tiles with short, so split the tiles that are left over from whole pairs of rounds.
  if (split == 0 && count <= 3 * blocks)
    return static_assignment_ends_late(p, count, blocks, late + p.prefill_merge_cost)
               ? count % (2 * blocks)
               : 0;

  // The longest of the rest run in waves. If their last wave would end late, split that many more.
  int alike = 0;
  float alike_cost = 0;
  for (int i = c; i <= min(c + 1, classes.cheapest); ++i)
    alike += classes.tiles[i], alike_cost += classes.cost[i];
  if (alike > 0 && split_load + ceil_div(alike * p.kv_heads, blocks) * alike_cost / alike > late)
    split += alike * p.kv_heads % blocks;
  return split;
}

DEVICE void plan_prefill(const PlanParams& p, int query_tiles, CostClasses& classes, int first_rank,
                         float fair) {
  const int blocks = p.blocks - first_rank;
  const int count = sort_tiles(p, query_tiles, classes);
  int split = tiles_to_split(p, classes, count, blocks, fair);
  // A block helps with a merge only if it has no more work, so a short queue is split as well.
  if (split > 0 && count - split <= blocks / 4) split = count;

  i64 total = 0;
  for (int first = 0; first < split; first += kPlanThreads) {
    const int index = first + threadIdx.x;
    const i64 start =
        running_sum<i64>(index < split ? prefill_cost(p, p.prefill_tiles[index]) : 0, total);
    if (index < split) p.starts[index] = start;
  }
  if (threadIdx.x == 0) {
    p.starts[split] = total;
    // Assign the first tiles statically, while all blocks are idle. The rest come from an atomic
    // counter, which absorbs errors in the cost model.
    const int assigned = split > 0 ? 0 : min(count, (first_rank == 0 ? 2 : 1) * blocks);
    *p.queue = {split, count - split, assigned, first_rank};
  }
  __syncthreads();
  const StreamK stream_k = {p.prefill_tiles,
                            p.starts,
                            split,
                            p.prefill_keys,
                            classes.longest,
                            p.prefill_step_cost,
                            p.prefill_tile_cost,
                            p.prefill_merge_cost,
                            split == count ? p.prefill_shared_split_cost : p.prefill_split_cost,
                            0.85f,
                            p.max_splits};
  stream_k.assign(p, p.prefill_ranges, first_rank, blocks);
}
