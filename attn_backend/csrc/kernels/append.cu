// Finds the slots of tokens that are appended to a cache, and the requests' new lengths. A thread
// takes a token. One that its request has no room for gets the slot -1.
#include "ptx/types.cuh"

struct AppendParams {
  const int* lengths;
  const int* block_table;  // Without one, request n has page n alone.
  int* new_lengths;
  i64* slots;
  i64 length_stride;
  i64 table_stride;
  int tokens;
  int added;  // to each request
  int page_size;
  int pages;  // of each request
};

extern "C" __global__ void attn_backend_append(const AppendParams p) {
  const int token = blockIdx.x * blockDim.x + threadIdx.x;
  if (token >= p.tokens) return;
  const int request = token / p.added, length = p.lengths[request * p.length_stride];
  if (token % p.added == 0) p.new_lengths[request] = length + p.added;
  const u32 position = length + token % p.added, column = position / p.page_size;
  if (column >= p.pages) {
    p.slots[token] = -1;
  } else {
    const i64 page = p.block_table ? p.block_table[request * p.table_stride + column] : request;
    p.slots[token] = page * p.page_size + position % p.page_size;
  }
}
