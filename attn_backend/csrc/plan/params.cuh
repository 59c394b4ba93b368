// The planner's argument. The launcher reads its layout from this file.
#pragma once
#include "common/work.cuh"

// Costs are nanoseconds on one multiprocessor; `Line` says what each is for.
struct PlanParams {
  const int* cu_seqlens_q;
  const int* cu_seqlens_k;
  const int* seqused_q;
  const int* seqused_k;
  const int* leftpad_k;
  int requests;
  int padded_queries;
  int padded_keys;
  int window_left;
  int window_right;
  int kv_heads;
  int group_size;
  int blocks;
  // Neighbouring blocks tend to share a path to memory, which few of them can fill. So consecutive
  // seats lie this many blocks apart.
  int seat_stride;
  int max_splits;
  int capacity;  // tiles of queries that the buffers hold

  int decode_tokens;  // per tile; 0 sends every request to the prefill path
  int decode_keys;
  int decode_warp_shift;

  int decode_step_cost;
  int decode_unit_cost;
  int decode_merge_cost;
  int decode_piece_cost;

  int prefill_tokens;  // per tile; 0 sends every request to the decode path
  int prefill_keys;
  int prefill_alignment;  // of a unit's first key
  int prefill_step_cost;
  int prefill_unit_cost;
  int prefill_merge_cost;
  int prefill_piece_cost;
  int prefill_shared_piece_cost;  // when the pieces have nothing else to do, and share the merge

  int* first_tile;  // [requests + 1]
  Unit* tiles;      // [capacity]
  i64* line;        // [capacity * kv_heads + 1]
  Unit* decode_units;
  Unit* prefill_units;
  Share* decode_shares;
  Share* prefill_shares;
  Queue* queue;
  u32* counters;  // zeroed, in case a launch was cut short
  int counter_count;
};
