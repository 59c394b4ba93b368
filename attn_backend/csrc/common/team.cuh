// The warps that share a KV head within a unit. They take its tiles in turn.
#pragma once
#include "common/work.cuh"
#include "config.cuh"

struct Team {
  int shift, index, member;

  DEVICE Team(int shift, int warp)
      : shift(shift), index(warp >> shift), member(warp & ((1 << shift) - 1)) {}

  // Like prefill, a warp goes from its last tile to its first.
  DEVICE int top_key(const Unit& unit, int tile_keys) const {
    return unit.first_key + (((unit.steps - 1) << shift) + member) * tile_keys;
  }
  DEVICE int key_stride(int tile_keys) const { return -(tile_keys << shift); }
};
