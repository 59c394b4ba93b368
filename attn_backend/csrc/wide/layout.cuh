// The wide kernel's shared memory: pieces, barriers and the rows' notes, then a tile of Q, one each
// of K and V or two latent ones, and the weights. Tiles are 16-bit. FP8 is widened where it lands.
#pragma once
#include "prefill/pieces.cuh"
#include "prefill/tile.cuh"

namespace wide {

using prefill::Assignment, prefill::kEachLane, prefill::PieceRing, prefill::Ring, prefill::Tile;

constexpr int kRows = 64;
static_assert(kPrefillKeys == kRows, "Q, K and V share a layout");

using Operand = Either<same<Query, e4m3>, f16, Query>;
using Softmax = OnlineSoftmax<kPrefillKeys, 2, Operand>;
using WideTile = Tile<Operand, kRows, kHeadSize>;
template <class T>
using StoredTile = Tile<T, kRows, kHeadSize, WideTile::kSlabColumns * sizeof(T)>;

// A scoring thread passes its registers to the summing threads that have the same rows.
struct Weights {
  uint4 words[sizeof(Softmax::Weights) / 16][128];
};

// With each tile of weights, by `row_index`.
struct RowNotes {
  RowTotal totals[kRows];  // with a piece's last
  float shrink[kRows];     // of the sums so far
};

using QueryRing = Ring<PieceRing::kBarriersEnd, kSharedBase + kControlBytes, 1, WideTile::kBytes>;
using KeyRing = Ring<QueryRing::kBarriersEnd, QueryRing::kDataEnd, 1 + kLatent, WideTile::kBytes>;
using ValueRing =
    Either<kLatent, KeyRing, Ring<KeyRing::kBarriersEnd, KeyRing::kDataEnd, 1, WideTile::kBytes>>;
using WeightRing =
    Ring<ValueRing::kBarriersEnd, ValueRing::kDataEnd, 1, sizeof(Weights), kEachLane, kEachLane>;

static_assert(WeightRing::kBarriersEnd + sizeof(RowNotes) <= kSharedBase + kControlBytes);
static_assert(WeightRing::kDataEnd == kSharedBase + kSharedBytes);

DEVICE RowNotes& row_notes() { return ptx::shared_at<RowNotes>(WeightRing::kBarriersEnd); }

constexpr int kScorerBarrier = 1, kFirstSummerBarrier = 2;

DEVICE void init_barriers() {
  prefill::init_pieces((kLatent ? 2 : 3) + 4 + 8);
  QueryRing::init(1, 4);
  if (!kLatent) KeyRing::init(1, 4);
  ValueRing::init(1, 8);  // The scorer has done with a tile before the summers begin.
  WeightRing::init(4, 8);
}

}  // namespace wide
