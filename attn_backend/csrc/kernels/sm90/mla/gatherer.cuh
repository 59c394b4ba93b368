// The two warps that copy indexed keys. TMA copies boxes, so these rows come by cp.async, and land
// just where a box would put them.
#pragma once
#include "kernels/sm90/mla/layout.cuh"
#include "kv/sources/indexed.cuh"
#include "ptx/tma.cuh"

namespace sm90::mla {

// Copies one slab's columns of `row`, a chunk to a lane.
template <class T>
DEVICE void gather_slab(u32 tile, int slab, int row, const char* from, bool present) {
  using Box = Tile<T, kRunKeys, 64>;
  const int chunk = lane_index() % (Box::kWidth / 16);
  ptx::copy_async_or_zero(tile + slab * OperandTile::kSlabBytes +
                              row / kRunKeys * kRunKeys * OperandTile::kWidth +
                              Box::chunk_offset(row % kRunKeys, chunk),
                          from + 16 * chunk, present);
}

// Copies 32 rows from `first_row` on, of which each lane knows one.
DEVICE void gather_rows(u32 tile, int first_row, const char* own_row, u32 present) {
  constexpr bool kHasRope = same<Cache, DsMla>;
  constexpr int kSlabBytes = 64 * sizeof(BoxedCache), kRowLanes = kSlabBytes / 16;
  NO_UNROLL
  for (int pass = 0; pass < kRowLanes; ++pass) {
    const int row = pass * (32 / kRowLanes) + lane_index() / kRowLanes;
    const char* const from = from_lane(own_row, row);
    UNROLL
    for (int slab = 0; slab < OperandTile::kSlabs - kHasRope; ++slab)
      gather_slab<BoxedCache>(tile, slab, first_row + row, from + slab * kSlabBytes,
                              present >> row & 1);
  }
  if constexpr (kHasRope) {
    NO_UNROLL
    for (int pass = 0; pass < 8; ++pass) {
      const int row = pass * 4 + lane_index() / 8;
      gather_slab<bf16>(tile, OperandTile::kSlabs - 1, first_row + row,
                        from_lane(own_row, row) + Format<DsMla>::kRopeByte, present >> row & 1);
    }
    const int row = first_row + lane_index();
    ptx::copy_async_or_zero(tile + row / kRunKeys * kRunKeys * OperandTile::kWidth +
                                kScalesAfterRun + row % kRunKeys * 16,
                            own_row + Format<DsMla>::kCodeBytes, present >> lane_index() & 1);
  }
}

// A warp copies half of each tile, and a lane knows one row. The ring has room for only two tiles,
// so the next one waits in L2.
DEVICE void run_gatherer(const AttentionParams& p, int half) {
  KeyRing tiles;
  ptx::wait_for_previous_kernel();
  for (WorkRing ring;; ring.release()) {
    const KeyRange& keys = ring.wait_for_tile().keys;
    const int steps = uniform(keys.steps);
    if (steps == 0) return;
    auto slot_of = [&](int steps_left) {
      const int key = keys.first + (steps_left - 1) * kPrefillKeys + 32 * half + lane_index();
      return IndexedKeys::slot(p, keys, steps_left > 0 ? key : -1);
    };
    const u32 slot = slot_of(steps);
    u32 next_slot = slot_of(steps - 1);
    const char* row = IndexedKeys::row(p, slot);
    bool exists = IndexedKeys::exists(p, slot);
    NO_UNROLL
    for (int left = steps; left > 0; --left) {
      const u32 present = __ballot_sync(kAllLanes, exists);
      tiles.wait_empty();
      if (half == 0) report_progress(steps, left);
      if (lane_index() == 0) reinterpret_cast<u32*>(&present_keys(tiles))[half] = present;
      gather_rows(tiles.data(), 32 * half, row, present);
      ptx::commit_copies();

      row = IndexedKeys::row(p, next_slot), exists = IndexedKeys::exists(p, next_slot);
      next_slot = slot_of(left - 2);
      if (exists) ptx::prefetch_bytes(row, kRowBytes);
      ptx::wait_for_copies<0>();
      ptx::fence_async_proxy();
      tiles.publish();
    }
  }
}

}  // namespace sm90::mla
