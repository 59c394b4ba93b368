// The warp that runs the tile scheduler, and fills the work ring.
#pragma once
#include "kernels/sm90/work_ring.cuh"
#include "schedule/merge.cuh"
#include "schedule/tile_scheduler.cuh"

namespace sm90 {

// The `Worker` of `schedule_prefill`. `accept` publishes an item, so that the loaders can start,
// and `complete` adds its scales and sinks, which the previous kernel may have written.
class Scheduler {
  const AttentionParams& p;
  WorkRing ring;
  u32 phase = 0;
  bool must_wait = false;

 public:
  DEVICE explicit Scheduler(const AttentionParams& p) : p(p) {}

  DEVICE void run(const PrefillPlan& plan) { schedule_prefill(p, plan, *this); }

  DEVICE int next_tile(int tiles) {
    ptx::wait_for_previous_kernel();
    wait_until_needed();
    return count_next_tile(p, tiles);
  }

  DEVICE void accept(const WorkItem& item) {
    wait_until_needed();
    ring.wait_empty();
    if (lane_index() == 0) ring.assignment().item = item;
    arrive<kOneLane>(ring.full());
    must_wait = item.tile.keys.steps > kLeadSteps;
  }

  DEVICE void complete(bool) {
    ptx::wait_for_previous_kernel();
    Assignment& assignment = ring.assignment();
    if (kShares && uniform(assignment.item.tile.rows.request) == kGathered)
      load_gathered_factors(assignment);
    else
      load_factors(assignment);
    ring.publish_factors();
    ring.advance();
  }

 protected:
  DEVICE const WorkTile& accepted() const { return ring.assignment().item.tile; }

 private:
  DEVICE void load_factors(Assignment& assignment) const {
    const QueryRows& rows = assignment.item.tile.rows;
    const Row first(p, rows, rows.kv_head, 0);
    const LogitScale<> scale(p, rows.request, rows.kv_head);
    const float descale = value_scale(p, rows.request, rows.kv_head);
    const int first_part = first_part_of(p, rows);
    NO_UNROLL
    for (int head = lane_index(); head < p.group_size; head += 32)
      assignment.sinks[head] = sink_logit(p, first.head + head);
    if (lane_index() == 0) {
      assignment.scale = scale;
      assignment.value_scale = descale;
      if constexpr (kShares) assignment.first_part = first_part, assignment.scales_differ = false;
      assignment.out = first.output(p);
    }
  }

  DEVICE void load_gathered_factors(Assignment& assignment) const {
    const QueryRows& rows = assignment.item.tile.rows;
    float first_scale = 0;
    bool differs = false;
    NO_UNROLL
    for (int first = 0; first < uniform(rows.tokens); first += 32) {
      const int token = min(first + lane_index(), rows.tokens - 1);
      const PartOwner owner = ptx::load(p.part_owners + rows.first_token + token);
      const float scale = softmax_scale(p, owner.request, rows.kv_head);
      if (token == first + lane_index()) assignment.token_scales[token] = scale;
      if (first == 0) first_scale = __shfl_sync(kAllLanes, scale, 0);
      differs |= scale != first_scale;
    }
    differs = __any_sync(kAllLanes, differs);
    if (lane_index() == 0) {
      assignment.scale.set(p, 0, differs ? 1.0f : first_scale);
      assignment.first_part = rows.first_token, assignment.scales_differ = differs;
    }
  }

  DEVICE void wait_until_needed() {
    if (must_wait) ptx::mbarrier_wait(kItemNearlyLoaded, phase), phase ^= 1;
    must_wait = false;
  }
};

}  // namespace sm90
