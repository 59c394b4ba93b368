// Plans the decode path: divides each query tile's KV heads among work tiles, and balances those by
// stream-K.
#pragma once
#include "schedule/planner/query_tiles.cuh"
#include "schedule/planner/stream_k.cuh"

// The log2 of the KV heads in a work tile: as many as fit `fair_tiles`, a block's mean number of
// key tiles. More would split the work tile into many large partial results. Fewer would add work
// tiles, and make warps combine their results.
DEVICE int head_shift(const PlanParams& p, int key_tiles, i64 fair_tiles) {
  const i64 most_tiles = max(fair_tiles * 4 / 3, i64(1) << p.decode_warp_shift);
  int shift = 0;
  while (shift < p.decode_warp_shift && p.kv_heads % (2 << shift) == 0 &&
         i64(key_tiles) * (2 << shift) <= most_tiles)
    ++shift;
  return shift;
}

// `key_tiles` is the total over all decode query tiles and KV heads.
DEVICE void plan_decode(const PlanParams& p, int query_tiles, i64 key_tiles, int blocks) {
  __shared__ int longest;
  if (threadIdx.x == 0) longest = 0;
  const i64 fair_tiles = key_tiles / max(blocks, 1);
  int count = 0;
  i64 total = 0;
  for (int first = 0; key_tiles > 0 && first < query_tiles; first += kPlanThreads) {
    const int index = first + threadIdx.x;
    WorkTile tile = index < query_tiles ? p.query_tiles[index] : WorkTile{};
    const int shift = head_shift(p, tile.keys.steps, fair_tiles);
    const int tiles =
        index < query_tiles && tile.team_shift != kPrefillTile ? p.kv_heads >> shift : 0;
    tile.team_shift = p.decode_warp_shift - shift;
    tile.keys.steps = ceil_div(tile.keys.steps, 1 << tile.team_shift);
    const int cost = tile.keys.steps * p.decode_step_cost + p.decode_tile_cost;
    const int first_tile = running_sum(tiles, count);
    const i64 start = running_sum(i64(tiles) * cost, total);
    for (int i = 0; i < tiles; ++i) {
      tile.rows.kv_head = i << shift;
      p.decode_tiles[first_tile + i] = tile;
      p.starts[first_tile + i] = start + i64(i) * cost;
    }
    if (tiles > 0) atomicMax(&longest, cost);
  }
  if (threadIdx.x == 0) p.starts[count] = total;
  __syncthreads();
  // Most of the SMs are enough to saturate memory, so some may idle. Beside prefill, decode has
  // only some of the SMs to begin with.
  const float least_fill = blocks < p.blocks ? 0.95f : 0.7f;
  const StreamK stream_k = {p.decode_tiles,
                            p.starts,
                            count,
                            p.decode_keys,
                            longest,
                            p.decode_step_cost,
                            p.decode_tile_cost,
                            p.decode_merge_cost,
                            p.decode_split_cost,
                            least_fill,
                            p.max_splits};
  stream_k.assign(p, p.decode_ranges, 0, blocks);
}
