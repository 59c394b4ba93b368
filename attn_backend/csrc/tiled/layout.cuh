// The tiled kernel's shared memory:
// - the epilogue's totals, and `Records`;
// - an area per warp, for its queries and later its sums, and on the decode path its K and V;
// - on the prefill path, the block's K and V.
//
// Tiles hold 16-bit elements, whatever the cache does. A row is an odd number of 16-byte chunks
// long, which spreads any eight rows over all banks for any head size.
#pragma once
#include "common/epilogue.cuh"
#include "common/queue.cuh"
#include "tiled/task.cuh"

namespace tiled {

// `Operand` is what K and V become.
using QueryOperand = Either<same<Query, e4m3>, Operand, Query>;

constexpr int pitch_of(int columns) { return 2 * columns + 16; }
constexpr int kKeyPitch = pitch_of(kHeadSize), kValuePitch = pitch_of(kValueSize);

constexpr bool kPrefills = kPrefillWarpRows > 0;
constexpr bool kCopiesAsync = kIsa >= 80;

struct Records {
  Task tasks[kWarps];
  PrefillSeat seat;
  int ticket;
};
static_assert(epilogue_bytes(kWarps) + sizeof(Records) <= kControlBytes);

DEVICE Records& records() {
  return ptx::shared_at<Records>(ptx::shared_base() + epilogue_bytes(kWarps));
}

DEVICE Task& task_of(int warp) { return records().tasks[warp]; }

// With one slot, K and V take turns in the same memory.
template <int kWarpRows, int kTileKeys, int kTileSlots, int kPathWarps, bool kSharesKeys>
struct Path {
  static constexpr int kRows = kWarpRows, kKeys = kTileKeys, kSlots = kTileSlots,
                       kWarps = kPathWarps;
  static constexpr bool kTeamsShareHead = kSharesKeys, kTeamsHaveBarriers = false;

  static constexpr int kQueryBytes = kRows * kKeyPitch;
  static constexpr int kSlotsBytes =
      kKeys * (kSlots == 1 ? most(kKeyPitch, kValuePitch) : kKeyPitch + kValuePitch);
  static constexpr int kSumsPitch = 4 * (kValueSize + 8);
  static constexpr int kWarpBytes =
      most(kQueryBytes + (kSharesKeys ? 0 : kSlotsBytes), 8 * kSumsPitch);
  static constexpr int kBytes =
      kControlBytes + kWarps * kWarpBytes + (kSharesKeys ? kSlotsBytes : 0);

  DEVICE static u32 area(int warp) {
    return ptx::shared_base() + kControlBytes + warp * kWarpBytes;
  }
  DEVICE static u32 keys(int warp) { return kSharesKeys ? area(kWarps) : area(warp) + kQueryBytes; }
  DEVICE static u32 values(int warp) { return keys(warp) + (kSlots - 1) * kKeys * kKeyPitch; }
  DEVICE static u32 at(u32 area, int row, int column) {
    return area + row * kSumsPitch + column * 4;
  }

  DEVICE static Team team(const Unit& unit, int warp) {
    return {kSharesKeys ? 0 : unit.team_shift, warp};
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

using Decode = Path<kDecodeRows, kDecodeKeys, kDecodeSlots, kDecodeWarps, false>;
using Prefill = Path<kPrefillWarpRows, kPrefillKeys, kPrefillSlots, kWarps, true>;
static_assert(most(Decode::kBytes, kPrefills ? Prefill::kBytes : 0) == kSharedBytes);

}  // namespace tiled
