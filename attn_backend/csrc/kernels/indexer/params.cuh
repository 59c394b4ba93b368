// The argument of the indexer's kernels. The launcher reads its layout from this file.
#pragma once
#include "ptx/memory.cuh"

// A page of keys holds all its tokens' 128 e4m3 codes, and then their float32 scales. Strides of q
// and of the keys are in bytes, and the others in elements.
struct IndexerParams {
  const int* requests;  // [tokens]
  const int* lengths;   // [tokens]: the keys that each sees
  const int* block_table;
  const char* q;         // e4m3 [tokens, heads, 128]
  const float* weights;  // [tokens, heads]
  const char* keys;
  float* scores;   // [tokens, keys]
  int* positions;  // [tokens, top_k]
  int* slots;      // the same
  i64 key_page_stride;
  i64 score_stride;
  int table_stride;
  int page_size;
  int top_k;
  int splits;  // blocks that score one token's keys
};

DEVICE const int* pages_of(const IndexerParams& p, int token) {
  return p.block_table + i64(ptx::load(p.requests + token)) * p.table_stride;
}
