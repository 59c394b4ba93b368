// The prefill path's shared memory: the work ring and all mbarriers, then rings of tiles, then a
// slab per consumer warp through which the output leaves in whole cache lines.
#pragma once
#include "kernels/sm90/epilogue.cuh"
#include "kernels/sm90/operands.cuh"

namespace sm90::prefill {

constexpr int kRows = 64 * kConsumerWarpgroups;
constexpr int kConsumerWarps = 4 * kConsumerWarpgroups;

// wgmma transposes only 16-bit operands, so a quantised V is always dequantised. K is left as it is
// if q has the same type.
constexpr bool kDequantisesValues = CacheFormat::kQuantised;
constexpr bool kDequantisesKeys = !same<Cache, Query>;

// The producer warpgroup has a scheduler, and either three loaders or one and two dequantisers. Two
// cannot keep up with a compact cache, so there the scheduler's warp is the loader too.
constexpr int kDequantiserWarps = kCompact ? 3 : 2;

using QueryTile = Tile<Query, kRows, kHeadColumns>;
using KeyTile = Tile<Query, kPrefillKeys, kHeadColumns>;
using CachedKeyTile = Tile<Cache, kPrefillKeys, kHeadColumns>;
using CachedValueTile = Tile<Cache, kPrefillKeys, kValueColumns>;

constexpr int kKeyBytes = CacheFormat::row_bytes(kHeadSize);
constexpr int kTokenBytes = kKeyBytes + ValueFormat::row_bytes(kValueSize);

using QueryRing =
    Ring<WorkRing::kBarriersEnd, kSharedBase + kControlBytes, kQueryStages, QueryTile::kBytes>;
using KeyRing = RingAfter<QueryRing, kKeyStages, KeyTile::kBytes>;
using ValueRing = RingAfter<KeyRing, kValueStages, ValueTile::kBytes>;
// A compact cache interleaves keys and values, so both arrive through this ring.
using QuantisedKeyRing = RingAfter<ValueRing, kDequantisesKeys ? kQuantisedStages : 0,
                                   kCompact ? kPrefillKeys * kTokenBytes : CachedKeyTile::kBytes,
                                   kOneLane, kCompact ? kEachLane : kOneLane>;
using QuantisedValueRing =
    RingAfter<QuantisedKeyRing, kDequantisesValues && !kCompact ? kQuantisedStages : 0,
              CachedValueTile::kBytes>;

constexpr u32 kOutputSlabs = QuantisedValueRing::kDataEnd;

static_assert(QuantisedValueRing::kBarriersEnd <= kSharedBase + kControlBytes);
static_assert(kOutputSlabs + kConsumerWarps * kOutputSlabBytes <= kSharedBase + kSharedBytes);

DEVICE void init_barriers() {
  WorkRing::init(kConsumerWarps + 3);  // All warps but the scheduler read it.
  QueryRing::init(1, kConsumerWarps);
  KeyRing::init(kDequantisesKeys ? kDequantiserWarps : 1, kConsumerWarps);
  ValueRing::init(kDequantisesValues ? kDequantiserWarps : 1, kConsumerWarps);
  QuantisedKeyRing::init(1, kDequantiserWarps);
  QuantisedValueRing::init(1, kDequantiserWarps);
}

}  // namespace sm90::prefill
