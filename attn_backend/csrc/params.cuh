// The attention kernels' argument. The launcher reads its layout from this file.
#pragma once
#include "schedule/sharing.cuh"
#include "schedule/work.cuh"

struct RowTotal;

// Strides of q, k, v and out are in bytes, and the others in elements. A request stride is 0 where
// requests lie along the token axis. Padded k and v have one page per request.
struct AttentionParams {
  const StreamKRange* decode_ranges;
  const WorkTile* decode_tiles;
  const int* block_table;
  const char* q;
  const char* k;
  const char* v;
  i64 k_page_stride;
  i64 k_token_stride;
  i64 k_head_stride;
  i64 v_page_stride;
  i64 v_token_stride;
  i64 v_head_stride;
  i64 q_request_stride;
  i64 q_token_stride;
  i64 q_head_stride;
  int key_source;  // see kv/source.cuh
  int table_stride;
  int page_size;
  int cache_slots;       // if the keys are indexed
  int group_size;        // query heads per KV head
  int group_reciprocal;  // ceil(2^16 / group_size)
  int window_left;
  int window_right;
  int padded_queries;
  int padded_keys;
  float softmax_scale;
  float softcap;
  const float* request_scales;
  const float* q_descale;
  const float* k_descale;
  const float* v_descale;
  const float* out_descale;
  const void* sinks;
  int q_descale_request_stride;
  int q_descale_head_stride;
  int k_descale_request_stride;
  int k_descale_head_stride;
  int v_descale_request_stride;
  int v_descale_head_stride;
  int sink_type;  // 0: float32 or none, 1: float16, 2: bfloat16
  char* out;
  i64 out_request_stride;
  i64 out_token_stride;
  i64 out_head_stride;
  float* lse;
  i64 lse_request_stride;
  i64 lse_head_stride;
  i64 lse_token_stride;
  float* partial_outputs;    // [slots, kSlotRows, kValueSize]
  RowTotal* partial_totals;  // [slots, kSlotRows]
  u32* arrivals;             // [slots, kArrivalsPerSlot]
  const StreamKRange* prefill_ranges;
  const WorkTile* prefill_tiles;
  const TileQueue* queue;
  u32* tile_counter;
  const float* alibi_slopes;
  int alibi_request_stride;
  int alibi_head_stride;

  // Only for kernels that write the cache; see kv/new_tokens.cuh.
  const i64* slots;  // or null, if the cache holds the new tokens already
  const char* new_k;
  const char* new_v;
  i64 new_k_token_stride;
  i64 new_k_head_stride;
  i64 new_v_token_stride;
  i64 new_v_head_stride;
  const int* contended_tokens;  // their count, and then each
  int new_tokens_are_bf16;
  int kv_heads;

  // Only for kernels that share prefixes.
  const SharingPlan* sharing;
  const int* first_own_part;  // [requests]
  const PartOwner* part_owners;
  const TokenParts* token_parts;
  PartSplits* part_splits;  // [parts, q_heads]
  PrefixMergeCounters* prefix_merge;
  int first_part_row;  // of the partial results, which go on with [parts, q_heads]
  int q_heads;
};
