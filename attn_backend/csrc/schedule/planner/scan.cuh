// Sums across the planner's one block.
#pragma once
#include "ptx/types.cuh"

constexpr int kPlanThreads = 512;
constexpr int kPlanWarps = kPlanThreads / 32;

// The sum over the lanes up to this one, in the first `kLanes` lanes.
template <int kLanes, class T>
DEVICE T sum_up_to_lane(T value) {
  UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

template <class T>
struct BlockSums {
  T before, total;  // of the threads before this one, and of all
};

// The planner runs once, from a cold instruction cache, so one shared copy of this is faster.
template <class T>
__device__ __noinline__ BlockSums<T> sum_over_block(T value) {
  __shared__ T warp_sums[kPlanWarps];
  const int warp = threadIdx.x / 32;
  const T in_warp = sum_up_to_lane<32>(value);
  if (lane_index() == 31) warp_sums[warp] = in_warp;
  __syncthreads();
  const T warps = sum_up_to_lane<kPlanWarps>(warp_sums[lane_index() % kPlanWarps]);
  const T through_warp = __shfl_sync(kAllLanes, warps, warp);
  const BlockSums<T> sums = {through_warp - warp_sums[warp] + in_warp - value,
                             __shfl_sync(kAllLanes, warps, kPlanWarps - 1)};
  __syncthreads();
  return sums;
}

// Returns `carry` plus the values of the threads before this one, and adds all values to `carry`.
template <class T>
DEVICE T running_sum(T value, T& carry) {
  const BlockSums<T> sums = sum_over_block(value);
  const T before = carry + sums.before;
  carry += sums.total;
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
