// Turns a batch's lengths into a work list for a persistent grid. It is one block, reads nothing
// but the lengths and the block table, and is deterministic.
//
// It cuts the requests into query tiles, adds tiles for shared prefixes, and divides the grid
// between the decode and prefill paths by cost. Then it plans each path.
#include "schedule/planner/contention.cuh"
#include "schedule/planner/decode.cuh"
#include "schedule/planner/prefill.cuh"
#include "schedule/planner/prefixes.cuh"

// Blocks go to the two paths in proportion to their work, and at least one to each that has any.
DEVICE int decode_blocks(const PlanParams& p, float decode_cost, float prefill_cost) {
  if (prefill_cost == 0) return p.blocks;
  if (decode_cost == 0) return 0;
  return min(max(int(ceilf(p.blocks * decode_cost / (decode_cost + prefill_cost))), 1),
             p.blocks - 1);
}

extern "C" __global__ __launch_bounds__(kPlanThreads) void attn_backend_planner(
    const PlanParams p) {
  __shared__ CostClasses classes;
  classes.clear();
  for (int i = threadIdx.x; i < p.counter_count; i += kPlanThreads) p.counters[i] = 0;

  int tiles = 0;
  for (int first = 0; first < p.requests; first += kPlanThreads) {
    const int request = first + threadIdx.x;
    const int first_tile = running_sum(request < p.requests ? tile_count(p, request) : 0, tiles);
    if (request < p.requests) p.first_query_tile[request] = first_tile;
  }
  if (tiles > p.capacity) __trap();  // the lengths name more queries than the plan's limits allow
  __syncthreads();

  const int request_tiles = tiles;
  // Only the decode path stores contended tokens, so a batch that has any shares nothing.
  const bool contended = p.writes_cache && list_contended_tokens(p);
  if constexpr (kShares) tiles = plan_shared_prefixes(p, tiles, !contended);
  auto query_tile = [&](int index) {
    if (kShares && index >= request_tiles) return p.query_tiles[index];
    const int request = last_at_most(p.first_query_tile, p.requests, index);
    const int shared_keys = kShares && tiles > request_tiles ? p.shared_keys[request] : 0;
    return p.query_tiles[index] =
               describe_tile(p, request, index - p.first_query_tile[request], shared_keys);
  };

  i64 own_key_tiles = 0, own_prefill_cost = 0;
  int own_decode_tiles = 0;
  for (int index = threadIdx.x; index < tiles; index += kPlanThreads) {
    const WorkTile tile = query_tile(index);
    if (tile.team_shift == kPrefillTile) {
      classes.add(prefill_cost(p, tile));
      own_prefill_cost += prefill_cost(p, tile);
    } else {
      own_key_tiles += tile.keys.steps;
      ++own_decode_tiles;
    }
  }
  const i64 key_tiles = sum_over_block(own_key_tiles * p.kv_heads).total;
  const bool may_prefill = p.prefill_tokens > 0;
  const i64 prefill_total = may_prefill ? sum_over_block(own_prefill_cost * p.kv_heads).total : 0;
  const int decode_heads =
      prefill_total > 0 ? sum_over_block(own_decode_tiles * p.kv_heads).total : 0;
  const int heads_per_tile = min(p.kv_heads & -p.kv_heads, 1 << p.decode_warp_shift);
  const float decode_total = float(key_tiles) / (1 << p.decode_warp_shift) * p.decode_step_cost +
                             float(decode_heads) / heads_per_tile * p.decode_tile_cost;
  const int blocks = decode_blocks(p, decode_total, prefill_total);
  if (kShares && threadIdx.x == 0) p.sharing->has_prefill = prefill_total > 0;
  plan_decode(p, tiles, key_tiles, blocks);
  if (!may_prefill) return;
  plan_prefill(p, tiles, classes, blocks, float(prefill_total) / max(p.blocks - blocks, 1));
}
