// Copies tiles of Q, K and V by TMA, straight from where the key source finds them.
#pragma once
#include "attention/scores.cuh"
#include "config.cuh"
#include "kv/padding.cuh"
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

// Each run of a compact cache is one piece of `kRunBytes`. One that no row sees is left out.
template <int kRunBytes>
DEVICE void load_whole_runs(const AttentionParams& p, u32 tile, u32 barrier, int kv_head,
                            KeyPlace place) {
  const u32 wanted = __ballot_sync(kAllLanes, place.page >= 0);
  const char* const own_run = key_tensor(p).row(place, kv_head);
  if (ptx::elect_one()) ptx::mbarrier_arrive_expecting(barrier, __popc(wanted) * kRunBytes);
  UNROLL
  for (int run = 0; run < kTileRuns; ++run) {
    const char* const from = from_lane(own_run, run);
    if (wanted >> run & 1 && ptx::elect_one())
      ptx::load_bytes(tile + run * kRunBytes, from, kRunBytes, barrier);
  }
}

// TMA copies boxes, so the rows of many requests come by cp.async, four lanes to a row.
template <class From, class To>
DEVICE void gather_queries(const AttentionParams& p, const QueryRows& rows, u32 tile) {
  constexpr int kSlabChunks = From::kWidth / 16, kBytes = kHeadSize * sizeof(Query);
  const int tokens = uniform(rows.tokens), first_head = uniform(rows.kv_head) * p.group_size;
  NO_UNROLL
  for (int first = 0; first < tokens; first += 32) {
    const int own_token =
        ptx::load(&p.part_owners[rows.first_token + min(first + lane_index(), tokens - 1)].token);
    const int end_row = min(first + 32, tokens) * p.group_size;
    NO_UNROLL
    for (int first_row = first * p.group_size; first_row < end_row; first_row += 8) {
      const int row = first_row + lane_index() / 4, token = token_of_row(p, row);
      const char* query = p.q +
                          u32(__shfl_sync(kAllLanes, own_token, token % 32)) * p.q_token_stride +
                          u32(first_head + row - token * p.group_size) * p.q_head_stride;
      if (row >= end_row) continue;
      UNROLL
      for (int byte = 0; byte < ceil_div(kBytes, 64) * 64; byte += 64) {
        const int chunk = byte / 16 + lane_index() % 4;
        ptx::copy_async_or_zero(tile + chunk / kSlabChunks * To::kSlabBytes +
                                    From::chunk_offset(row, chunk % kSlabChunks),
                                query + chunk * 16,
                                row_has(kBytes, byte, 64, lane_index() % 4 * 16));
      }
    }
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  ptx::fence_async_proxy();
}

template <class From, class To = From, class Ring>
DEVICE void load_queries(const AttentionParams& p, const TensorMap& map, const QueryRows& rows,
                         Ring& queries) {
  queries.wait_empty();
  if (kShares && uniform(rows.request) == kGathered) {
    gather_queries<From, To>(p, rows, queries.data());
    return queries.publish();
  }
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
