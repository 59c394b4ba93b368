// One warp's part of one work item. The main loop has no registers to spare, so this lives in
// shared memory and is read where it is needed.
#pragma once
#include "attention/row.cuh"
#include "kv/source.cuh"
#include "schedule/team.cuh"

namespace generic {

struct alignas(16) Task {
  WorkItem item;
  Span seen, unmasked;  // by any of the warp's rows, and by all
  KeyLookup lookup;     // of the keys that any row of the item sees
  int top_key, key_stride;
  int kv_head;
  alignas(16) KeyPlace places[32];  // of the keys that the warp copies next

  DEVICE int key(int step) const { return top_key + step * key_stride; }

  template <class Path>
  DEVICE void open(const AttentionParams& p, const WorkItem& next, int warp) {
    __syncwarp();
    if (lane_index() == 0) {
      const WorkTile& work = next.tile;
      const Team team = Path::team(work, warp);
      const Mask mask(p, work);
      const int first_token = token_of_row(p, Path::first_row(warp));
      const int last_token =
          min(token_of_row(p, Path::first_row(warp) + Path::kRows - 1), work.rows.live_tokens - 1);
      item = next;
      seen = mask.seen_by_any(first_token, last_token);
      unmasked = mask.seen_by_all(first_token, last_token);
      top_key = team.top_key(work.keys, Path::kKeys);
      key_stride = team.key_stride(Path::kKeys);
      kv_head = work.rows.kv_head + (Path::kTeamsShareHead ? 0 : team.index);
      const Span any = mask.seen_by_any();
      const int begin = max(any.begin, work.keys.first);
      lookup = {{begin, max(any.end, begin)}, work.keys.origin};
    }
    __syncwarp();
  }
};

}  // namespace generic
