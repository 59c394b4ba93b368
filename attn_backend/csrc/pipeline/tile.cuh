// Tiles of Q, K and V in shared memory.
#pragma once
#include "ptx/types.cuh"

// A tile as TMA writes it and wgmma reads it. A *slab* is 64 or 128 bytes of every row, the width
// of the hardware's swizzle, and slabs follow each other. A *chunk* is 16 bytes of a row.
template <class T, int kTileRows, int kColumns, int kMostWidth = 128>
struct Tile {
  static constexpr int kRowBytes = kColumns * sizeof(T);
  static constexpr int kWidth = kRowBytes % 128 ? 64 : kMostWidth;
  static constexpr int kSlabColumns = kWidth / sizeof(T);
  static constexpr int kSlabs = kRowBytes / kWidth;
  static constexpr int kSlabBytes = kTileRows * kWidth;
  static constexpr int kBytes = kSlabs * kSlabBytes;

  // The offset of a byte of row 0, which the swizzle leaves in place.
  static constexpr int column_offset(int byte) {
    return byte / kWidth * kSlabBytes + byte % kWidth;
  }

  // The swizzle XORs the chunk with the row, so that one chunk of eight rows covers all banks.
  DEVICE static int chunk_offset(int row, int chunk) {
    constexpr int kChunks = kWidth / 16;
    return chunk / kChunks * kSlabBytes + row * kWidth +
           (chunk % kChunks ^ row * kChunks / 8 % kChunks) * 16;
  }
};
