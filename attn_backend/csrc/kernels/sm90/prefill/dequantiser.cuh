// The warps that convert tiles of a quantised cache to 16 bits, once for all consumers.
#pragma once
#include "kernels/sm90/prefill/layout.cuh"

namespace sm90::prefill {

// A quarter-warp takes one chunk of eight rows, which the swizzles spread over all banks.
template <class From, class To, int kColumns, class FromRing, class ToRing>
DEVICE void dequantise_tile(FromRing& from_ring, ToRing& to_ring, int warp) {
  using FromTile = Tile<From, kPrefillKeys, kColumns>;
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
      store_dequantised<From, To>(to, pass * kRowsAtOnce * ToTile::kWidth, loaded[pass]);
    }
  }
  from_ring.release();
}

// A warp takes every other run of a compact tile, and a lane half of a row. `seen` counts from the
// tile's first key, and other rows become zeros.
template <class From, class ToTile, int kColumns, int kFirstByte, class ToRing>
DEVICE void dequantise_scaled_rows(u32 tile, ToRing& to_ring, Span seen, int warp) {
  using Row = ScaledRow<From, kColumns>;
  constexpr int kChunks = Row::kChunks / 2, kAtOnce = 4, kWords = kAtOnce * Row::kChunkWords;
  const int first_chunk = lane_index() / kRunKeys * kChunks;
  to_ring.wait_empty();
  NO_UNROLL
  for (int row = warp * kRunKeys + lane_index() % kRunKeys; row < kPrefillKeys;
       row += kDequantiserWarps * kRunKeys) {
    const u32 from = tile + row * kTokenBytes + kFirstByte;
    const bool live = seen.holds(row);
    const typename Row::Dequantiser dequantiser(live ? ptx::shared_at<u32>(from + Row::kCodeBytes)
                                                     : 0);
    NO_UNROLL
    for (int chunk = first_chunk; chunk < first_chunk + kChunks; chunk += kAtOnce) {
      // A scale of zero hides any integer, but not a NaN.
      const bool reads = Row::kHasZero || live;
      const u32 at = from + chunk * 4 * Row::kChunkWords;
      u32 words[kWords];
      UNROLL
      for (int i = 0; i < kWords; i += 2) {
        const uint2 two = !reads           ? uint2{}
                          : kFirstByte % 8 ? uint2{ptx::shared_at<u32>(at + 4 * i),
                                                   ptx::shared_at<u32>(at + 4 * i + 4)}
                                           : ptx::shared_at<uint2>(at + 4 * i);
        words[i] = two.x, words[i + 1] = two.y;
      }
      const u32 to = to_ring.data() + ToTile::chunk_offset(row, chunk);
      UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        ptx::shared_at<uint4>(to ^ 16 * i) =
            dequantiser.template chunk<Query>(words + i * Row::kChunkWords);
    }
  }
}

template <class TileRing>
DEVICE void publish_tile(TileRing& tiles) {
  ptx::fence_async_proxy();
  tiles.publish();
}

template <class Keys = Cache, class Values = ValueCache>
DEVICE void run_dequantiser(const AttentionParams& p, int warp) {
  QuantisedKeyRing quantised_keys;
  QuantisedValueRing quantised_values;
  KeyRing keys;
  ValueRing values;
  for (WorkRing ring;; ring.release()) {
    const WorkTile& work = ring.wait_for_tile();
    const KeyRange& range = work.keys;
    if (uniform(range.steps) == 0) return;
    const Span read = kCompact ? Mask(p, work).seen_by_any() : range.valid;
    const Span valid = {uniform(read.begin), uniform(read.end)};
    const int first_key = uniform(range.first);
    NO_UNROLL
    for (int key = uniform(range.top(kPrefillKeys)); key >= first_key; key -= kPrefillKeys) {
      if constexpr (Format<Keys>::kScaled) {
        const Span seen = {valid.begin - key, valid.end - key};
        quantised_keys.wait_full();
        const u32 tile = quantised_keys.data();
        dequantise_scaled_rows<Keys, KeyTile, kHeadSize, 0>(tile, keys, seen, warp);
        publish_tile(keys);
        dequantise_scaled_rows<Values, ValueTile, kValueSize, kKeyBytes>(tile, values, seen, warp);
        quantised_keys.release();
      } else {
        if constexpr (kDequantisesKeys) {
          dequantise_tile<Keys, Query, kHeadColumns>(quantised_keys, keys, warp);
          publish_tile(keys);
        }
        dequantise_tile<Keys, ValueOperand, kValueColumns>(quantised_values, values, warp);
        if (!valid.covers(key, kPrefillKeys))
          zero_dead_values<8 * kDequantiserWarps>(values.data(), key, valid, warp * 8);
      }
      publish_tile(values);
    }
  }
}

}  // namespace sm90::prefill
