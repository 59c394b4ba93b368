// The warps that copy Q, K and V.
#pragma once
#include "prefill/boxes.cuh"
#include "wide/layout.cuh"

namespace wide {

DEVICE void load_all_queries(const AttentionParams& p, const TensorMap& map) {
  QueryRing queries;
  ptx::prefetch_tensor_map(map);
  ptx::wait_for_previous_kernel();
  for (PieceRing pieces;; pieces.release()) {
    const Unit& unit = prefill::next_piece(pieces).unit;
    if (uniform(unit.steps) == 0) return;
    prefill::load_queries<StoredTile<Query>, WideTile>(p, map, unit, queries);
  }
}

template <class TileRing>
DEVICE void load_all_tiles(const AttentionParams& p, const TensorMap& map) {
  TileRing tiles;
  ptx::prefetch_tensor_map(map);
  ptx::wait_for_previous_kernel();
  for (PieceRing pieces;; pieces.release()) {
    const Unit& unit = prefill::next_piece(pieces).unit;
    const int steps = uniform(unit.steps);
    if (steps == 0) return;
    // A latent cache has one head. A unit's `kv_head` only says which of the query heads it has.
    const int kv_head = kLatent ? 0 : uniform(unit.kv_head);
    const Span wanted =
        Mask(unit, p.window_left, p.window_right).seen_by_any(0, unit.live_tokens - 1);
    int key = prefill::top_key(unit);
    KeyPlace place = prefill::find_groups(p, unit, wanted, key);
    NO_UNROLL
    for (int left = steps; left > 0; --left) {
      key -= kPrefillKeys;
      const KeyPlace next_place = prefill::find_groups(p, unit, wanted, key);
      if (same<TileRing, KeyRing>) prefill::announce_the_end(steps, left);
      tiles.wait_empty();
      prefill::load_groups<StoredTile<Cache>, WideTile>(tiles.data(), map, tiles.full(), kv_head,
                                                        place);
      tiles.advance();
      place = next_place;
    }
  }
}

}  // namespace wide
