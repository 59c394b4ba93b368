// A block-wide radix select of the k highest scores. It works on *ranks*: a score's bits, mapped to
// an unsigned integer that is lower for a higher score.
//
// Up to three histograms find the last rank that is kept, eleven of its bits at a time. Of the
// entries with just that rank the earliest are kept, so the result does not depend on the threads'
// timing.
//
// A warp has consecutive entries, in stretches of 128, of which a lane has four.
// `Entries::for_each(function)` calls `function(first entry, its four ranks)` in all lanes.
#pragma once
#include "schedule/planner/scan.cuh"

constexpr int kStretch = 4 * 32;
constexpr int kDigitBits = 11, kBins = 1 << kDigitBits, kOwnBins = kBins / kPlanThreads;

// Turns a score's bits into its rank, and back.
DEVICE u32 flip(u32 bits) { return bits ^ (~(int(bits) >> 31) & 0x7fffffff); }

// An unsigned integer that falls as the score rises. Adding zero makes -0 equal to 0.
DEVICE u32 rank_of(float score) { return flip(__float_as_uint(score + 0.0f)); }

constexpr u32 kNoRank = ~0u;  // worse than any score's

// The bits from `shift` up of the last rank that is kept, how many ranks have those bits, and how
// many of them are kept.
struct Threshold {
  u32 rank;
  int shift, tied, kept;

  DEVICE float lowest_score() const { return __uint_as_float(flip(rank | (1u << shift) - 1)); }
};

// A bin for each digit, and one after them for the ranks whose leading bits already differ.
DEVICE int* histogram() {
  __shared__ int counts[kBins + 1];
  return counts;
}

// One radix pass: extends `known` by the next digit.
template <class Entries>
DEVICE Threshold refine(const Entries& entries, Threshold known) {
  int* const counts = histogram();
  __shared__ Threshold found;
  const int bits = min(known.shift, kDigitBits), shift = known.shift - bits;
  int* const own = counts + threadIdx.x * kOwnBins;
  UNROLL
  for (int i = 0; i < kOwnBins; ++i) own[i] = 0;
  __syncthreads();
  entries.for_each([&](int, const u32(&ranks)[4]) {
    UNROLL
    for (const u32 rank : ranks)
      atomicAdd(counts + min((rank ^ known.rank) >> shift, 1u << bits), 1);
  });
  __syncthreads();
  int total = 0;
  UNROLL
  for (int i = 0; i < kOwnBins; ++i) total += own[i];
  int before = sum_over_block(total).before;
  UNROLL
  for (int i = 0; i < kOwnBins; ++i) {
    if (before < known.kept && known.kept <= before + own[i])
      found = {known.rank | (threadIdx.x * kOwnBins + i) << shift, shift, own[i],
               known.kept - before};
    before += own[i];
  }
  __syncthreads();
  return found;
}

// The threshold of the best `kept` entries. It stops early once no more than `spare` others tie
// with them. The instruction cache is cold, so one shared copy of this is faster.
template <class Entries>
__device__ __noinline__ Threshold find_threshold(Entries entries, int kept, int spare) {
  Threshold last = {0, 32, 0, kept};
  NO_UNROLL
  do last = refine(entries, last);
  while (last.shift > 0 && last.tied - last.kept > spare);
  return last;
}

// Calls `keep(place, entry)` for each of the best `kept`, whose places follow their order.
template <class Entries, class Keep>
DEVICE void select_best(const Entries& entries, int kept, Keep keep) {
  const Threshold last = find_threshold(entries, kept, 0);
  // The better entries count in the low half of a word, and the tied ones in the high half.
  auto tally = [&](u32 rank) -> u32 {
    return rank < last.rank ? 1 : (rank - last.rank) >> last.shift == 0 ? 1 << 16 : 0;
  };
  auto tally_four = [&](const u32(&r)[4]) {
    return tally(r[0]) + tally(r[1]) + tally(r[2]) + tally(r[3]);
  };
  u64 counts = 0;
  entries.for_each([&](int, const u32(&ranks)[4]) {
    const u32 own = tally_four(ranks);
    counts += own & 0xffff | u64(own >> 16) << 32;
  });
  counts = sum_over_block(counts).before;
  int better = uniform(u32(counts)), tied = uniform(u32(counts >> 32));
  entries.for_each([&](int entry, const u32(&ranks)[4]) {
    const u32 own = tally_four(ranks), through = sum_up_to_lane<32>(own);
    int ties = tied + ((through - own) >> 16);
    int place = better + ((through - own) & 0xffff) + min(ties, last.kept);
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const u32 kind = tally(ranks[i]);
      if (kind == 1 || (kind > 1 && ties++ < last.kept)) keep(place++, entry + i);
    }
    const u32 all = __shfl_sync(kAllLanes, through, 31);
    better += all & 0xffff, tied += all >> 16;
  });
}
