// The backward kernels' argument. The launcher reads its layout from this file.
#pragma once
#include "ptx/types.cuh"

struct HeldTile;
struct RowStatistics;

// Strides are in bytes, and a request stride is 0 where requests lie along the token axis. The
// tensors without strides are contiguous.
struct BackwardParams {
  const int* cu_seqlens_q;
  const int* cu_seqlens_k;
  const int* seqused_q;
  const int* seqused_k;
  const int* leftpad_k;
  int requests;
  int padded_queries;
  int padded_keys;
  int lse_tokens;  // the LSE's last dimension
  int q_heads;
  int kv_heads;
  int group_size;
  int window_left;
  int window_right;
  int batch_invariant;
  float softmax_scale;
  float softcap;
  float large_lse;  // see kernels/gradients.py for these two
  float logit_noise;
  const float* request_scales;
  const void* sinks;
  int sink_type;

  const char* q;
  i64 q_request_stride;
  i64 q_token_stride;
  i64 q_head_stride;
  const char* k;
  i64 k_request_stride;
  i64 k_token_stride;
  i64 k_head_stride;
  const char* v;
  i64 v_request_stride;
  i64 v_token_stride;
  i64 v_head_stride;
  const char* out;
  i64 out_request_stride;
  i64 out_token_stride;
  i64 out_head_stride;
  const char* d_out;
  i64 d_out_request_stride;
  i64 d_out_token_stride;
  i64 d_out_head_stride;
  const float* lse;
  const float* d_lse;  // or null
  bf16* d_q;
  bf16* d_k;
  bf16* d_v;
  float* delta;
  float* d_sinks;  // or null

  int query_tiles;
  int key_tiles;
  HeldTile* query_list;  // longest first
  HeldTile* key_list;
  RowStatistics* statistics;  // [q_heads, query_tiles, 2]
  float* query_sums;          // [q_heads, query_tiles, 128 x kColumns], if the sums are unordered
};
