// What the planner hands to the attention kernels.
#pragma once
#include "ptx/types.cuh"

// Keys are looked up, loaded and skipped in runs of this many, which never cross a page.
constexpr int kRunKeys = 16;

struct Span {
  int begin, end;

  DEVICE bool holds(int key) const { return key >= begin && key < end; }
  DEVICE bool covers(int key, int count) const { return key >= begin && key + count <= end; }
  DEVICE bool meets(int key, int count) const { return max(key, begin) < min(key + count, end); }
};

constexpr int kGathered = -1;

// A row is one query head of one token. A tile's rows are packed for GQA: the query heads of one KV
// head, token after token.
struct QueryRows {
  int request;      // or kGathered, for tokens of many requests; see schedule/sharing.cuh
  int kv_head;      // on the decode path, the first of as many as the block has teams
  int first_token;  // along q's token axis, or the first part of gathered tokens
  int tokens;
  int live_tokens;  // the leading tokens that see keys; the others get an empty result
  int diagonal;     // the key that lines up with the first token
};

// Keys are numbered from their request's start. A *step* is one pass of a main loop, over one tile
// of keys. Steps go from the last keys to the first, except in sm80/sparse_mla.
struct KeyRange {
  Span valid;  // No query of the request sees a key outside it. Those are *dead*, and may be NaN.
  int origin;  // where the key source starts, such as a block table's row; see kv/source.cuh
  int first;   // the lowest step's first key
  int steps;

  // The first key of the highest step.
  DEVICE int top(int step_keys) const { return first + (steps - 1) * step_keys; }
};

struct alignas(16) WorkTile {
  QueryRows rows;
  KeyRange keys;
  int team_shift;  // on the decode path, 2^team_shift warps divide each step of one head's keys
};

// Split-KV: several blocks each take some of a tile's keys, and leave a partial result in a slot of
// the scratch memory. The splits of one tile have consecutive slots.
struct alignas(16) KvSplit {
  int first_slot;
  int count;
  int index;  // of this split

  DEVICE bool is_whole() const { return count == 1; }
  DEVICE int slot() const { return first_slot + index; }
};

// What a block runs in one go: a work tile, or one KV split of it with only that split's keys.
struct WorkItem {
  WorkTile tile;
  KvSplit split;

  DEVICE static WorkItem whole(const WorkTile& tile) { return {tile, {0, 1, 0}}; }
};

// Stream-K: a block's range of a list of work tiles. Only its two ends can be split.
struct alignas(16) StreamKRange {
  int first_tile;
  int items;
  int rank;  // of this range along the list
  WorkItem first, last;
};

// The prefill tiles that run whole, longest first. The first `assigned` are assigned statically to
// the ranks from `first_rank` on. A block that runs out of work takes the others from a counter.
struct alignas(16) TileQueue {
  int first_tile;
  int tiles;
  int assigned;
  int first_rank;
};

// The static assignment goes back and forth over the blocks, which pairs long tiles with short.
DEVICE int assigned_tile(int round, int block, int blocks) {
  return round * blocks + (round % 2 ? blocks - 1 - block : block);
}
