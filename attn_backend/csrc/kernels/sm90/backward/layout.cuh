// The gradients' shared memory: the work ring, the mbarriers and the rows' statistics; then the
// held and the passing tiles, the logits' gradients, and a slab for each consumer warp.
#pragma once
#include "attention/logits.cuh"
#include "kernels/sm90/backward/statistics.cuh"
#include "kernels/sm90/slab.cuh"
#include "pipeline/ring.cuh"

namespace sm90::backward {

constexpr Side kHeld = kHoldsKeys ? kKeys : kQueries;
constexpr int kStep = kHoldsKeys ? kQueryStep : kKeyStep;
constexpr int kConsumerWarps = 8;

// One head of a held tile. Its steps start at `start`, and are `stride` tokens apart.
struct Assignment {
  HeldTile tile;
  int head;
  int start, stride;
  int first_query_tile;  // of the request
  float softmax_scale;
  LogitScale<> scale;

  // Calls `step(token, head, is_last)` for each passing tile. Keys meet every head of their group.
  template <class Step>
  DEVICE void for_each_step(const BackwardParams& p, Step step) const {
    const int heads = kHoldsKeys ? p.group_size : 1;
    const int first_head = uniform(kHoldsKeys ? head * heads : head / p.group_size);
    const int apart = uniform(stride);
    int token = uniform(start), own = 0;
    NO_UNROLL
    for (int left = uniform(tile.steps) * heads; left > 0; --left) {
      step(token, first_head + own, left == 1);
      if (++own == heads) own = 0, token += apart;
    }
  }
};

struct WorkRing : Ring<kSharedBase + 4 * sizeof(Assignment), kSharedBase, 4, sizeof(Assignment),
                       kEachLane, kEachLane> {
  DEVICE Assignment& assignment() const { return ptx::shared_at<Assignment>(data()); }

  // A tile of no steps ends the block's work.
  DEVICE bool wait_for_work() const {
    wait_full();
    return uniform(assignment().tile.steps) > 0;
  }
};

// A stage has two tiles: q and d_out, or k and v. Each lane reads q's statistics itself.
using Held = Tile<bf16, kHeldRows, kColumns>;
using Passing = Tile<bf16, kStep, kColumns>;
using HeldRing = Ring<WorkRing::kBarriersEnd, kSharedBase + kControlBytes, kHeldStages,
                      2 * Held::kBytes, kOneLane, kHoldsKeys ? kOneLane : kEachLane>;
using PassingRing = RingAfter<HeldRing, kPassingStages, 2 * Passing::kBytes, kOneLane,
                              kHoldsKeys ? kEachLane : kOneLane>;

// dS, as keys by queries. Each warpgroup writes its own keys, and reads all of the step before.
using LogitGradients = Tile<bf16, kHeldRows, kStep>;
using LogitRing = RingAfter<PassingRing, kSumsQueries ? 2 : 0, LogitGradients::kBytes>;

constexpr u32 kLanded = LogitRing::kBarriersEnd;  // an mbarrier for each producer warp
constexpr u32 kOutputSlabs = LogitRing::kDataEnd;

// The statistics travel with q, whichever ring that is in.
constexpr u32 kStatistics = kLanded + 4 * 8;
constexpr int kStageStatistics = (kHoldsKeys ? kStep : kHeldRows) / 64 * sizeof(RowStatistics);
DEVICE u32 statistics_of(u32 stage) { return kStatistics + stage * kStageStatistics; }

static_assert(kPassingStages <= 3, "each has a producer warp");
static_assert(kStatistics + (kHoldsKeys ? kPassingStages : kHeldStages) * kStageStatistics <=
              kSharedBase + kControlBytes);
static_assert(kOutputSlabs + kConsumerWarps * kOutputSlabBytes <= kSharedBase + kSharedBytes);
static_assert(!kSumsQueries || kStep * kColumns == 2 * kPieceFloats, "a piece for each warpgroup");

DEVICE void init_barriers() {
  WorkRing::init(1, kConsumerWarps + kPassingStages);
  HeldRing::init(1, kConsumerWarps);
  PassingRing::init(1, kConsumerWarps);
  LogitRing::init(kConsumerWarps, kConsumerWarps);
  UNROLL
  for (int warp = 0; warp < 4; ++warp) ptx::mbarrier_init(kLanded + 8 * warp, 1);
}

}  // namespace sm90::backward
