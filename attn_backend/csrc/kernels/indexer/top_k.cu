// Picks a token's highest scores, and lists their positions in ascending order. One block per
// token.
//
// Up to three histograms find the last score that is kept, eleven of its bits at a time. Of the
// keys with just that score the earliest are kept, so the list does not depend on the threads'
// timing.
#include "kernels/indexer/params.cuh"
#include "ptx/memory.cuh"
#include "schedule/planner/scan.cuh"

constexpr int kDigitBits = 11, kBins = 1 << kDigitBits, kOwnBins = kBins / kPlanThreads;

// An unsigned integer that falls as the score rises. Adding zero makes -0 equal to 0.
DEVICE u32 rank_of(float score) {
  const u32 bits = __float_as_uint(score + 0.0f);
  return bits ^ (~(int(bits) >> 31) & 0x7fffffff);
}

constexpr u32 kNoRank = ~0u;  // worse than any score's

// A warp has consecutive keys. It takes them in stretches, of which a lane has four.
struct OwnKeys {
  static constexpr int kStretch = 4 * 32, kInFlight = 8;
  const float* scores;
  int begin, end;

  // Calls `function(first key, ranks)` in all lanes.
  template <class Function>
  DEVICE void for_each(Function function) const {
    int first = begin;
    NO_UNROLL
    for (; first + kInFlight * kStretch <= end; first += kInFlight * kStretch)
      take<kInFlight, true>(first + 4 * lane_index(), function);
    NO_UNROLL
    for (; first < end; first += 2 * kStretch) take<2, false>(first + 4 * lane_index(), function);
  }

 private:
  template <int kCount, bool kWhole, class Function>
  DEVICE void take(int key, Function function) const {
    uint4 loaded[kCount];
    UNROLL
    for (int i = 0; i < kCount; ++i)
      loaded[i] =
          ptx::load_or_zero(kWhole || key + i * kStretch < end, scores + key + i * kStretch);
    UNROLL
    for (int i = 0; i < kCount; ++i, key += kStretch) {
      u32 ranks[] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
      UNROLL
      for (int j = 0; j < 4; ++j)
        ranks[j] = kWhole || key + j < end ? rank_of(__uint_as_float(ranks[j])) : kNoRank;
      function(key, ranks);
    }
  }
};

// The leading bits of the last rank that is kept, how many ranks have those bits, and how many of
// them are kept.
struct Threshold {
  u32 rank;
  int tied, kept;
};

// Adds the `bits` bits from `shift` up.
DEVICE Threshold refine(const OwnKeys& keys, Threshold known, int shift, int bits) {
  __shared__ int counts[kBins + 1];  // Ranks with other leading bits count after the last digit.
  __shared__ Threshold found;
  int* const own = counts + threadIdx.x * kOwnBins;
  UNROLL
  for (int i = 0; i < kOwnBins; ++i) own[i] = 0;
  __syncthreads();
  keys.for_each([&](int, const u32(&ranks)[4]) {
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
      found = {known.rank | (threadIdx.x * kOwnBins + i) << shift, own[i], known.kept - before};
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
  const int each = ceil_div(length, kPlanWarps * OwnKeys::kStretch) * OwnKeys::kStretch;
  const int begin = warp_index() * each;
  const OwnKeys keys = {p.scores + blockIdx.x * p.score_stride, begin, min(begin + each, length)};

  Threshold last = {0, length, p.top_k};
  int shift = 32;
  NO_UNROLL
  while (shift > 0 && last.tied > last.kept) {
    const int bits = min(shift, kDigitBits);
    last = refine(keys, last, shift -= bits, bits);
  }

  // The better keys count in the low half of a word, and the tied ones in the high half.
  auto tally = [&](u32 rank) -> u32 {
    return rank < last.rank ? 1 : (rank - last.rank) >> shift == 0 ? 1 << 16 : 0;
  };
  auto tally_four = [&](const u32(&r)[4]) {
    return tally(r[0]) + tally(r[1]) + tally(r[2]) + tally(r[3]);
  };
  int better = 0, tied = 0;
  keys.for_each([&](int, const u32(&ranks)[4]) {
    const u32 own = tally_four(ranks);
    better += own & 0xffff, tied += own >> 16;
  });
  better = uniform(sum_over_block(better).before), tied = uniform(sum_over_block(tied).before);
  keys.for_each([&](int key, const u32(&ranks)[4]) {
    const u32 own = tally_four(ranks), through = sum_up_to_lane<32>(own);
    int ties = tied + ((through - own) >> 16);
    int place = better + ((through - own) & 0xffff) + min(ties, last.kept);
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const u32 kind = tally(ranks[i]);
      if (kind == 1 || (kind > 1 && ties++ < last.kept)) positions[place++] = key + i;
    }
    const u32 all = __shfl_sync(kAllLanes, through, 31);
    better += all & 0xffff, tied += all >> 16;
  });
}
