// Stores the new tokens among the keys of one warp's work items, before the main loop starts. The
// warps of a team all store the same ones, so that none waits for another.
#pragma once
#include "kernels/sm80/decode/layout.cuh"
#include "kv/new_tokens.cuh"

namespace decode {

class Writer {
  const AttentionParams& p;
  const int warp, items;
  int next_item;  // Indices below 0 come first, one for each KV head of each contended token.

  struct NewTokens {
    int first, count, kv_head;
  };
  NewTokens own;  // Each lane holds those of one item.

 public:
  // Reads only the plan.
  DEVICE Writer(const AttentionParams& p, int warp, int items, int contended_tokens)
      : p(p),
        warp(warp),
        items(kWritesCache && p.slots ? items : 0),
        next_item(-uniform(contended_tokens) * p.kv_heads) {
    find_new_tokens(0);
  }

  // Stores what is still missing of the first `end` items.
  DEVICE void write_items(int end) {
    NO_UNROLL
    while (kWritesCache && next_item < min(end, items)) {
      const NewTokens tokens = next_item < 0 ? contended(~next_item) : of_lane(next_item % 32);
      write_new_tokens(p, tokens.first, tokens.count, tokens.kv_head);
      if (++next_item > 0 && next_item % 32 == 0) find_new_tokens(next_item);
    }
  }

 private:
  DEVICE NewTokens contended(u32 index) const {
    return {ptx::load(p.contended_tokens + 1 + index / p.kv_heads), 1, int(index % p.kv_heads)};
  }

  DEVICE NewTokens of_lane(int lane) const {
    return {__shfl_sync(kAllLanes, own.first, lane), __shfl_sync(kAllLanes, own.count, lane),
            __shfl_sync(kAllLanes, own.kv_head, lane)};
  }

  DEVICE void find_new_tokens(int first_item) {
    if (first_item >= items) return;
    const WorkTile work = range_of(p).tile(min(first_item + lane_index(), items - 1));
    const Span seen = Mask(p, work).seen_by_any();
    const int step_keys = kDecodeKeys << work.team_shift;
    const int first = max(max(work.keys.first, seen.begin), work.rows.diagonal);
    own.first = work.rows.first_token + first - work.rows.diagonal;
    own.count = min(work.keys.top(step_keys) + step_keys, seen.end) - first;
    own.kv_head = work.rows.kv_head + Team(work.team_shift, warp).index;
  }
};

}  // namespace decode
