// Copies tiles of Q, K and V by TMA, straight from where the key source finds them.
#pragma once
#include "attention/scores.cuh"
#include "kv/source.cuh"
#include "pipeline/tile.cuh"
#include "ptx/sync.cuh"
#include "ptx/tma.cuh"

// All three are [page or request, token, head, column].
struct TensorMaps {
  TensorMap q, k, v;
};

namespace sm90 {

constexpr int kTileRuns = kPrefillKeys / kRunKeys;

// Calls `load(key, place, steps_left)` for each of a work tile's key tiles. Lane i has the place of
// the tile's i-th run, which is looked up a step ahead. A run that no row sees is on page -1, where
// TMA reads zeros.
template <class Load>
DEVICE void for_each_key_tile(const AttentionParams& p, const WorkTile& work, int steps,
                              Load load) {
  const Span wanted = Mask(p, work).seen_by_any();
  auto find = [&](int tile_key) {
    const KeyLookup lookup = {lane_index() < kTileRuns ? wanted : Span{}, work.keys.origin};
    return lookup.find(p, tile_key + lane_index() * kRunKeys, kRunKeys, {-1, 0});
  };
  int key = work.keys.top(kPrefillKeys);
  KeyPlace place = find(key);
  NO_UNROLL
  for (int left = steps; left > 0; --left, key -= kPrefillKeys) {
    const KeyPlace next_place = find(key - kPrefillKeys);
    load(key, place, left);
    place = next_place;
  }
}

// One box for each run and slab. The boxes of tile `From` land where those of `To` start, which
// leaves room to dequantise them in place.
template <class From, class To = From>
DEVICE void load_runs(u32 tile, const TensorMap& map, u32 barrier, int kv_head, KeyPlace place) {
  if (ptx::elect_one()) ptx::mbarrier_arrive_expecting(barrier, From::kBytes);
  UNROLL
  for (int run = 0; run < kTileRuns; ++run) {
    const int page = __shfl_sync(kAllLanes, place.page, run);
    const int token = __shfl_sync(kAllLanes, place.token, run);
    if (ptx::elect_one()) {
      UNROLL
      for (int slab = 0; slab < From::kSlabs; ++slab)
        ptx::load_box(tile + slab * To::kSlabBytes + run * kRunKeys * To::kWidth, map, barrier,
                      slab * From::kSlabColumns, kv_head, token, page);
    }
  }
}

template <class From, class To = From, class Ring>
DEVICE void load_queries(const AttentionParams& p, const TensorMap& map, const QueryRows& rows,
                         Ring& queries) {
  queries.wait_empty();
  if (ptx::elect_one()) {
    const int box_rows = token_of_row(p, From::kSlabBytes / From::kWidth) * p.group_size;
    ptx::mbarrier_arrive_expecting(queries.full(), box_rows * From::kRowBytes);
    UNROLL
    for (int slab = 0; slab < From::kSlabs; ++slab)
      ptx::load_box(queries.data() + slab * To::kSlabBytes, map, queries.full(),
                    slab * From::kSlabColumns, rows.kv_head * p.group_size, rows.first_token,
                    p.padded_queries ? rows.request : 0);
  }
  queries.advance();
}

}  // namespace sm90
