// The warps that copy Q, K and V.
#pragma once
#include "kernels/sm90/loads.cuh"
#include "kernels/sm90/mla/layout.cuh"

namespace sm90::mla {

DEVICE void run_query_loader(const AttentionParams& p, const TensorMap& map) {
  QueryRing queries;
  ptx::prefetch_tensor_map(map);
  ptx::wait_for_previous_kernel();
  for (WorkRing ring;; ring.release()) {
    const WorkTile& work = ring.wait_for_tile();
    if (uniform(work.keys.steps) == 0) return;
    load_queries<StoredTile<Query>, KeyTile>(p, map, work.rows, queries);
  }
}

template <class TileRing>
DEVICE void run_tile_loader(const AttentionParams& p, const TensorMap& map) {
  TileRing tiles;
  ptx::prefetch_tensor_map(map);
  ptx::wait_for_previous_kernel();
  for (WorkRing ring;; ring.release()) {
    const WorkTile& work = ring.wait_for_tile();
    const int steps = uniform(work.keys.steps);
    if (steps == 0) return;
    // A latent cache has one head. A tile's `kv_head` only says which of the query heads it has.
    const int kv_head = kLatent ? 0 : uniform(work.rows.kv_head);
    for_each_key_tile(p, work, steps, [&](int, KeyPlace place, int steps_left) {
      if (same<TileRing, KeyRing>) report_progress(steps, steps_left);
      tiles.wait_empty();
      load_runs<StoredTile<BoxedCache>, KeyTile>(tiles.data(), map, tiles.full(), kv_head, place);
      tiles.advance();
    });
  }
}

}  // namespace sm90::mla
