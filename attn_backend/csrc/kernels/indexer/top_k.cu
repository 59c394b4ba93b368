// Picks a token's highest scores, and lists their positions in ascending order. One block per
// token.
//
// Three histograms find the last score that is kept, eleven of its bits at a time. Of the keys with
// just that score the earliest are kept, so the list does not depend on the threads' timing.
#include "kernels/indexer/params.cuh"
#include "schedule/planner/scan.cuh"

constexpr int kDigitBits = 11, kBins = 1 << kDigitBits, kOwnBins = kBins / kPlanThreads;

// An unsigned integer that falls as the score rises. Adding zero makes -0 equal to 0.
DEVICE u32 rank_of(float score) {
  const u32 bits = __float_as_uint(score + 0.0f);
  return bits >> 31 ? bits : ~bits & 0x7fffffff;
}

// A thread has consecutive keys.
struct OwnKeys {
  const float* scores;
  int begin, end;

  template <class Function>
  DEVICE void for_each(Function function) const {
    UNROLL_FOUR_TIMES
    for (int key = begin; key < end; key += 4) {
      const float4 four = *reinterpret_cast<const float4*>(scores + key);
      const float values[] = {four.x, four.y, four.z, four.w};
      UNROLL
      for (int i = 0; i < 4; ++i)
        if (key + i < end) function(key + i, rank_of(values[i]));
    }
  }
};

// The leading bits of the last rank that is kept, and how many ranks with those bits are.
struct Threshold {
  u32 rank;
  int kept;
};

// Adds the `bits` bits from `shift` up.
DEVICE Threshold refine(const OwnKeys& keys, Threshold known, int shift, int bits) {
  __shared__ int counts[kBins];
  __shared__ Threshold found;
  int* const own = counts + threadIdx.x * kOwnBins;
  UNROLL
  for (int i = 0; i < kOwnBins; ++i) own[i] = 0;
  __syncthreads();
  keys.for_each([&](int, u32 rank) {
    if (const u32 digit = (rank ^ known.rank) >> shift; digit < 1u << bits)
      atomicAdd(counts + digit, 1);
  });
  __syncthreads();
  int total = 0;
  UNROLL
  for (int i = 0; i < kOwnBins; ++i) total += own[i];
  int before = sum_over_block(total).before;
  UNROLL
  for (int i = 0; i < kOwnBins; ++i) {
    if (before < known.kept && known.kept <= before + own[i])
      found = {known.rank | (threadIdx.x * kOwnBins + i) << shift, known.kept - before};
    before += own[i];
  }
  __syncthreads();
  return found;
}

extern "C" __global__ __launch_bounds__(kPlanThreads) void attn_backend_indexer_top_k(
    const IndexerParams p) {
  const int length = p.lengths[blockIdx.x];
  int* const positions = p.positions + i64(blockIdx.x) * p.top_k;
  if (length <= p.top_k) {
    for (int i = threadIdx.x; i < p.top_k; i += kPlanThreads) positions[i] = i < length ? i : -1;
    return;
  }
  const int each = ceil_div(length, 4 * kPlanThreads) * 4, begin = threadIdx.x * each;
  const OwnKeys keys = {p.scores + blockIdx.x * p.score_stride, begin, min(begin + each, length)};

  Threshold last = {0, p.top_k};
  NO_UNROLL
  for (int end = 32; end > 0; end -= kDigitBits)
    last = refine(keys, last, max(end - kDigitBits, 0), min(end, kDigitBits));

  int better = 0, equal = 0;
  keys.for_each([&](int, u32 rank) { better += rank < last.rank, equal += rank == last.rank; });
  int ties = sum_over_block(equal).before;
  int place = sum_over_block(better).before + min(ties, last.kept);
  keys.for_each([&](int key, u32 rank) {
    if (rank < last.rank || (rank == last.rank && ties++ < last.kept)) positions[place++] = key;
  });
}
