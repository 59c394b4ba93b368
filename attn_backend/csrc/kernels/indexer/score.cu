// The indexer's scores: for a query and a key, the sum over the heads of weight * max(q . k, 0).
// A block takes a stretch of one token's keys, and its warps take runs of sixteen round-robin. Keys
// go straight to registers. Shared memory is used only on sm_90, where it holds q for wgmma.
#include "kernels/indexer/params.cuh"
#include "kernels/indexer/products.cuh"
#include "ptx/tma.cuh"
#include "schedule/work.cuh"

constexpr int kStepKeys = kWarps * kRunKeys;

// A lane has keys lane / 4 and eight on.
struct Run {
  RowPart rows[2];
  u32 scales[2];
};

// A warp's runs. Each lane looks up one of the next 32, since a load from the block table would
// return only after the keys that were asked for before it.
class KeyStream {
  const IndexerParams& p;
  const int* const pages;
  const int end;
  int key, taken;     // the next run's first key, and the lane that knows that run
  const char* codes;  // of this lane's run
  int scales;         // how far after its codes they lie

 public:
  DEVICE KeyStream(const IndexerParams& p, const int* pages, int first, int end)
      : p(p), pages(pages), end(end), key(first) {
    look_up();
  }

  DEVICE Run next() {
    if (taken == 32) look_up();
    if constexpr (kIsa >= 90) prefetch();
    const char* const first_row = from_lane(codes, taken);
    const char* const first_scale = first_row + __shfl_sync(kAllLanes, scales, taken);
    Run run;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = half * 8 + lane_index() / 4;
      run.rows[half] = RowPart::load(first_row + row * kColumns, key + row < end);
      run.scales[half] = ptx::load_word_or_zero(key + row < end, first_scale + row * 4);
    }
    key += kStepKeys, ++taken;
    return run;
  }

 private:
  // Prefetches the next run into L2. Memory serves one bulk request faster than the lanes' many.
  DEVICE void prefetch() const {
    const int ahead = lane_index() - taken;
    if ((ahead == 1 || lane_index() + taken == 0) && key + ahead * kStepKeys < end)
      ptx::prefetch_bytes(codes, kRunKeys * kColumns), ptx::prefetch_to_l2(codes + scales);
  }

  DEVICE void look_up() {
    const u32 own = key + lane_index() * kStepKeys, slot = own % u32(p.page_size);
    const int page = ptx::load_word_or_zero(int(own) < end, pages + own / u32(p.page_size));
    codes = p.keys + page * p.key_page_stride + slot * kColumns;
    scales = (p.page_size - slot) * kColumns + slot * 4;
    taken = 0;
  }
};

// `key` is the run's first.
DEVICE void store_scores(float* scores, int key, int end, const Run& run, const Products& products,
                         const float2* weights) {
  UNROLL
  for (int half = 0; half < 2; ++half) {
    float score = 0;
    UNROLL
    for (int octet = 0; octet < kHeadOctets; ++octet) {
      score = fmaf(fmaxf(products[4 * octet + 2 * half], 0.0f), weights[octet].x, score);
      score = fmaf(fmaxf(products[4 * octet + 2 * half + 1], 0.0f), weights[octet].y, score);
    }
    UNROLL
    for (int apart = 1; apart < 4; apart *= 2) score += __shfl_xor_sync(kAllLanes, score, apart);
    const int own = key + half * 8 + lane_index() / 4;
    if (lane_index() % 4 == 0 && (own & ~3) < end)  // They are read in fours.
      scores[own] = own < end ? score * __uint_as_float(run.scales[half]) : -infinity();
  }
}

extern "C" __global__ __launch_bounds__(32 * kWarps, kBlocksPerSm) void attn_backend_indexer_score(
    const IndexerParams p) {
  ptx::wait_for_previous_kernel();
  const int token = blockIdx.x / p.splits;
  const int* const pages = pages_of(p, token);
  const int length = uniform(ptx::load(p.lengths + token));
  if (length <= p.top_k) return;  // It keeps every key.
  const int stretch = ceil_div(length, p.splits * kStepKeys) * kStepKeys;
  const int begin = blockIdx.x % p.splits * stretch, end = min(begin + stretch, length);
  if (begin >= end) return;

  const int own_run = warp_index() * kRunKeys;
  KeyStream stream(p, pages, begin + own_run, end);
  Run first = stream.next(), second = stream.next(), third;
  const float2* const all_weights =
      reinterpret_cast<const float2*>(p.weights + i64(token) * kHeads);
  float2 weights[kHeadOctets];
  UNROLL
  for (int octet = 0; octet < kHeadOctets; ++octet)
    weights[octet] = ptx::load(all_weights + 4 * octet + lane_index() % 4);
  const Heads heads(p.q + i64(token) * kHeads * kColumns);

  Products products = {};
  int key = begin;
  auto step = [&](const Run& run, Run& free) {
    free = stream.next();
    heads.multiply(run.rows, products);
    store_scores(p.scores + token * p.score_stride, key + own_run, end, run, products, weights);
    return (key += kStepKeys) < end;
  };
  // Triple buffering, unrolled by hand, since moving a run to other registers would wait for its
  // loads.
  NO_UNROLL
  while (step(first, third) && step(second, first) && step(third, second)) continue;
}
