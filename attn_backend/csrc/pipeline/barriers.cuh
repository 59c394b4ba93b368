// The named barriers, of which a block has sixteen. Number 0 is __syncthreads.
#pragma once
#include "ptx/sync.cuh"

enum NamedBarrier {
  kFirstTeamBarrier = 1,      // to 7: one for each possible team of the decode path
  kFirstPingPongBarrier = 8,  // to 10: one for each consumer warpgroup
  kQkBarrier = 11,            // the MLA kernel's QK warpgroup
  kFirstPvBarrier = 12,       // and 13: its PV warpgroups
  kPrefixMergeBarrier = 14,   // the warps that merge shared prefixes
  kPrefillStartBarrier = 15,  // a block's producers and consumers, after any decode
};

// Ping-pong: the warpgroups issue their matrix products in rotation, so that the tensor cores work
// for one while the others do their softmax.
template <int kWarpgroups>
struct PingPong {
  int warpgroup;

  DEVICE void start() const {
    if (warpgroup == kWarpgroups - 1) pass();
  }
  DEVICE void wait() const { ptx::barrier_sync(kFirstPingPongBarrier + warpgroup, 256); }
  DEVICE void pass() const {
    ptx::barrier_arrive(kFirstPingPongBarrier + (warpgroup + 1) % kWarpgroups, 256);
  }
};
