// Tiles of Q, K and V in shared memory.
#pragma once
#include "common/row.cuh"

namespace prefill {

// A tile as TMA writes it and wgmma reads it: slabs of 64 or 128 bytes of each row, swizzled.
template <class T, int kTileRows, int kColumns, int kMostWidth = 128>
struct Tile {
  static constexpr int kRowBytes = kColumns * sizeof(T);
  static constexpr int kWidth = kRowBytes % 128 ? 64 : kMostWidth;
  static constexpr int kSlabColumns = kWidth / sizeof(T);
  static constexpr int kSlabs = kRowBytes / kWidth;
  static constexpr int kSlabBytes = kTileRows * kWidth;
  static constexpr int kBytes = kSlabs * kSlabBytes;

  // Of a byte of row 0, which is not swizzled.
  static constexpr int column_offset(int byte) {
    return byte / kWidth * kSlabBytes + byte % kWidth;
  }

  DEVICE static int chunk_offset(int row, int chunk) {
    constexpr int kChunks = kWidth / 16;
    return chunk / kChunks * kSlabBytes + row * kWidth +
           (chunk % kChunks ^ row * kChunks / 8 % kChunks) * 16;
  }
};

using ValueTile = Tile<Probability, kPrefillKeys, kValueColumns>;

// Sixteen FP8 values fill the chunk at `even_chunk + offset`, and its neighbour in the swizzle.
template <class T>
DEVICE void store_widened(u32 even_chunk, int offset, uint4 narrow) {
  auto store = [&](u32 at, u32 first, u32 second) {
    const uint2 a = ptx::widen<T>(first), b = ptx::widen<T>(second);
    ptx::shared_at<uint4>(at + offset) = {a.x, a.y, b.x, b.y};
  };
  store(even_chunk, narrow.x, narrow.y);
  store(even_chunk ^ 16, narrow.z, narrow.w);
}

constexpr int kOutputSlabBytes = 16 * 128;  // through which one warp's results leave

// Slots at either end of a request may hold NaN, which a weight of zero would not hide. A warp
// takes eight rows in every `kRowStride`, in the way that `widen_tile` does.
template <int kRowStride>
DEVICE void zero_dead_values(u32 tile, int tile_key, Span live, int first_row) {
  NO_UNROLL
  for (int row = first_row + lane_index() % 8; row < kPrefillKeys; row += kRowStride) {
    if (live.holds(tile_key + row)) continue;
    NO_UNROLL
    for (int chunk = lane_index() / 8 * 2; chunk < kValueSize / 8; chunk += 8) {
      const u32 at = tile + ValueTile::chunk_offset(row, chunk);
      ptx::shared_at<uint4>(at) = ptx::shared_at<uint4>(at ^ 16) = {};
    }
  }
}

}  // namespace prefill
