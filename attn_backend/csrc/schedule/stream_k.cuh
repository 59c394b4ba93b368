// Reads a block's stream-K range.
#pragma once
#include "ptx/memory.cuh"
#include "schedule/work.cuh"

struct StreamKReader {
  const StreamKRange* range;
  const WorkTile* tiles;

  DEVICE int items() const { return ptx::load(&range->items); }

  // The range holds a copy of its first tile, so that a block starts after one load, and not after
  // two that depend on each other.
  DEVICE WorkTile tile(int index) const {
    return ptx::load(index == 0             ? &range->first.tile
                     : index == items() - 1 ? &range->last.tile
                                            : tiles + ptx::load(&range->first_tile) + index);
  }

  DEVICE WorkItem item(int index) const {
    WorkItem item = {tile(index), ptx::load(index == 0 ? &range->first.split : &range->last.split)};
    if (index > 0 && index < items() - 1) item.split.count = 1;
    return item;
  }
};
