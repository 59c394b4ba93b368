// The sparse MLA kernel's shared memory: two tiles of 16-bit keys, and each warp's partial scores.
#pragma once
#include "attention/row.cuh"
#include "kv/format.cuh"

namespace sparse {

constexpr int kKeys = kDecodeKeys, kBandWarps = 4, kWarps = kDecodeRows / 16 * kBandWarps;
static_assert(kKeys == 32, "a lane looks up one key of a tile");

using Operand = Format<Query>::Operand;
using Softmax = OnlineSoftmax<kKeys, 2, Operand>;

// A row is an odd number of 16-byte chunks long, which spreads any eight over all banks.
constexpr int kPitch = 2 * kHeadSize + 16, kTileBytes = kKeys * kPitch;
constexpr int kWarpScoreBytes = 32 * sizeof(Softmax::Scores);
static_assert(2 * kTileBytes + kWarps * kWarpScoreBytes == kSharedBytes);

DEVICE u32 tile_of(int step) { return ptx::shared_base() + step % 2 * kTileBytes; }
DEVICE u32 scores_of(int warp) {
  return ptx::shared_base() + 2 * kTileBytes + warp * kWarpScoreBytes;
}

}  // namespace sparse
