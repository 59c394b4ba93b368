// The MLA kernel's shared memory: the work ring, mbarriers and the rows' statistics, then a tile of
// Q, one each of K and V or two latent ones, and the weights. Tiles are 16-bit. A quantised tile is
// dequantised where it lands.
#pragma once
#include "kernels/sm90/operands.cuh"
#include "kernels/sm90/work_ring.cuh"
#include "pipeline/barriers.cuh"

namespace sm90::mla {

constexpr int kRows = 64;
static_assert(kPrefillKeys == kRows, "Q, K and V share a layout");

using Operand = Format<Query>::Operand;
using Softmax = OnlineSoftmax<kPrefillKeys, 2, Operand>;
using OperandTile = Tile<Operand, kRows, kHeadSize>;
template <class T>
using StoredTile = Tile<T, kRows, kHeadSize, OperandTile::kSlabColumns * sizeof(T)>;

// A QK thread passes its registers to the PV threads that have the same rows.
struct WeightTile {
  uint4 words[sizeof(Softmax::Weights) / 16][128];
};

// They go with each tile of weights.
struct RowStatistics {
  RowTotal totals[kRows];  // with an item's last tile
  float rescale[kRows];    // of the output so far
};

using QueryRing = Ring<WorkRing::kBarriersEnd, kSharedBase + kControlBytes, 1, OperandTile::kBytes>;
using KeyRing = RingAfter<QueryRing, 1 + kLatent, OperandTile::kBytes>;
using ValueRing = Either<kLatent, KeyRing, RingAfter<KeyRing, 1, OperandTile::kBytes>>;
using WeightRing = RingAfter<ValueRing, 1, sizeof(WeightTile), kEachLane>;

static_assert(WeightRing::kBarriersEnd + sizeof(RowStatistics) <= kSharedBase + kControlBytes);
static_assert(WeightRing::kDataEnd == kSharedBase + kSharedBytes);

DEVICE RowStatistics& row_statistics() {
  return ptx::shared_at<RowStatistics>(WeightRing::kBarriersEnd);
}

DEVICE void init_barriers() {
  WorkRing::init((kLatent ? 2 : 3) + 4 + 8);
  QueryRing::init(1, 4);
  if (!kLatent) KeyRing::init(1, 4);
  ValueRing::init(1, 8);  // QK has done with a tile before PV begins.
  WeightRing::init(4, 8);
}

}  // namespace sm90::mla
