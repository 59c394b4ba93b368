// The decode path's shared memory: row totals, then a private ring of K and V tiles per warp.
#pragma once
#include "common/row.cuh"

namespace decode {

constexpr bool kFp8 = same<Cache, e4m3>;
constexpr int kRowBytes = kHeadSize * sizeof(Cache);
constexpr int kPitch = 2 * kRowBytes;  // a key's row holds K, then V
constexpr int kFirstValueChunk = kRowBytes / 16;
constexpr int kStageBytes = kDecodeKeys * kPitch;
constexpr int kRingBytes = kDecodeStages * kStageBytes;

constexpr u32 kTotals = kSharedBase;                                      // RowTotal[warp][8]
constexpr u32 kVerdicts = kTotals + kDecodeWarps * 8 * sizeof(RowTotal);  // u32[possible team]
constexpr u32 kRings = kSharedBase + kControlBytes;
static_assert(kRings + kDecodeWarps * kRingBytes <= kSharedBase + kSharedBytes);

// Where a 16-byte chunk of a key's row lies. K is read by quarter-warps that span two rows, and V
// by ldmatrix, which spans eight; the swizzle spreads both over all banks.
DEVICE int chunk_offset(int row, int chunk) {
  return row * kPitch + (chunk ^ (row % 2 * 4 + row / 2 % 4)) * 16;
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
