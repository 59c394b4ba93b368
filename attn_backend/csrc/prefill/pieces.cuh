// The ring through which the scheduler tells all other warps what to do. It opens shared memory.
#pragma once
#include "common/row.cuh"
#include "prefill/ring.cuh"

namespace prefill {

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
                       sizeof(Assignment), kOneLane, kEachLane>;

DEVICE void init_pieces(int readers) {
  ptx::mbarrier_init(kNearlyDone, 1);
  ptx::mbarrier_init(kValuesLanded, 1);
  UNROLL
  for (int i = 0; i < kPieceStages; ++i) ptx::mbarrier_init(kAssignmentComplete + 8 * i, kEachLane);
  PieceRing::init(1, readers);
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

// The scheduler commits to what follows a longer piece only when this many steps are left to load.
constexpr int kLeadSteps = 3;

// The warp that loads K calls this before each step.
DEVICE void announce_the_end(int steps, int left) {
  if (left == kLeadSteps && steps > kLeadSteps && ptx::elect_one())
    ptx::mbarrier_arrive(kNearlyDone);
}

}  // namespace prefill
