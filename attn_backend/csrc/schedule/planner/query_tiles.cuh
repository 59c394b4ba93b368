// Turns requests into query tiles. A query tile is a work tile that has no KV head yet.
#pragma once
#include "attention/mask.cuh"
#include "schedule/lengths.cuh"
#include "schedule/planner/params.cuh"

constexpr int kPrefillTile = -1;  // marks a query tile's `team_shift`, until it is planned

DEVICE bool takes_prefill_path(const PlanParams& p, int queries) {
  return p.prefill_tokens > 0 && queries > p.decode_tokens;
}

DEVICE int tile_count(const PlanParams& p, int request) {
  const int queries = query_count(p, request);
  return queries == 0 ? 0
                      : ceil_div(queries, takes_prefill_path(p, queries) ? p.prefill_tokens
                                                                         : p.decode_tokens);
}

// Tokens per prefill tile: the fewest warpgroups of 64 rows that need no more tiles than the full
// height does. That evens out a short request's tiles.
DEVICE int prefill_height(const PlanParams& p, int queries) {
  const int tokens = ceil_div(queries, ceil_div(queries, p.prefill_tokens));
  return ceil_div(tokens * p.group_size, 64) * 64 / p.group_size;
}

// Tiles count back from the last query, so that the longest comes first under a causal mask, and
// the one that is not full is the shortest. `steps` counts the key tiles of one warp. The request's
// first `shared_keys` are left to other tiles.
DEVICE WorkTile describe_tile(const PlanParams& p, int request, int index, int shared_keys = 0) {
  const Lengths lengths(p, request);
  const int queries = lengths.rows;
  const bool prefill = takes_prefill_path(p, queries);
  const int height = prefill ? prefill_height(p, queries) : p.decode_tokens;
  const int end = queries - index * height, begin = max(end - height, 0);

  WorkTile tile = {};
  auto& [rows, keys, team_shift] = tile;
  rows.request = request;
  rows.first_token = lengths.first_row + begin;
  rows.tokens = end - begin;
  rows.live_tokens = min(max(lengths.queries - begin, 0), rows.tokens);
  keys.origin = p.cu_seqlens_k ? lengths.first_key : request;
  keys.valid = {max(lengths.keys.begin, shared_keys), lengths.keys.end};
  rows.diagonal = lengths.diagonal() + begin;
  const Mask mask(p, tile);
  keys.valid.begin = mask.visible(-begin).begin;

  // A tile that sees nothing still takes a step, so that its rows are written like any others.
  const Span seen = mask.seen_by_any();
  const int alignment = prefill ? p.prefill_alignment : kRunKeys;
  keys.first = seen.begin / alignment * alignment;
  keys.steps = max(ceil_div(seen.end - keys.first, prefill ? p.prefill_keys : p.decode_keys), 1);
  team_shift = prefill ? kPrefillTile : 0;
  return tile;
}
