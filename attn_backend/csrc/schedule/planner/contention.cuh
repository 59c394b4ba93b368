// Finds the new tokens that fill a page which another request holds; see kv/new_tokens.cuh.
//
// An engine gives a page to a second request only once it is full or this batch fills it, and at
// the same column of the block table. So few pages need a look, and each only down one column.
#pragma once
#include "ptx/sync.cuh"
#include "schedule/planner/query_tiles.cuh"
#include "schedule/planner/scan.cuh"

// Whether another request has the same page at `column`. A whole warp calls it.
DEVICE bool another_holds(const PlanParams& p, int request, int column) {
  const int* const pages = p.block_table + column;
  const int page = pages[i64(request) * p.table_stride];
  bool held = false;
  UNROLL_FOUR_TIMES
  for (int other = lane_index(); other < p.requests; other += 32)
    held |= (pages[i64(other) * p.table_stride] == page) & (other != request) &
            (p.seqused_k[other] > column * p.page_size);
  return __any_sync(kAllLanes, held);
}

// Fills `p.contended_tokens`, and returns whether there are any.
DEVICE bool list_contended_tokens(const PlanParams& p) {
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  // Neighbours go to different warps, since requests that started together fill pages together.
  constexpr int kWarps = kPlanThreads / 32;
  for (int first = threadIdx.x / 32; first < p.requests; first += kPlanThreads) {
    const int own = first + lane_index() * kWarps;
    const int queries = own < p.requests ? query_count(p, own) : 0;
    const int keys = queries > 0 ? min(p.seqused_k[own], p.padded_keys) : 0;
    const int begin = max(keys - queries, 0) / p.page_size, end = keys / p.page_size;
    bool contended = false;
    for (u32 filling = __ballot_sync(kAllLanes, begin < end); filling; filling &= filling - 1) {
      const int lane = __ffs(filling) - 1, lane_end = __shfl_sync(kAllLanes, end, lane);
      for (int column = __shfl_sync(kAllLanes, begin, lane); column < lane_end; ++column)
        contended |= another_holds(p, first + lane * kWarps, column) & (lane == lane_index());
    }
    if (contended) {
      int* const tokens = p.contended_tokens + 1 + atomicAdd(&count, queries);
      for (int i = 0; i < queries; ++i) tokens[i] = p.cu_seqlens_q[own] + i;
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) p.contended_tokens[0] = count;
  return count > 0;
}
