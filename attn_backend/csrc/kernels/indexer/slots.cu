// Turns the positions that a token has picked into slots of a paged cache. One block per token.
#include "kernels/indexer/params.cuh"

extern "C" __global__ void attn_backend_indexer_slots(const IndexerParams p) {
  const u32 length = p.lengths[blockIdx.x], page_size = p.page_size;
  const int* const pages = pages_of(p, blockIdx.x);
  const i64 first = i64(blockIdx.x) * p.top_k;
  UNROLL_FOUR_TIMES
  for (int i = threadIdx.x; i < p.top_k; i += blockDim.x) {
    const u32 position = p.positions[first + i];
    p.slots[first + i] =
        position < length ? pages[position / page_size] * page_size + position % page_size : -1;
  }
}
