// Picks a token's highest scores, and lists their positions in ascending order. One block per
// token.
//
// A radix select goes over its entries up to five times, which is slow for one SM. So it is given a
// shortlist. The keys are divided into 4,096 sets, and each set's highest score is found. The k-th
// highest of those is a bound that at least k keys reach. For k = 2,048 about 2,800 do, however
// many keys there are. Only if too many reach it, as when they tie, does the select take all keys.
#include "kernels/indexer/params.cuh"
#include "kernels/indexer/radix_select.cuh"
#include "ptx/math.cuh"

constexpr int kShortlist = 2 * kStretch * kPlanWarps;

// Holds a bit for each key that reaches the bound, and later the shortlist's ranks.
DEVICE uint4* scratch() {
  __shared__ uint4 memory[kShortlist / 4];
  return memory;
}

// As many entries as the shortlist has, in registers.
struct HeldRanks {
  u32 ranks[2][4];

  DEVICE static int entry(int stretch) {
    return (2 * warp_index() + stretch) * kStretch + 4 * lane_index();
  }

  template <class Function>
  DEVICE void for_each(Function function) const {
    function(entry(0), ranks[0]), function(entry(1), ranks[1]);
  }
};

struct AllKeys {
  static constexpr int kInFlight = 4;
  const float* scores;
  int length;

  template <class Function>
  DEVICE void for_each(Function function) const {
    const int each = ceil_div(length, kPlanWarps * kStretch) * kStretch;
    const int begin = warp_index() * each, end = min(begin + each, length);
    NO_UNROLL
    for (int first = begin; first < end; first += kInFlight * kStretch) {
      int key = first + 4 * lane_index();
      uint4 loaded[kInFlight];
      UNROLL
      for (int i = 0; i < kInFlight; ++i)
        loaded[i] = ptx::load_or_zero(key + i * kStretch < end, scores + key + i * kStretch);
      UNROLL
      for (int i = 0; i < kInFlight; ++i, key += kStretch) {
        u32 ranks[] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
        UNROLL
        for (int j = 0; j < 4; ++j)
          ranks[j] = key + j < end ? rank_of(__uint_as_float(ranks[j])) : kNoRank;
        function(key, ranks);
      }
    }
  }
};

// The scores that the block holds at once. Neighbours go to different sets, since they are often
// high together.
struct Batch {
  static constexpr int kLoads = 16, kKeys = 4 * kLoads * kPlanThreads;
  float4 fours[kLoads];

  // Keys from `end` on get -infinity. The scoring kernel has filled out the last four with it.
  DEVICE void load(const float* scores, int first, int end) {
    const float4 none = {-infinity(), -infinity(), -infinity(), -infinity()};
    first += 4 * threadIdx.x;
    const float4* const from = reinterpret_cast<const float4*>(scores + first);
    UNROLL
    for (int i = 0; i < kLoads; ++i)
      fours[i] = first + 4 * i * kPlanThreads < end ? from[i * kPlanThreads] : none;
  }
};

// Returns a score that at least `top_k` keys reach. It goes from the last batch to the first, which
// it leaves in `batch`.
DEVICE float find_bound(const float* scores, int length, int top_k, Batch& batch) {
  float highest[2][4];
  UNROLL
  for (int i = 0; i < 8; ++i) highest[i / 4][i % 4] = -infinity();
  NO_UNROLL
  for (int first = (length - 1) / Batch::kKeys * Batch::kKeys; first >= 0; first -= Batch::kKeys) {
    batch.load(scores, first, length);
    UNROLL
    for (int i = 0; i < Batch::kLoads; ++i) {
      const float4 four = batch.fours[i];
      float* const of = highest[i % 2];
      of[0] = fmaxf(of[0], four.x), of[1] = fmaxf(of[1], four.y);
      of[2] = fmaxf(of[2], four.z), of[3] = fmaxf(of[3], four.w);
    }
  }
  HeldRanks sets;
  UNROLL
  for (int i = 0; i < 8; ++i) sets.ranks[i / 4][i % 4] = rank_of(highest[i / 4][i % 4]);
  return find_threshold(sets, top_k, kShortlist / 16).lowest_score();
}

