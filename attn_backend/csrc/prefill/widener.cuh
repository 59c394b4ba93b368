// The warps that widen tiles of an FP8 cache to 16 bits, once for all consumers.
#pragma once
#include "prefill/layout.cuh"

namespace prefill {

// A quarter-warp takes one chunk of eight rows, which the swizzles spread over all banks.
template <class T, int kColumns, class Narrow, class Wide>
DEVICE void widen_tile(Narrow& narrow, Wide& wide, int warp) {
  using CacheTile = Tile<Cache, kPrefillKeys, kColumns>;
  using WideTile = Tile<T, kPrefillKeys, kColumns>;
  constexpr int kRowsAtOnce = 8 * kWidenerWarps, kPasses = kPrefillKeys / kRowsAtOnce;
  constexpr int kAhead = 3;  // loads in flight, within the producer's few registers
  const int row = warp * 8 + lane_index() % 8;
  narrow.wait_full();
  wide.wait_empty();
  NO_UNROLL
  for (int chunk = lane_index() / 8; chunk < kColumns / 16; chunk += 4) {
    const u32 from = narrow.data() + CacheTile::chunk_offset(row, chunk);
    const u32 to = wide.data() + WideTile::chunk_offset(row, 2 * chunk);
    uint4 loaded[kPasses];
    UNROLL
    for (int pass = 1 - kAhead; pass < kPasses; ++pass) {
      const int ahead = pass + kAhead - 1;
      if (ahead < kPasses)
        loaded[ahead] = ptx::shared_at<uint4>(from + ahead * kRowsAtOnce * CacheTile::kWidth);
      if (pass < 0) continue;
      store_widened<T>(to, pass * kRowsAtOnce * WideTile::kWidth, loaded[pass]);
    }
  }
  narrow.release();
}

template <class Wide>
DEVICE void publish_tile(Wide& wide) {
  ptx::fence_async_proxy();
  wide.publish();
}

DEVICE void run_widener(int warp) {
  PieceRing pieces;
  NarrowKeyRing narrow_keys;
  NarrowValueRing narrow_values;
  KeyRing keys;
  ValueRing values;
  for (;; pieces.release()) {
    const Unit& unit = next_piece(pieces).unit;
    if (uniform(unit.steps) == 0) return;
    const Span live = {uniform(unit.key_begin), uniform(unit.key_end)};
    const int first_key = uniform(unit.first_key);
    NO_UNROLL
    for (int key = uniform(top_key(unit)); key >= first_key; key -= kPrefillKeys) {
      if constexpr (kWidenKeys) {
        widen_tile<Query, kHeadColumns>(narrow_keys, keys, warp);
        publish_tile(keys);
      }
      widen_tile<Probability, kValueColumns>(narrow_values, values, warp);
      if (!live.covers(key, kPrefillKeys))
        zero_dead_values<8 * kWidenerWarps>(values.data(), key, live, warp * 8);
      publish_tile(values);
    }
  }
}

}  // namespace prefill
