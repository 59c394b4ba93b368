// Copies tiles of Q, K and V by TMA, straight from the pages.
#pragma once
#include "common/paging.cuh"
#include "prefill/tile.cuh"
#include "ptx/sync.cuh"
#include "ptx/tma.cuh"

// All three are [page or request, token, head, column].
struct TensorMaps {
  TensorMap q, k, v;
};

namespace prefill {

constexpr int kTileGroups = kPrefillKeys / kGroupKeys;

// The place of one group of a tile's keys, in each lane. A page outside the tensor fills a group
// that the unit does not see with zeros.
DEVICE KeyPlace find_groups(const AttentionParams& p, const Unit& unit, Span wanted, int tile_key) {
  const int key = tile_key + lane_index() * kGroupKeys;
  const bool needed = lane_index() < kTileGroups && wanted.meets(key, kGroupKeys);
  return needed ? locate(p, unit.request, unit.key_base, key) : KeyPlace{-1, 0};
}

// The boxes of tile `From` land where those of `To` start, which leaves room to widen them.
template <class From, class To = From>
DEVICE void load_groups(u32 tile, const TensorMap& map, u32 barrier, int kv_head, KeyPlace place) {
  if (ptx::elect_one()) ptx::mbarrier_arrive_expecting(barrier, From::kBytes);
  UNROLL
  for (int group = 0; group < kTileGroups; ++group) {
    const int page = __shfl_sync(kAllLanes, place.page, group);
    const int token = __shfl_sync(kAllLanes, place.token, group);
    if (ptx::elect_one()) {
      UNROLL
      for (int slab = 0; slab < From::kSlabs; ++slab)
        ptx::load_box(tile + slab * To::kSlabBytes + group * kGroupKeys * To::kWidth, map, barrier,
                      slab * From::kSlabColumns, kv_head, token, page);
    }
  }
}

template <class From, class To = From, class Ring>
DEVICE void load_queries(const AttentionParams& p, const TensorMap& map, const Unit& unit,
                         Ring& queries) {
  queries.wait_empty();
  if (ptx::elect_one()) {
    const int rows = token_of_row(p, From::kSlabBytes / From::kWidth) * p.group_size;
    ptx::mbarrier_arrive_expecting(queries.full(), rows * From::kRowBytes);
    UNROLL
    for (int slab = 0; slab < From::kSlabs; ++slab)
      ptx::load_box(queries.data() + slab * To::kSlabBytes, map, queries.full(),
                    slab * From::kSlabColumns, unit.kv_head * p.group_size, unit.first_token,
                    p.padded_queries ? unit.request : 0);
  }
  queries.advance();
}

}  // namespace prefill
