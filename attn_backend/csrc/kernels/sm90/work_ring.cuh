// The ring through which the scheduler warp tells all other warps what to do. It lies at the start
// of shared memory.
#pragma once
#include "attention/row.cuh"
#include "pipeline/ring.cuh"

namespace sm90 {

// A work item, and what the scheduler loads for it so that the other warps wait for no load.
struct Assignment {
  WorkItem item;
  // These factors follow a little later, so as not to hold up the loaders.
  LogitScale<> scale;
  float value_scale;
  int first_part;
  Output* out;  // of row 0
  int scales_differ;
  union {
    float sinks[kLargestGroup];
    float token_scales[kLargestGroup];  // of a gathered tile, whose sinks wait for the merge
  };

  DEVICE bool has_parts() const { return kShares && first_part != kNoPart; }
  DEVICE bool is_partial() const { return uniform(item.split.count > 1 || has_parts()); }

  // Requests that share a prefix seldom differ in their scales. If they do, `scale` is 1.
  DEVICE bool has_row_scales() const { return kShares && uniform(scales_differ); }

  // For a warp whose rows start at `first_row`.
  template <int kCount>
  DEVICE void apply_row_scales(const AttentionParams& p, int first_row,
                               float (&scores)[1][kCount]) const {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int token = token_of_row(p, lane_row(first_row, half));
      const float row_scale = token_scales[min(token, item.tile.rows.tokens - 1)];
      UNROLL
      for (int i = 0; i < kCount / 2; ++i) scores[0][score_index(half, i)] *= row_scale;
    }
  }
};

// The assignments come first, then these mbarriers, and then the ring's own.
constexpr int kWorkStages = 4;
constexpr u32 kItemNearlyLoaded = kSharedBase + kWorkStages * sizeof(Assignment);
constexpr u32 kValuesLanded = kItemNearlyLoaded + 8;  // a V tile that has dead slots to zero
constexpr u32 kFactorsReady = kValuesLanded + 8;      // one per stage

// The decode path's row totals overlay the assignments. A block ends its decode before any prefill.
struct WorkRing : Ring<kFactorsReady + 8 * kWorkStages, kSharedBase, kWorkStages,
                       sizeof(Assignment), kOneLane, kEachLane> {
  DEVICE static void init(int readers) {
    ptx::mbarrier_init(kItemNearlyLoaded, 1);
    ptx::mbarrier_init(kValuesLanded, 1);
    UNROLL
    for (int i = 0; i < kWorkStages; ++i) ptx::mbarrier_init(kFactorsReady + 8 * i, kEachLane);
    Ring::init(1, readers);
  }

  DEVICE Assignment& assignment() const { return ptx::shared_at<Assignment>(data()); }

  // A tile of no steps ends the block's work.
  DEVICE const WorkTile& wait_for_tile() const {
    wait_full();
    return assignment().item.tile;
  }

  DEVICE void publish_factors() const { arrive<kEachLane>(kFactorsReady + 8 * stage); }
  DEVICE void wait_for_factors() const { ptx::mbarrier_wait(kFactorsReady + 8 * stage, phase); }
};

// The first word of the Q tile, which the prefix merge borrows once the block's work is done.
constexpr u32 kSpareWord = kSharedBase + kControlBytes;

// A block that took its next item early would keep it from a block that is free sooner. So the
// scheduler waits until only this many steps of the present item are left to load.
constexpr int kLeadSteps = 3;

// The warp that loads K calls this before each step.
DEVICE void report_progress(int steps, int steps_left) {
  if (steps_left == kLeadSteps && steps > kLeadSteps && ptx::elect_one())
    ptx::mbarrier_arrive(kItemNearlyLoaded);
}

}  // namespace sm90
