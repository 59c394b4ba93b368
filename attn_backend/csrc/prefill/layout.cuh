// The prefill path's shared memory: barriers and pieces, then rings of tiles, then a slab per
// consumer warp through which results leave in whole lines.
#pragma once
#include "prefill/pieces.cuh"
#include "prefill/tile.cuh"

namespace prefill {

constexpr int kRows = 64 * kConsumerGroups;
constexpr int kConsumerWarps = 4 * kConsumerGroups;

// wgmma transposes only 16-bit operands, so an FP8 V is always widened. K is if q is 16-bit.
constexpr bool kWidenValues = same<Cache, e4m3>;
constexpr bool kWidenKeys = !same<Cache, Query>;

// The producer warpgroup has a scheduler, and either three loaders or one and two wideners.
constexpr int kWidenerWarps = 2;

using QueryTile = Tile<Query, kRows, kHeadColumns>;
using KeyTile = Tile<Query, kPrefillKeys, kHeadColumns>;
using CachedKeyTile = Tile<Cache, kPrefillKeys, kHeadColumns>;
using CachedValueTile = Tile<Cache, kPrefillKeys, kValueColumns>;

using QueryRing =
    Ring<PieceRing::kBarriersEnd, kSharedBase + kControlBytes, kQueryStages, QueryTile::kBytes>;
using KeyRing = Ring<QueryRing::kBarriersEnd, QueryRing::kDataEnd, kKeyStages, KeyTile::kBytes>;
using ValueRing = Ring<KeyRing::kBarriersEnd, KeyRing::kDataEnd, kValueStages, ValueTile::kBytes>;
using NarrowKeyRing = Ring<ValueRing::kBarriersEnd, ValueRing::kDataEnd, kWidenKeys * kNarrowStages,
                           CachedKeyTile::kBytes>;
using NarrowValueRing = Ring<NarrowKeyRing::kBarriersEnd, NarrowKeyRing::kDataEnd,
                             kWidenValues * kNarrowStages, CachedValueTile::kBytes>;

constexpr u32 kOutputSlabs = NarrowValueRing::kDataEnd;

static_assert(NarrowValueRing::kBarriersEnd <= kSharedBase + kControlBytes);
static_assert(kOutputSlabs + kConsumerWarps * kOutputSlabBytes <= kSharedBase + kSharedBytes);

DEVICE void init_barriers() {
  init_pieces(kConsumerWarps + 3);
  QueryRing::init(1, kConsumerWarps);
  KeyRing::init(kWidenKeys ? kWidenerWarps : 1, kConsumerWarps);
  ValueRing::init(kWidenValues ? kWidenerWarps : 1, kConsumerWarps);
  NarrowKeyRing::init(1, kWidenerWarps);
  NarrowValueRing::init(1, kWidenerWarps);
}

}  // namespace prefill
