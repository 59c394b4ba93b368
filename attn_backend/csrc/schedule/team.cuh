// A team is the warps that share a KV head on the decode path. Each takes one tile of every step.
#pragma once
#include "schedule/work.cuh"

struct Team {
  int shift, index, member;

  DEVICE Team(int shift, int warp)
      : shift(shift), index(warp >> shift), member(warp & ((1 << shift) - 1)) {}

  // The first key of this warp's first tile. Each step adds `key_stride`, which is negative.
  DEVICE int top_key(const KeyRange& keys, int tile_keys) const {
    return keys.top(tile_keys << shift) + member * tile_keys;
  }
  DEVICE int key_stride(int tile_keys) const { return -(tile_keys << shift); }
};
