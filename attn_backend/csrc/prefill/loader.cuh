// The warps that keep the rings of Q, K and V full.
#pragma once
#include "prefill/boxes.cuh"
#include "prefill/layout.cuh"

namespace prefill {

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
      load_queries<QueryTile>(p, maps.q, unit, queries);
      continue;
    }

    const Span wanted =
        Mask(unit, p.window_left, p.window_right).seen_by_any(0, unit.live_tokens - 1);
    auto find = [&](int tile_key) { return find_groups(p, unit, wanted, tile_key); };

    int tile_key = top_key(unit);
    KeyPlace place = find(tile_key);
    NO_UNROLL
    for (int left = steps; left > 0; --left, tile_key -= kPrefillKeys) {
      const KeyPlace next_place = find(tile_key - kPrefillKeys);
      if constexpr (kKeys) {
        announce_the_end(steps, left);
        keys.wait_empty();
        load_groups<CachedKeyTile>(keys.data(), maps.k, keys.full(), kv_head, place);
        keys.advance();
      }
      if (kQueries && left == steps) load_queries<QueryTile>(p, maps.q, unit, queries);
      if constexpr (kValues) {
        const Span live = {unit.key_begin, unit.key_end};
        // A tile with dead slots in it lands apart, to be mended. The wideners mend their own.
        const bool ragged =
            !kWidenValues &&
            __any_sync(
                kAllLanes,
                place.page >= 0 && !live.covers(tile_key + lane_index() * kGroupKeys, kGroupKeys));
        values.wait_empty();
        load_groups<CachedValueTile>(values.data(), maps.v, ragged ? kValuesLanded : values.full(),
                                     kv_head, place);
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
