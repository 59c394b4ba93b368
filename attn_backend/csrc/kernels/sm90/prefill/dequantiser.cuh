// The warps that convert tiles of a quantised cache to 16 bits, once for all consumers.
#pragma once
#include "kernels/sm90/prefill/layout.cuh"

namespace sm90::prefill {

// A quarter-warp takes one chunk of eight rows, which the swizzles spread over all banks.
template <class To, int kColumns, class FromRing, class ToRing>
DEVICE void dequantise_tile(FromRing& from_ring, ToRing& to_ring, int warp) {
  using FromTile = Tile<Cache, kPrefillKeys, kColumns>;
  using ToTile = Tile<To, kPrefillKeys, kColumns>;
  constexpr int kRowsAtOnce = 8 * kDequantiserWarps, kPasses = kPrefillKeys / kRowsAtOnce;
  constexpr int kAhead = 3;  // loads in flight, within the producer's few registers
  const int row = warp * 8 + lane_index() % 8;
  from_ring.wait_full();
  to_ring.wait_empty();
  NO_UNROLL
  for (int chunk = lane_index() / 8; chunk < kColumns / 16; chunk += 4) {
    const u32 from = from_ring.data() + FromTile::chunk_offset(row, chunk);
    const u32 to = to_ring.data() + ToTile::chunk_offset(row, 2 * chunk);
    uint4 loaded[kPasses];
    UNROLL
    for (int pass = 1 - kAhead; pass < kPasses; ++pass) {
      const int ahead = pass + kAhead - 1;
      if (ahead < kPasses)
        loaded[ahead] = ptx::shared_at<uint4>(from + ahead * kRowsAtOnce * FromTile::kWidth);
      if (pass < 0) continue;
      store_dequantised<Cache, To>(to, pass * kRowsAtOnce * ToTile::kWidth, loaded[pass]);
    }
  }
  from_ring.release();
}

template <class TileRing>
DEVICE void publish_tile(TileRing& tiles) {
  ptx::fence_async_proxy();
  tiles.publish();
}

DEVICE void run_dequantiser(int warp) {
  QuantisedKeyRing quantised_keys;
  QuantisedValueRing quantised_values;
  KeyRing keys;
  ValueRing values;
  for (WorkRing ring;; ring.release()) {
    const KeyRange& range = ring.wait_for_tile().keys;
    if (uniform(range.steps) == 0) return;
    const Span valid = {uniform(range.valid.begin), uniform(range.valid.end)};
    const int first_key = uniform(range.first);
    NO_UNROLL
    for (int key = uniform(range.top(kPrefillKeys)); key >= first_key; key -= kPrefillKeys) {
      if constexpr (kDequantisesKeys) {
        dequantise_tile<Query, kHeadColumns>(quantised_keys, keys, warp);
        publish_tile(keys);
      }
      dequantise_tile<CacheFormat::Operand, kValueColumns>(quantised_values, values, warp);
      if (!valid.covers(key, kPrefillKeys))
        zero_dead_values<8 * kDequantiserWarps>(values.data(), key, valid, warp * 8);
      publish_tile(values);
    }
  }
}

}  // namespace sm90::prefill
