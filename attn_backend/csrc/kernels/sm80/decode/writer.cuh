// Stores the new tokens among the keys of one warp's work items, before the main loop starts. The
// warps of a team all store the same ones, so that none waits for another.
#pragma once
#include "kernels/sm80/decode/layout.cuh"
#include "kv/new_tokens.cuh"

namespace decode {

class Writer {
  const AttentionParams& p;
  const int warp, items;
  int next_item = 0;

  // Each lane holds those of one item.
  int first_token, count, kv_head;

 public:
  // Reads only the plan.
  DEVICE Writer(const AttentionParams& p, int warp, int items)
      : p(p), warp(warp), items(kWritesCache && p.slots ? items : 0) {
    find_new_tokens();
  }

  // Stores what is still missing of the first `end` items.
  DEVICE void write_items(int end) {
    NO_UNROLL
    while (next_item < min(end, items)) {
      auto own = [&](int value) { return __shfl_sync(kAllLanes, value, next_item % 32); };
      write_new_tokens(p, own(first_token), own(count), own(kv_head));
      if (++next_item % 32 == 0) find_new_tokens();
    }
  }

 private:
  DEVICE void find_new_tokens() {
    if (next_item >= items) return;
    const WorkTile work = range_of(p).tile(min(next_item + lane_index(), items - 1));
    const Span seen = Mask(p, work).seen_by_any();
    const int step_keys = kDecodeKeys << work.team_shift;
    const int first = max(max(work.keys.first, seen.begin), work.rows.diagonal);
    first_token = work.rows.first_token + first - work.rows.diagonal;
    count = min(work.keys.top(step_keys) + step_keys, seen.end) - first;
    kv_head = work.rows.kv_head + Team(work.team_shift, warp).index;
  }
};

}  // namespace decode
