// The prefill path's shared memory: barriers and pieces, then rings of tiles, then a slab per
// consumer warp through which results leave in whole lines.
#pragma once
#include "common/row.cuh"
#include "ptx/sync.cuh"
#include "ptx/wgmma.cuh"

namespace prefill {

constexpr int kRows = 64 * kConsumerGroups;
constexpr int kConsumerWarps = 4 * kConsumerGroups;

// wgmma transposes only 16-bit operands, so an FP8 V is always widened. K is if q is 16-bit.
constexpr bool kWidenValues = same<Cache, e4m3>;
constexpr bool kWidenKeys = !same<Cache, Query>;

// The producer warpgroup has a scheduler, and either three loaders or one and two wideners.
constexpr int kWidenerWarps = 2;

// A tile as TMA writes it and wgmma reads it: slabs of up to 128 bytes of each row, swizzled.
template <class T, int kTileRows>
struct Tile {
  static constexpr int kRowBytes = kHeadSize * sizeof(T);
  static constexpr int kWidth = least(kRowBytes, 128);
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

using QueryTile = Tile<Query, kRows>;
using KeyTile = Tile<Query, kPrefillKeys>;
using ValueTile = Tile<Probability, kPrefillKeys>;
using CacheTile = Tile<Cache, kPrefillKeys>;

DEVICE void arrive_as_warp(u32 barrier) {
  __syncwarp();
  if (ptx::elect_one()) ptx::mbarrier_arrive(barrier);
}

// A queue of buffers between warps, which count as one writer or reader each. Each end has its own
// copy, and `advance`s it.
// Where lanes read the buffers themselves, each releases for itself: the compiler drops a
// __syncwarp that it can prove idle, and compute-sanitizer then sees no order among the lanes.
template <u32 kBarriers, u32 kData, int kStages, int kStageBytes, bool kLanesRelease = false>
struct Ring {
  static constexpr u32 kBarriersEnd = kBarriers + 16 * kStages;
  static constexpr u32 kDataEnd = kData + kStages * kStageBytes;
  u32 stage = 0, lap = 0;

  DEVICE static void init(int writers, int readers) {
    UNROLL
    for (int i = 0; i < kStages; ++i) {
      ptx::mbarrier_init(kBarriers + 16 * i, writers);
      ptx::mbarrier_init(kBarriers + 16 * i + 8, kLanesRelease ? 32 * readers : readers);
    }
  }

  DEVICE u32 data() const { return kData + stage * kStageBytes; }
  DEVICE u32 full() const { return kBarriers + 16 * stage; }
  DEVICE void wait_full() const { ptx::mbarrier_wait(full(), lap); }

  DEVICE bool is_full() const { return ptx::mbarrier_test(full(), lap); }
  DEVICE void wait_empty() const { ptx::mbarrier_wait(full() + 8, lap ^ 1); }

  DEVICE void advance() {
    if (++stage == kStages) stage = 0, lap ^= 1;
  }

  DEVICE void publish() {
    arrive_as_warp(full());
    advance();
  }

  DEVICE void release() {
    if constexpr (kLanesRelease)
      ptx::mbarrier_arrive(full() + 8);
    else
      arrive_as_warp(full() + 8);
    advance();
  }
};

// A piece, and what the scheduler works out for its consumers so that they wait for no load.
struct Assignment {
  Piece piece;
  // The rest follows a little later, so as not to hold up the loaders.
  LogitScale scale;
  float value_scale;
  Output* out;  // of row 0
  float sinks[kLargestGroup];
};

constexpr int kPieceStages = 4;
constexpr u32 kNearlyDone = kSharedBase + kPieceStages * sizeof(Assignment);
constexpr u32 kValuesLanded = kNearlyDone + 8;
constexpr u32 kAssignmentComplete = kValuesLanded + 8;  // one per stage

// The decode path's totals lie here too, but the two never run together.
using PieceRing = Ring<kAssignmentComplete + 8 * kPieceStages, kSharedBase, kPieceStages,
                       sizeof(Assignment), true>;
using QueryRing =
    Ring<PieceRing::kBarriersEnd, kSharedBase + kControlBytes, kQueryStages, QueryTile::kBytes>;
using KeyRing = Ring<QueryRing::kBarriersEnd, QueryRing::kDataEnd, kKeyStages, KeyTile::kBytes>;
using ValueRing = Ring<KeyRing::kBarriersEnd, KeyRing::kDataEnd, kValueStages, ValueTile::kBytes>;
using NarrowKeyRing = Ring<ValueRing::kBarriersEnd, ValueRing::kDataEnd, kWidenKeys * kNarrowStages,
                           CacheTile::kBytes>;
using NarrowValueRing = Ring<NarrowKeyRing::kBarriersEnd, NarrowKeyRing::kDataEnd,
                             kWidenValues * kNarrowStages, CacheTile::kBytes>;

constexpr u32 kOutputSlabs = NarrowValueRing::kDataEnd;
constexpr int kOutputSlabBytes = 16 * 128;

static_assert(NarrowValueRing::kBarriersEnd <= kSharedBase + kControlBytes);
static_assert(kOutputSlabs + kConsumerWarps * kOutputSlabBytes <= kSharedBase + kSharedBytes);

DEVICE void init_barriers() {
  ptx::mbarrier_init(kNearlyDone, 1);
  ptx::mbarrier_init(kValuesLanded, 1);
  UNROLL
  for (int i = 0; i < kPieceStages; ++i) ptx::mbarrier_init(kAssignmentComplete + 8 * i, 1);
  PieceRing::init(1, kConsumerWarps + 3);
  QueryRing::init(1, kConsumerWarps);
  KeyRing::init(kWidenKeys ? kWidenerWarps : 1, kConsumerWarps);
  ValueRing::init(kWidenValues ? kWidenerWarps : 1, kConsumerWarps);
  NarrowKeyRing::init(1, kWidenerWarps);
  NarrowValueRing::init(1, kWidenerWarps);
}

DEVICE Assignment& assignment_at(const PieceRing& pieces) {
  return ptx::shared_at<Assignment>(pieces.data());
}
DEVICE u32 completion_of(const PieceRing& pieces) { return kAssignmentComplete + 8 * pieces.stage; }

// A piece of no steps ends the block's work.
DEVICE const Piece& next_piece(const PieceRing& pieces) {
  pieces.wait_full();
  return assignment_at(pieces).piece;
}

// Steps run from the last key down: the tile on the diagonal needs a mask, and the first tile
// needs a maximum, so this pays for both at once.
DEVICE int top_key(const Unit& unit) { return unit.first_key + (unit.steps - 1) * kPrefillKeys; }

// Slots at either end of a request may hold NaN, which a weight of zero would not hide. A warp
// takes eight rows in every `kRowStride`, in the way that `widen_tile` does.
template <int kRowStride>
DEVICE void zero_dead_values(u32 tile, int tile_key, Span live, int first_row) {
  NO_UNROLL
  for (int row = first_row + lane_index() % 8; row < kPrefillKeys; row += kRowStride) {
    if (live.holds(tile_key + row)) continue;
    NO_UNROLL
    for (int chunk = lane_index() / 8 * 2; chunk < kHeadSize / 8; chunk += 8) {
      const u32 at = tile + ValueTile::chunk_offset(row, chunk);
      ptx::shared_at<uint4>(at) = ptx::shared_at<uint4>(at ^ 16) = {};
    }
  }
}

// The scheduler commits to what follows a longer piece only when this many steps are left to load.
constexpr int kLeadSteps = 3;

}  // namespace prefill
