// The decode path's shared memory: the epilogue's records, then a private ring of K and V tiles per
// warp.
#pragma once
#include "attention/row.cuh"
#include "kv/format.cuh"
#include "kv/padding.cuh"
#include "schedule/stream_k.cuh"
#include "schedule/team.cuh"

namespace decode {

constexpr int kKeyBytes = CacheFormat::row_bytes(kHeadSize);
constexpr int kValueBytes = ValueFormat::row_bytes(kValueSize);
constexpr int kRowBytes = CacheFormat::row_bytes(kDecodeColumns);  // of either, once padded
// A key's row holds K, then V. Those of a compact cache lie just as they do in the cache.
constexpr int kPitch = kCompact ? kKeyBytes + kValueBytes : 2 * kRowBytes;
constexpr int kFirstValueChunk = kRowBytes / 16;
constexpr int kStageBytes = kDecodeKeys * kPitch;
constexpr int kRingBytes = kDecodeStages * kStageBytes;

static_assert(kControlBytes + kDecodeWarps * kRingBytes <= kSharedBytes);
static_assert(kStageBytes >= 8 * kDecodeColumns * sizeof(float), "see SpillArea");

DEVICE StreamKReader range_of(const AttentionParams& p) {
  return {p.decode_ranges + blockIdx.x, p.decode_tiles};
}

DEVICE u32 ring_of(int warp) { return ptx::shared_base() + kControlBytes + warp * kRingBytes; }

// Where a 16-byte chunk of a key's row lies. K is read by quarter-warps that span two rows, and V
// by ldmatrix, which spans eight; the swizzle spreads both over all banks.
DEVICE int chunk_offset(int row, int chunk) {
  return row * kPitch + (chunk ^ (row % 2 * 4 + row / 2 % 4)) * 16;
}

// The epilogue's `Area`: a warp puts eight rows of output, as floats, in a stage that it has
// finished with. A store covers four rows, two apart, which the swizzle spreads over all banks.
struct SpillArea {
  static constexpr int kRows = kDecodeRows, kWarps = kDecodeWarps, kWarpBytes = kRingBytes;
  static constexpr bool kTeamsHaveBarriers = true, kTeamsShareHead = false;

  DEVICE static u32 at(u32 stage, int row, int column) {
    return stage + (row * kDecodeColumns + (column ^ row / 2 * 8)) * 4;
  }
};

}  // namespace decode
