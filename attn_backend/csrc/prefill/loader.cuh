// The warps that copy Q, K and V by TMA, straight from the pages.
#pragma once
#include "common/paging.cuh"
#include "prefill/layout.cuh"
#include "ptx/tma.cuh"

// All three are [page or request, token, head, column].
struct TensorMaps {
  TensorMap q, k, v;
};

namespace prefill {

constexpr int kTileGroups = kPrefillKeys / kGroupKeys;

// Each lane passes the place of one group of keys.
DEVICE void load_groups(u32 tile, const TensorMap& map, u32 barrier, int kv_head, KeyPlace place) {
  if (ptx::elect_one()) ptx::mbarrier_arrive_expecting(barrier, CacheTile::kBytes);
  UNROLL
  for (int group = 0; group < kTileGroups; ++group) {
    const int page = __shfl_sync(kAllLanes, place.page, group);
    const int token = __shfl_sync(kAllLanes, place.token, group);
    if (ptx::elect_one()) {
      UNROLL
      for (int slab = 0; slab < CacheTile::kSlabs; ++slab)
        ptx::load_box(tile + slab * CacheTile::kSlabBytes + group * kGroupKeys * CacheTile::kWidth,
                      map, barrier, slab * CacheTile::kSlabColumns, kv_head, token, page);
    }
  }
}

DEVICE void load_queries(const AttentionParams& p, const TensorMap& map, const Unit& unit,
                         QueryRing& queries) {
  queries.wait_empty();
  if (ptx::elect_one()) {
    const int rows = token_of_row(p, kRows) * p.group_size;
    ptx::mbarrier_arrive_expecting(queries.full(), rows * QueryTile::kRowBytes);
    UNROLL
    for (int slab = 0; slab < QueryTile::kSlabs; ++slab)
      ptx::load_box(queries.data() + slab * QueryTile::kSlabBytes, map, queries.full(),
                    slab * QueryTile::kSlabColumns, unit.kv_head * p.group_size, unit.first_token,
                    p.padded_queries ? unit.request : 0);
  }
  queries.advance();
}

template <bool kQueries, bool kKeys, bool kValues>
DEVICE void run_loader(const AttentionParams& p, const TensorMaps& maps) {
  PieceRing pieces;
  QueryRing queries;
  Either<kWidenKeys, NarrowKeyRing, KeyRing> keys;
  Either<kWidenValues, NarrowValueRing, ValueRing> values;
  u32 landed_lap = 0;

  if (kQueries) ptx::prefetch_tensor_map(maps.q);
  if (kKeys) ptx::prefetch_tensor_map(maps.k);
  if (kValues) ptx::prefetch_tensor_map(maps.v);

  ptx::wait_for_previous_kernel();

  for (;; pieces.release()) {
    const Unit& unit = next_piece(pieces).unit;
    const int steps = uniform(unit.steps), kv_head = uniform(unit.kv_head);
    if (steps == 0) return;
    if constexpr (!kKeys && !kValues) {
      load_queries(p, maps.q, unit, queries);
      continue;
    }

    // A page outside the tensor fills a group that the unit does not see with zeros.
    const Span wanted =
        Mask(unit, p.window_left, p.window_right).seen_by_any(0, unit.live_tokens - 1);
    auto find = [&](int tile_key) {
      const int key = tile_key + lane_index() * kGroupKeys;
      const bool needed = lane_index() < kTileGroups && wanted.meets(key, kGroupKeys);
      return needed ? locate(p, unit.request, unit.key_base, key) : KeyPlace{-1, 0};
    };

    int tile_key = top_key(unit);
    KeyPlace place = find(tile_key);
    NO_UNROLL
    for (int left = steps; left > 0; --left, tile_key -= kPrefillKeys) {
      const KeyPlace next_place = find(tile_key - kPrefillKeys);
      if constexpr (kKeys) {
        if (left == kLeadSteps && steps > kLeadSteps && ptx::elect_one())
          ptx::mbarrier_arrive(kNearlyDone);
        keys.wait_empty();
        load_groups(keys.data(), maps.k, keys.full(), kv_head, place);
        keys.advance();
      }
      if (kQueries && left == steps) load_queries(p, maps.q, unit, queries);
      if constexpr (kValues) {
        const Span live = {unit.key_begin, unit.key_end};
        // A tile with dead slots in it lands apart, to be mended. The wideners mend their own.
        const bool ragged =
            !kWidenValues &&
            __any_sync(
                kAllLanes,
                place.page >= 0 && !live.covers(tile_key + lane_index() * kGroupKeys, kGroupKeys));
        values.wait_empty();
        load_groups(values.data(), maps.v, ragged ? kValuesLanded : values.full(), kv_head, place);
        if (ragged) {
          ptx::mbarrier_wait(kValuesLanded, landed_lap);
          landed_lap ^= 1;
          zero_dead_values<8>(values.data(), tile_key, live, 0);
          ptx::fence_async_proxy();
          values.publish();
        } else {
          values.advance();
        }
      }
      place = next_place;
    }
  }
}

}  // namespace prefill
