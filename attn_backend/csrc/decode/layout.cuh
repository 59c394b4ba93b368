// The decode path's shared memory: row totals, then a private ring of K and V tiles per warp.
#pragma once
#include "common/row.cuh"

namespace decode {

constexpr bool kFp8 = same<Cache, e4m3>;
constexpr int kRowBytes = kHeadSize * sizeof(Cache);
constexpr int kTileBytes = kDecodeKeys * kRowBytes;
constexpr int kStageBytes = 2 * kTileBytes;
constexpr int kRingBytes = kDecodeStages * kStageBytes;

constexpr u32 kTotals = kSharedBase;  // RowTotal[warp][8]
constexpr u32 kRings = kSharedBase + kControlBytes;
static_assert(kRings + kDecodeWarps * kRingBytes <= kSharedBase + kSharedBytes);

// Where a row's 16-byte chunk lies. K is read by quarter-warps that span two rows, and V by
// ldmatrix, which spans eight; each swizzle spreads its reader over all banks.
DEVICE int key_offset(int row, int chunk) {
  return row * kRowBytes + (kRowBytes == 64 ? chunk : chunk ^ row % 2 * 4) * 16;
}

DEVICE int value_offset(int row, int chunk) {
  return kTileBytes + row * kRowBytes + (chunk ^ (kRowBytes == 64 ? row / 2 % 4 : row % 8)) * 16;
}

// The warps that share a KV head within a unit. They take its tiles in turn.
struct Team {
  int shift, index, member;

  DEVICE Team(const Unit& unit, int warp)
      : shift(unit.team_shift), index(warp >> shift), member(warp & ((1 << shift) - 1)) {}

  DEVICE int first_key(const Unit& unit) const { return unit.first_key + member * kDecodeKeys; }
  DEVICE int key_stride() const { return kDecodeKeys << shift; }
};

}  // namespace decode