// Lists the keys that are not below the bound, as far as there is room, and returns their count.
// Some may lie past `length`.
DEVICE int list_keys(const float* scores, int length, int top_k, int* shortlist) {
  // A byte has a bit for each of four keys. A thread reads back those of 64 consecutive keys.
  uint4* const marks = scratch();
  static_assert(Batch::kKeys == 64 * kPlanThreads);
  Batch batch;
  const float bound = find_bound(scores, length, top_k, batch);
  int count = 0;
  NO_UNROLL
  for (int first = 0; first < length; first += Batch::kKeys) {
    if (first > 0) batch.load(scores, first, length);
    UNROLL
    for (int i = 0; i < Batch::kLoads; ++i) {
      const float4 four = batch.fours[i];
      reinterpret_cast<char*>(marks)[i * kPlanThreads + threadIdx.x] =
          !(four.x < bound) | !(four.y < bound) << 1 | !(four.z < bound) << 2 |
          !(four.w < bound) << 3;
    }
    __syncthreads();
    const uint4 own = marks[threadIdx.x];
    auto sixteen = [](u32 bytes) -> u64 { return __byte_perm(bytes | bytes >> 4, 0, 0x4420); };
    u64 bits = sixteen(own.x) | sixteen(own.y) << 16 | sixteen(own.z) << 32 | sixteen(own.w) << 48;
    NO_UNROLL
    for (int place = running_sum(__popcll(bits), count); bits && place < kShortlist;
         bits &= bits - 1)
      shortlist[place++] = first + 64 * threadIdx.x + __ffsll(bits) - 1;
  }
  __syncthreads();
  return count;
}

// Neighbouring lanes read neighbouring entries, which share lines that are still in L1.
DEVICE HeldRanks ranks_of(const int* shortlist, int listed, const float* scores, int length) {
  uint4* const ranks = scratch();
  const int first = HeldRanks::entry(0) - 3 * lane_index();
  float own[8];
  bool exist[8];
  UNROLL
  for (int i = 0; i < 8; ++i) {
    const int key = first + 32 * i < listed ? shortlist[first + 32 * i] : length;
    own[i] = (exist[i] = key < length) ? scores[key] : 0;
  }
  UNROLL
  for (int i = 0; i < 8; ++i)
    reinterpret_cast<u32*>(ranks)[first + 32 * i] = exist[i] ? rank_of(own[i]) : kNoRank;
  __syncthreads();
  const uint4 a = ranks[HeldRanks::entry(0) / 4], b = ranks[HeldRanks::entry(1) / 4];
  return {{{a.x, a.y, a.z, a.w}, {b.x, b.y, b.z, b.w}}};
}

extern "C" __global__ __launch_bounds__(kPlanThreads) void attn_backend_indexer_top_k(
    const IndexerParams p) {
  __shared__ int shortlist[kShortlist];
  const int length = ptx::load(p.lengths + blockIdx.x);
  int* const positions = p.positions + i64(blockIdx.x) * p.top_k;
  const float* const scores = p.scores + blockIdx.x * p.score_stride;
  if (length <= p.top_k) {
    for (int i = threadIdx.x; i < p.top_k; i += kPlanThreads) positions[i] = i < length ? i : -1;
    return;
  }

  int listed = kShortlist + 1;
  if (length > kShortlist && 2 * p.top_k <= kShortlist)
    listed = list_keys(scores, length, p.top_k, shortlist);
  if (listed > kShortlist)
    return select_best(AllKeys{scores, length}, p.top_k,
                       [&](int place, int key) { positions[place] = key; });

  select_best(ranks_of(shortlist, listed, scores, length), p.top_k,
              [&](int place, int entry) { positions[place] = shortlist[entry]; });
}
