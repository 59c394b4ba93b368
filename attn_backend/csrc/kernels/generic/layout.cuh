// The generic kernel's shared memory:
// - the epilogue's totals, and `Records`;
// - an area per warp, for its queries and later its output, and on the decode path its K and V;
// - on the prefill path, the block's K and V.
//
// Tiles hold `Operand`s, of 16 bits, whatever the cache does. Only Q and K for a product in FP8
// stay as they are, and fill half of their rows. A row is an odd number of 16-byte chunks long,
// which spreads any eight rows over all banks for any head size.
#pragma once
#include "attention/epilogue.cuh"
#include "kernels/generic/task.cuh"
#include "kv/format.cuh"
#include "schedule/tile_scheduler.cuh"

namespace generic {

// What q becomes, beside keys that have become `KeyOperand`.
template <class KeyOperand>
using QueryOperand = Either<Format<Query>::kQuantised, KeyOperand, Query>;

constexpr int pitch_of(int columns) { return 2 * columns + 16; }
constexpr int kKeyPitch = pitch_of(kHeadSize), kValuePitch = pitch_of(kValueSize);

constexpr bool kPrefills = kPrefillWarpRows > 0;
constexpr bool kCopiesAsync = kIsa >= 80;

struct Records {
  Task tasks[kWarps];
  PrefillPlan plan;
  int next_tile;
};
static_assert(epilogue_bytes(kWarps) + sizeof(Records) <= kControlBytes);

DEVICE Records& records() {
  return ptx::shared_at<Records>(ptx::shared_base() + epilogue_bytes(kWarps));
}

DEVICE Task& task_of(int warp) { return records().tasks[warp]; }

// With one buffer, K and V alternate in the same memory.
template <int kWarpRows, int kTileKeys, int kTileBuffers, int kPathWarps, bool kSharesKeys>
struct Path {
  static constexpr int kRows = kWarpRows, kKeys = kTileKeys, kBuffers = kTileBuffers,
                       kWarps = kPathWarps;
  static constexpr bool kTeamsShareHead = kSharesKeys, kTeamsHaveBarriers = false;

  // Decode is bound by memory, so it keeps the more exact product.
  using KeyOperand = Either<kFp8Products && kSharesKeys, e4m3, Operand>;

  static constexpr int kQueryBytes = kRows * kKeyPitch;
  static constexpr int kBuffersBytes =
      kKeys * (kBuffers == 1 ? most(kKeyPitch, kValuePitch) : kKeyPitch + kValuePitch);
  static constexpr int kSumsPitch = 4 * (kValueSize + 8);
  static constexpr int kWarpBytes =
      most(kQueryBytes + (kSharesKeys ? 0 : kBuffersBytes), 8 * kSumsPitch);
  static constexpr int kBytes =
      kControlBytes + kWarps * kWarpBytes + (kSharesKeys ? kBuffersBytes : 0);

  DEVICE static u32 area(int warp) {
    return ptx::shared_base() + kControlBytes + warp * kWarpBytes;
  }
  DEVICE static u32 keys(int warp) { return kSharesKeys ? area(kWarps) : area(warp) + kQueryBytes; }
  DEVICE static u32 values(int warp) { return keys(warp) + (kBuffers - 1) * kKeys * kKeyPitch; }
  DEVICE static u32 at(u32 area, int row, int column) {
    return area + row * kSumsPitch + column * 4;
  }

  DEVICE static Team team(const WorkTile& work, int warp) {
    return {kSharesKeys ? 0 : work.team_shift, warp};
  }
  DEVICE static int first_row(int warp) { return kSharesKeys ? warp * kRows : 0; }

  // Among the warps that share the keys.
  DEVICE static void sync() {
    if constexpr (kSharesKeys)
      __syncthreads();
    else
      __syncwarp();
  }
};

using Decode = Path<kDecodeRows, kDecodeKeys, kDecodeBuffers, kDecodeWarps, false>;
using Prefill = Path<kPrefillWarpRows, kPrefillKeys, kPrefillBuffers, kWarps, true>;
static_assert(most(Decode::kBytes, kPrefills ? Prefill::kBytes : 0) == kSharedBytes);

}  // namespace generic
