// What the planner hands to the attention kernels.
#pragma once
#include "ptx/types.cuh"

// Keys are looked up, loaded and skipped in groups that never cross a page.
constexpr int kGroupKeys = 16;

// A tile of one request's queries, with all the keys that it sees. Its rows are the query heads
// of one KV head, token after token.
struct alignas(16) Unit {
  int request;
  int kv_head;      // on the decode path, the first of as many as the block has teams
  int first_token;  // along q's token axis
  int tokens;
  int live_tokens;  // the leading tokens that see keys; the others get an empty result
  int diagonal;     // the key that lines up with the first token
  int key_begin;    // no query of the request sees a key outside [key_begin, key_end)
  int key_end;
  int key_base;   // where the request starts along packed k's token axis
  int first_key;  // of the first step
  int steps;
  int team_shift;  // on the decode path, 2^team_shift warps take turns on one head's keys
};

// Blocks are numbered by seat in a plan. A unit whose keys are cut runs on consecutive seats.
struct Split {
  int first_seat;
  int pieces;
  int index;  // of this piece
};

// The steps of a unit that one block runs.
struct alignas(16) Piece {
  Unit unit;
  Split split;
};

// A block's stretch of a line of units. Only its two ends can be cut.
struct alignas(16) Share {
  Unit first;  // a copy, which saves a dependent load when the kernel starts
  int first_unit;
  int units;
  int first_step;  // of the first unit
  int end_step;    // of the last unit
  int seat;
  int head_first_seat;  // of the first unit, if first_step > 0
  int head_pieces;
  int tail_pieces;  // of the last unit, if it starts here and ends elsewhere
};

// The prefill units that run whole, longest first. The first `dealt` go back and forth over the
// seats from `first_seat` on. Any block that runs out of work draws a ticket for the others.
struct alignas(16) Queue {
  int first_unit;
  int units;
  int dealt;
  int first_seat;
};

DEVICE int dealt_index(int round, int place, int seats) {
  return round * seats + (round % 2 ? seats - 1 - place : place);
}
