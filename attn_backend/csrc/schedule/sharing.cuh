// What the planner hands to the attention kernels about shared prefixes.
//
// Requests whose block tables start with the same pages form a tree. For each node of it that is
// worth sharing, the members' tokens are gathered into work tiles that read the node's keys once.
// Each member's own tile then has only the keys after its last node.
//
// A *part* is one token's partial result over one node, or over its own keys. Parts are numbered,
// and a gathered tile's tokens are consecutive parts. schedule/prefix_merge.cuh sums them.
#pragma once
#include "ptx/types.cuh"

constexpr int kMostSharedNodes = 3;  // on the way from the root to one request
constexpr int kNoPart = -1;

struct alignas(16) SharingPlan {
  int tokens;       // that have parts; 0 if this batch shares nothing
  int has_prefill;  // whether any work tile takes the prefill path
  i64 saved_keys;   // reads of a key that sharing spares, for each KV head
};

// The token that a part belongs to.
struct alignas(8) PartOwner {
  int request, token;
};

// A token's parts: its own first, and then its nodes', with kNoPart for the rest.
struct alignas(16) TokenParts {
  int parts[1 + kMostSharedNodes];
};

// A part can be split over its keys too. Its first KV split has a scratch row of its own, and the
// others lie in their splits' slots.
struct alignas(8) PartSplits {
  int first_row;  // in the first of those slots, counted from the start of the scratch memory
  int count;
};

// These return to zero by the end of each launch.
struct PrefixMergeCounters {
  u32 blocks;  // those that have arrived, times 2^16, plus those that have started
  u32 next_slice;
  u32 departures;
};
