// The warps that convert tiles of a quantised cache to 16 bits, once for all consumers.
#pragma once
#include "kernels/sm90/loads.cuh"
#include "kernels/sm90/prefill/layout.cuh"

namespace sm90::prefill {

// Calls `store(i, load(i))` for each of `kCount` pieces, with `kAhead` loads in flight. Beside
// wgmma, a load from shared memory is slow.
template <int kCount, int kAhead, class Load, class Store>
DEVICE void stream(Load load, Store store) {
  decltype(load(0)) loaded[kCount];
  UNROLL
  for (int i = 1 - kAhead; i < kCount; ++i) {
    if (i + kAhead <= kCount) loaded[i + kAhead - 1] = load(i + kAhead - 1);
    if (i >= 0) store(i, loaded[i]);
  }
}

// A quarter-warp takes one chunk of eight rows, which the swizzles spread over all banks.
template <class From, class To, int kColumns, class FromRing, class ToRing>
DEVICE void dequantise_tile(FromRing& from_ring, ToRing& to_ring, int warp) {
  using FromTile = Tile<From, kPrefillKeys, kColumns>;
  using ToTile = Tile<To, kPrefillKeys, kColumns>;
  constexpr int kRowsAtOnce = 8 * kDequantiserWarps, kPasses = kPrefillKeys / kRowsAtOnce;
  const int row = warp * 8 + lane_index() % 8, chunk = lane_index() / 8;
  const u32 from = from_ring.data() + FromTile::chunk_offset(row, chunk);
  const u32 to = to_ring.data() + ToTile::chunk_offset(row, 2 * chunk);
  from_ring.wait_full();
  to_ring.wait_empty();
  stream<kColumns / 64 * kPasses, 3>(
      [&](int i) {
        const int byte = i / kPasses * 64, rows = i % kPasses * kRowsAtOnce;
        return ptx::shared_at<uint4>((from ^ byte % FromTile::kWidth) +
                                     byte / FromTile::kWidth * FromTile::kSlabBytes +
                                     rows * FromTile::kWidth);
      },
      [&](int i, uint4 codes) {
        const int offset =
            i / kPasses * ToTile::kSlabBytes + i % kPasses * kRowsAtOnce * ToTile::kWidth;
        store_dequantised<From, To>(to, offset, codes);
      });
  from_ring.release();
}

// A warp takes `kPasses` runs of a compact tile from `first_run` on, and a lane half of a row in
// each. `seen` counts from the tile's first key, and other rows become zeros.
template <class From, class ToTile, int kColumns, int kFirstByte, int kPasses, class ToRing>
DEVICE void dequantise_runs(u32 tile, ToRing& to_ring, Span seen, int first_run) {
  using Row = ScaledRow<From, kColumns>;
  constexpr int kRowsAtOnce = kDequantiserWarps * kRunKeys;
  constexpr int kChunks = Row::kChunks / 2;
  constexpr int kPieceChunks = 2 / Row::kChunkWords, kPieces = kChunks / kPieceChunks;
  struct Piece {
    u32 words[2], scale;
  };

  const int row = first_run * kRunKeys + lane_index() % kRunKeys;
  const int first_chunk = lane_index() / kRunKeys * kChunks;
  const u32 scales = tile + row * kTokenBytes + kFirstByte + Row::kCodeBytes;
  const u32 codes = scales - Row::kCodeBytes + first_chunk * 4 * Row::kChunkWords;
  const u32 to = to_ring.data() + ToTile::chunk_offset(row, first_chunk);
  typename Row::Dequantiser dequantiser(0);
  to_ring.wait_empty();
  stream<kPasses * kPieces, 4>(
      [&](int i) {
        const int pass = i / kPieces, offset = pass * kRowsAtOnce * kTokenBytes;
        const bool live = seen.holds(row + pass * kRowsAtOnce);
        const u32 at = codes + offset + i % kPieces * 8;
        Piece piece = {};
        if (i % kPieces == 0 && live) piece.scale = ptx::shared_at<u32>(scales + offset);
        // A scale of zero hides any integer, but not a NaN.
        if (Row::kHasZero || live) {
          const uint2 two = kFirstByte % 8
                                ? uint2{ptx::shared_at<u32>(at), ptx::shared_at<u32>(at + 4)}
                                : ptx::shared_at<uint2>(at);
          piece.words[0] = two.x, piece.words[1] = two.y;
        }
        return piece;
      },
      [&](int i, const Piece& piece) {
        const int pass = i / kPieces;
        if (i % kPieces == 0) dequantiser = typename Row::Dequantiser(piece.scale);
        UNROLL
        for (int j = 0; j < kPieceChunks; ++j) {
          const int chunk = i % kPieces * kPieceChunks + j;
          const uint4 pairs = dequantiser.template chunk<Query>(piece.words + j);
          const int offset = chunk / 8 * ToTile::kSlabBytes + pass * kRowsAtOnce * ToTile::kWidth;
          ptx::shared_at<uint4>((to ^ chunk % 8 * 16) + offset) = pairs;
        }
      });
}

// Runs go to the warps round-robin, and the order carries over from tile to tile, so that the runs
// left over fall to each warp equally often. `first_run` is this warp's first in the tile.
template <class From, class ToTile, int kColumns, int kFirstByte, class ToRing>
DEVICE void dequantise_scaled_rows(u32 tile, ToRing& to_ring, Span seen, int& first_run) {
  constexpr int kEach = kTileRuns / kDequantiserWarps, kLeftOver = kTileRuns % kDequantiserWarps;
  if (kLeftOver > 0 && first_run < kLeftOver)
    dequantise_runs<From, ToTile, kColumns, kFirstByte, kEach + 1>(tile, to_ring, seen, first_run);
  else if constexpr (kEach > 0)
    dequantise_runs<From, ToTile, kColumns, kFirstByte, kEach>(tile, to_ring, seen, first_run);
  else
    to_ring.wait_empty();
  first_run += (first_run < kLeftOver) * kDequantiserWarps - kLeftOver;
}

// The tile was written by ordinary stores, and wgmma reads it through the async proxy.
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
  int first_run = warp;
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
        dequantise_scaled_rows<Keys, KeyTile, kHeadSize, 0>(tile, keys, seen, first_run);
        publish_tile(keys);
        dequantise_scaled_rows<Values, ValueTile, kValueSize, kKeyBytes>(tile, values, seen,
                                                                         first_run);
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
