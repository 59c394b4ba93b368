// Sums across the planner's one block.
#pragma once
#include "ptx/types.cuh"

constexpr int kPlanThreads = 512;
constexpr int kPlanWarps = kPlanThreads / 32;

// Returns `carry` plus the values of the threads before this one, and adds all values to `carry`.
template <class T>
DEVICE T running_sum(T value, T& carry) {
  __shared__ T warp_sums[kPlanWarps];
  T inclusive = value;
  UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const T below = __shfl_up_sync(kAllLanes, inclusive, distance);
    if (lane_index() >= distance) inclusive += below;
  }
  if (lane_index() == 31) warp_sums[threadIdx.x / 32] = inclusive;
  __syncthreads();
  T before = carry + inclusive - value;
  UNROLL
  for (int warp = 0; warp < kPlanWarps; ++warp) {
    if (warp < threadIdx.x / 32) before += warp_sums[warp];
    carry += warp_sums[warp];
  }
  __syncthreads();
  return before;
}

// The last index in [0, count) whose entry is at most `target`, in a list that never falls.
template <class T>
DEVICE int last_at_most(const T* sorted, int count, T target) {
  int low = 0;
  while (count > 1) {
    const int half = count / 2;
    if (sorted[low + half] <= target) low += half;
    count -= half;
  }
  return low;
}
