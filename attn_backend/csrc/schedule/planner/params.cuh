// The planner's argument. The launcher reads its layout from this file.
#pragma once
#include "schedule/sharing.cuh"
#include "schedule/work.cuh"

// Costs are nanoseconds on one multiprocessor; `StreamK` says what each is for. Only their ratios
// matter.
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
  int heads_share_keys;  // MLA: the "KV heads" are sets of query heads on one latent cache
  int group_size;
  int blocks;
  // Neighbouring blocks tend to share a path to memory, and a few of them can saturate it. So
  // consecutive ranks lie this many blocks apart.
  int rank_stride;
  int max_splits;
  int capacity;  // query tiles that the buffers hold

  int decode_tokens;  // per tile; 0 sends every request to the prefill path
  int decode_keys;
  int decode_warp_shift;

  int decode_step_cost;
  int decode_tile_cost;
  int decode_merge_cost;
  int decode_split_cost;

  int prefill_tokens;  // per tile; 0 sends every request to the decode path
  int prefill_keys;
  int prefill_alignment;  // of a work tile's first key
  int prefill_step_cost;
  int prefill_tile_cost;
  int prefill_merge_cost;
  int prefill_split_cost;
  int prefill_shared_split_cost;  // when the splits' blocks are idle, and share the merge

  int* first_query_tile;  // [requests]
  WorkTile* query_tiles;  // [capacity]
  i64* starts;            // [capacity * kv_heads + 1]
  WorkTile* decode_tiles;
  WorkTile* prefill_tiles;
  StreamKRange* decode_ranges;
  StreamKRange* prefill_ranges;
  TileQueue* queue;
  u32* counters;  // zeroed, in case a launch was cut short
  int counter_count;

  const int* block_table;
  int table_stride;
  int page_size;
  int writes_cache;       // whether the attention kernel stores the new tokens
  int* contended_tokens;  // their count, and then each

  // Only for plans that share prefixes.
  int sharing_queries;    // the most queries that a request may have, and still share
  int sharing_tokens;     // the most in a batch. Their nodes may have twice as many parts.
  int sharing_nodes;      // the most for one request
  int sharing_height;     // tokens in a gathered tile
  float own_key_cost;     // of a key that one request reads for itself
  float shared_key_cost;  // of a key that a gathered tile reads
  float part_cost;        // of storing and merging one token's rows of a KV head
  int prefix_merge_cost;  // to every block, if anything is shared
  SharingPlan* sharing;
  int* first_own_part;  // [requests]
  int* shared_keys;     // [requests]
  PartOwner* part_owners;
  TokenParts* token_parts;
};
