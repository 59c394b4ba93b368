// Tiles of Q, K and V in shared memory.
#pragma once
#include "ptx/types.cuh"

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
