// The warps that share a KV head within a unit. They take its tiles in turn.
#pragma once
#include "common/work.cuh"
#include "config.cuh"

struct Team {
  int shift, index, member;

  DEVICE Team(int shift, int warp)
      : shift(shift), index(warp >> shift), member(warp & ((1 << shift) - 1)) {}

  DEVICE int first_key(const Unit& unit) const { return unit.first_key + member * kDecodeKeys; }
  DEVICE int key_stride() const { return kDecodeKeys << shift; }
};
