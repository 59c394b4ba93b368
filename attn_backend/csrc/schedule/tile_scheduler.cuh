// The order in which a block takes prefill work: its stream-K range of the split tiles, then its
// statically assigned tiles, then tiles from an atomic counter.
#pragma once
#include "config.cuh"
#include "params.cuh"
#include "ptx/sync.cuh"
#include "schedule/stream_k.cuh"

struct PrefillPlan {
  int range_items;
  TileQueue queue;
  // How many blocks share the static assignment, and this one's index among them, or below 0.
  int blocks, block;
};

DEVICE StreamKReader prefill_range(const AttentionParams& p) {
  return {p.prefill_ranges + blockIdx.x, p.prefill_tiles};
}

DEVICE PrefillPlan read_prefill_plan(const AttentionParams& p) {
  const int range_items = prefill_range(p).items();
  const TileQueue queue = ptx::load(p.queue);
  return {range_items, queue, int(gridDim.x) - queue.first_rank,
          ptx::load(&prefill_range(p).range->rank) - queue.first_rank};
}

// Takes the next of `tiles` from the atomic counter. Each block also draws one index past the end,
// and the last such draw wraps the counter to zero, ready for the next launch.
DEVICE int count_next_tile(const AttentionParams& p, int tiles) {
  return uniform(lane_index() == 0 ? ptx::increment(p.tile_counter, tiles + gridDim.x - 1) : 0);
}

// The persistent loop. `worker` has:
// - `accept(item)`, called for each work item, and finally with one of no steps;
// - `complete(is_last)`, called after each real item. `is_last` is true only if none can follow;
// - `next_tile(tiles)`, which must call `count_next_tile` in one warp.
template <class Worker>
DEVICE void schedule_prefill(const AttentionParams& p, const PrefillPlan& plan, Worker& worker) {
  const auto& [range_items, queue, blocks, block] = plan;
  NO_UNROLL
  for (int count = 0;; ++count) {
    if (count < range_items) {
      worker.accept(prefill_range(p).item(count));
    } else {
      int index = assigned_tile(count - range_items, block, blocks);
      if (block < 0 || index >= queue.assigned) {
        const int unassigned = queue.tiles - queue.assigned;
        index = queue.assigned + (unassigned == 0 ? 0 : worker.next_tile(unassigned));
      }
      if (index >= queue.tiles) return worker.accept({});
      worker.accept(WorkItem::whole(ptx::load(p.prefill_tiles + queue.first_tile + index)));
    }
    worker.complete(count + 1 >= range_items && queue.tiles == 0);
  }
}
