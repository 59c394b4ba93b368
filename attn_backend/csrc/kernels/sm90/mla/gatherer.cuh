// The two warps that copy indexed keys. TMA copies boxes, so these rows come by cp.async, and land
// just where a box would put them.
#pragma once
#include "kernels/sm90/mla/layout.cuh"
#include "kv/sources/indexed.cuh"

namespace sm90::mla {

// Copies 128 bytes of `row`, a chunk to each of eight lanes. They fill one slab, or two of codes.
template <class T>
DEVICE void gather_line(u32 tile, int first_slab, int row, const char* from, bool present) {
  using Box = Tile<T, kRunKeys, 64>;
  constexpr int kSlabChunks = Box::kWidth / 16;
  const int chunk = lane_index() % 8, slab = first_slab + chunk / kSlabChunks;
  if (first_slab + 8 / kSlabChunks <= OperandTile::kSlabs || slab < OperandTile::kSlabs)
    ptx::copy_async_or_zero(tile + slab * OperandTile::kSlabBytes +
                                row / kRunKeys * kRunKeys * OperandTile::kWidth +
                                Box::chunk_offset(row % kRunKeys, chunk % kSlabChunks),
                            from + 16 * chunk, present);
}

// Copies 32 rows from `first_row` on, of which each lane knows one.
DEVICE void gather_rows(u32 tile, int first_row, const char* own_row, u32 present) {
  constexpr bool kHasRope = same<Cache, DsMla>;
  constexpr int kSlabBytes = 64 * sizeof(BoxedCache), kBoxedSlabs = OperandTile::kSlabs - kHasRope;
  NO_UNROLL
  for (int row = lane_index() / 8, pass = 0; pass < 8; ++pass, row += 4) {
    const char* const from = from_lane(own_row, row);
    const bool exists = present >> row & 1;
    UNROLL
    for (int slab = 0; slab < kBoxedSlabs; slab += 128 / kSlabBytes)
      gather_line<BoxedCache>(tile, slab, first_row + row, from + slab * kSlabBytes, exists);
    if constexpr (kHasRope)
      gather_line<bf16>(tile, kBoxedSlabs, first_row + row, from + Format<DsMla>::kRopeByte,
                        exists);
  }
  if constexpr (kHasRope) {
    const int row = first_row + lane_index();
    ptx::copy_async_or_zero(tile + row / kRunKeys * kRunKeys * OperandTile::kWidth +
                                kScalesAfterRun + row % kRunKeys * 16,
                            own_row + Format<DsMla>::kCodeBytes, present >> lane_index() & 1);
  }
}

// One bulk prefetch for each row would hold up the copies.
DEVICE void prefetch_row(const char* row) {
  UNROLL
  for (int byte = 0; byte < kRowBytes + 127 * (kRowBytes % 128 > 0); byte += 128)
    ptx::prefetch_to_l2(row + least(byte, kRowBytes - 1));
}

// A warp copies half of each tile, and each lane looks up one row. The ring holds only two tiles.
// If they are quantised, that is too few bytes in flight to saturate memory, so the next tile is
// prefetched into L2.
DEVICE void run_gatherer(const AttentionParams& p, int half) {
  KeyRing tiles;
  ptx::wait_for_previous_kernel();
  for (WorkRing ring;; ring.release()) {
    const KeyRange& keys = ring.wait_for_tile().keys;
    const int steps = uniform(keys.steps);
    if (steps == 0) break;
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
      ptx::track_copies(tiles.full());
      tiles.publish();

      row = IndexedKeys::row(p, next_slot), exists = IndexedKeys::exists(p, next_slot);
      next_slot = slot_of(left - 2);
      if (CacheFormat::kQuantised && exists) prefetch_row(row);
    }
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

}  // namespace sm90::mla
