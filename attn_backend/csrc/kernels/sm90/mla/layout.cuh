// The MLA kernel's shared memory: the work ring, mbarriers and the rows' statistics, then a tile of
// Q, one each of K and V or two latent ones, and the weights. Tiles are 16-bit. A quantised tile is
// dequantised where it lands.
//
// With kFp8Products, Q and three latent tiles stay e4m3. A 16-bit copy of one tile's V comes last.
#pragma once
#include "kernels/sm90/operands.cuh"
#include "kernels/sm90/work_ring.cuh"
#include "pipeline/barriers.cuh"

namespace sm90::mla {

constexpr int kRows = 64;
static_assert(kPrefillKeys == kRows, "Q, K and V share a layout");

constexpr int kRowBytes = CacheFormat::row_bytes(kHeadSize);  // in the cache
constexpr int kGathererWarps = 2;

using Operand = Format<Query>::Operand;
using Softmax = OnlineSoftmax<kPrefillKeys, 2, Operand>;
using OperandTile = Tile<Operand, kRows, kHeadSize>;
template <class T>
using StoredTile = Tile<T, kRows, kHeadSize, OperandTile::kSlabColumns * sizeof(T)>;
using KeyOperand = Either<kFp8Products, e4m3, Operand>;
using KeyTile = StoredTile<KeyOperand>;  // and Q's

using WeightTile = Tile<Operand, kRows, kPrefillKeys>;

// These go with each tile of weights.
struct RowStatistics {
  RowTotal totals[kRows];  // with an item's last tile
  float rescale[kRows];    // of the output so far
};

using QueryRing = Ring<WorkRing::kBarriersEnd, kSharedBase + kControlBytes, 1, KeyTile::kBytes>;
using KeyRing = RingAfter<QueryRing, 1 + kLatent + kFp8Products, KeyTile::kBytes,
                          kIndexed ? kEachLane : kOneLane, kOneLane>;
using ValueRing = Either<kLatent, KeyRing, RingAfter<KeyRing, 1, OperandTile::kBytes>>;
using WeightRing = RingAfter<ValueRing, 1, WeightTile::kBytes, kEachLane>;
constexpr u32 kDequantisedValues = WeightRing::kDataEnd;

// With indexed keys, a bit for each key of a tile says whether its index named a slot.
constexpr u32 kPresentKeys = WeightRing::kBarriersEnd + sizeof(RowStatistics);

static_assert(kPresentKeys + 2 * sizeof(u64) <= kSharedBase + kControlBytes);
static_assert(kDequantisedValues + kFp8Products * ValueTile::kBytes == kSharedBase + kSharedBytes);

DEVICE RowStatistics& row_statistics() {
  return ptx::shared_at<RowStatistics>(WeightRing::kBarriersEnd);
}

DEVICE u64& present_keys(const KeyRing& tiles) {
  return ptx::shared_at<u64>(kPresentKeys + tiles.stage * sizeof(u64));
}

// A row of fp8_ds_mla is loaded like e4m3, except for its last slab, which is bf16. A run's scales
// lie right after its first box of codes, in the space that dequantising will fill.
using BoxedCache = Either<same<Cache, DsMla>, e4m3, Cache>;
constexpr int kScalesAfterRun = kRunKeys * 64;

DEVICE void init_barriers() {
  // The loaders, the QK warps and the PV warps.
  WorkRing::init((kLatent && !kIndexed ? 2 : 3) + 4 + 8);
  QueryRing::init(1, 4);
  if (!kLatent) KeyRing::init(1, 4);
  // The weights order QK's read of a tile before PV's release, so QK need not release it too. With
  // kFp8Products, PV releases a tile before it has the weights, so both do.
  ValueRing::init(kIndexed ? kGathererWarps : 1, kFp8Products ? 4 + 8 : 8);
  WeightRing::init(4, 8);
}

}  // namespace sm90::mla
