// Turns requests into tiles of queries. A tile is a unit that has yet to be given its KV head.
#pragma once
#include "common/mask.cuh"
#include "plan/params.cuh"

constexpr int kPrefillTile = -1;  // in `team_shift`, which no tile has yet

DEVICE int query_count(const PlanParams& p, int request) {
  return p.cu_seqlens_q ? max(p.cu_seqlens_q[request + 1] - p.cu_seqlens_q[request], 0)
                        : p.padded_queries;
}

DEVICE bool takes_prefill_path(const PlanParams& p, int queries) {
  return p.prefill_tokens > 0 && queries > p.decode_tokens;
}

DEVICE int tile_count(const PlanParams& p, int request) {
  const int queries = query_count(p, request);
  return queries == 0 ? 0
                      : ceil_div(queries, takes_prefill_path(p, queries) ? p.prefill_tokens
                                                                         : p.decode_tokens);
}

// The fewest whole warpgroups that need no more tiles, which evens out a short request's tiles.
DEVICE int prefill_height(const PlanParams& p, int queries) {
  const int tokens = ceil_div(queries, ceil_div(queries, p.prefill_tokens));
  return ceil_div(tokens * p.group_size, 64) * 64 / p.group_size;
}

// Tiles count back from the last query, so that the longest comes first under a causal mask, and
// the one that is not full is the shortest. `steps` counts the key tiles of one warp.
DEVICE Unit describe_tile(const PlanParams& p, int request, int index) {
  const int queries = query_count(p, request);
  const bool prefill = takes_prefill_path(p, queries);
  const int height = prefill ? prefill_height(p, queries) : p.decode_tokens;
  const int end = queries - index * height, begin = max(end - height, 0);
  const int used = p.seqused_q ? min(max(p.seqused_q[request], 0), queries) : queries;

  Unit tile = {};
  tile.request = request;
  tile.first_token = (p.cu_seqlens_q ? p.cu_seqlens_q[request] : 0) + begin;
  tile.tokens = end - begin;
  tile.live_tokens = min(max(used - begin, 0), tile.tokens);
  tile.key_base = p.cu_seqlens_k ? p.cu_seqlens_k[request] : 0;
  tile.key_end = p.cu_seqlens_k ? p.cu_seqlens_k[request + 1] - tile.key_base : p.padded_keys;
  if (p.seqused_k) tile.key_end = min(tile.key_end, p.seqused_k[request]);
  tile.key_begin = p.leftpad_k ? max(p.leftpad_k[request], 0) : 0;
  tile.diagonal = tile.key_end - used + begin;
  const Mask mask(tile, p.window_left, p.window_right);
  tile.key_begin = mask.visible(-begin).begin;

  // A tile that sees nothing still takes a step, so that its rows are written like any others.
  const Span seen = mask.seen_by_any(0, tile.live_tokens - 1);
  const int alignment = prefill ? p.prefill_alignment : kGroupKeys;
  tile.first_key = seen.begin / alignment * alignment;
  tile.steps =
      max(ceil_div(seen.end - tile.first_key, prefill ? p.prefill_keys : p.decode_keys), 1);
  tile.team_shift = prefill ? kPrefillTile : 0;
  return tile;
}
