// Plans the decode path: gives each tile's KV heads to units, and cuts them into equal shares.
#pragma once
#include "plan/line.cuh"
#include "plan/tiles.cuh"

// As many heads as fit a block's fair share go into one unit. More would cut the unit into many
// wide pieces, and fewer would add units and make warps combine their results.
DEVICE int head_shift(const PlanParams& p, int key_tiles, i64 fair_tiles) {
  const i64 most_tiles = max(fair_tiles * 4 / 3, i64(1) << p.decode_warp_shift);
  int shift = 0;
  while (shift < p.decode_warp_shift && p.kv_heads % (2 << shift) == 0 &&
         i64(key_tiles) * (2 << shift) <= most_tiles)
    ++shift;
  return shift;
}

// `key_tiles` counts those of all decode tiles and heads.
DEVICE void plan_decode(const PlanParams& p, int tiles, i64 key_tiles, int blocks) {
  __shared__ int longest;
  if (threadIdx.x == 0) longest = 0;
  const i64 fair_tiles = key_tiles / max(blocks, 1);
  int count = 0;
  i64 total = 0;
  for (int first = 0; key_tiles > 0 && first < tiles; first += kPlanThreads) {
    const int index = first + threadIdx.x;
    Unit unit = index < tiles ? p.tiles[index] : Unit{};
    const int shift = head_shift(p, unit.steps, fair_tiles);
    const int units = index < tiles && unit.team_shift != kPrefillTile ? p.kv_heads >> shift : 0;
    unit.team_shift = p.decode_warp_shift - shift;
    unit.steps = ceil_div(unit.steps, 1 << unit.team_shift);
    const int cost = unit.steps * p.decode_step_cost + p.decode_unit_cost;
    const int first_unit = running_sum(units, count);
    const i64 start = running_sum(i64(units) * cost, total);
    for (int i = 0; i < units; ++i) {
      unit.kv_head = i << shift;
      p.decode_units[first_unit + i] = unit;
      p.line[first_unit + i] = start + i64(i) * cost;
    }
    if (units > 0) atomicMax(&longest, cost);
  }
  if (threadIdx.x == 0) p.line[count] = total;
  __syncthreads();
  // Most of the card is enough to keep the memory busy. Beside prefill, decode has no such slack.
  const float least_fill = blocks < p.blocks ? 0.95f : 0.7f;
  const Line line = {p.decode_units,
                     p.line,
                     count,
                     longest,
                     p.decode_step_cost,
                     p.decode_unit_cost,
                     p.decode_merge_cost,
                     p.decode_piece_cost,
                     least_fill,
                     p.max_splits};
  line.share_out(p, p.decode_shares, 0, blocks);
}
