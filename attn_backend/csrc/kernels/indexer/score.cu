// The indexer's scores: for a query and a key, the sum over the heads of weight * max(q . k, 0).
//
// A block takes a stretch of one token's keys, and its warps take runs of sixteen in turn. The keys
// go from global memory straight into the matrix instruction, as its sixteen rows. Every head of q
// stays in registers, so there is no shared memory and no barrier. e4m3 is exact in fp16.
#include "config.cuh"
#include "kernels/indexer/params.cuh"
#include "ptx/math.cuh"
#include "ptx/memory.cuh"
#include "ptx/mma.cuh"
#include "schedule/work.cuh"

constexpr int kWarps = 4, kColumns = 128, kHeadOctets = kHeads / 8, kRunsInFlight = 4;

// A dot product may take its terms in any order. So a lane reads two whole chunks of a row.
struct RowPart {
  uint4 chunks[2];

  DEVICE static RowPart load(const char* row, bool wanted) {
    row += lane_index() % 4 * 16;
    return {{ptx::load_or_zero(wanted, row), ptx::load_or_zero(wanted, row + 64)}};
  }

  // Its part of sixteen columns.
  DEVICE uint2 operand(int step) const {
    const uint4 chunk = chunks[step / 4];
    const u32 words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
    return ptx::unpack_e4m3<f16>(words[step % 4]);
  }
};

// A lane has keys lane / 4 and eight on.
struct Run {
  RowPart rows[2];
  u32 scales[2];
};

class KeyStream {
  const IndexerParams& p;
  const int* const pages;
  const int end;
  int key, page;  // of the next run

 public:
  DEVICE KeyStream(const IndexerParams& p, int token, int first, int end)
      : p(p), pages(pages_of(p, token)), end(end), key(first) {
    look_up();
  }

  DEVICE Run next() {
    const char* const start = p.keys + page * p.key_page_stride;
    Run run;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = half * 8 + lane_index() / 4, slot = u32(key) % u32(p.page_size) + row;
      run.rows[half] = RowPart::load(start + slot * kColumns, key + row < end);
      run.scales[half] =
          ptx::load_word_or_zero(key + row < end, start + p.page_size * kColumns + slot * 4);
    }
    key += kWarps * kRunKeys;
    look_up();
    return run;
  }

 private:
  DEVICE void look_up() {
    page = ptx::load_word_or_zero(key < end, pages + u32(key) / u32(p.page_size));
  }
};

extern "C" __global__ __launch_bounds__(32 * kWarps) void attn_backend_indexer_score(
    const IndexerParams p) {
  const int token = blockIdx.x / p.splits, length = p.lengths[token];
  if (length <= p.top_k) return;  // It keeps every key.
  const int stretch = ceil_div(length, p.splits * kWarps * kRunKeys) * kWarps * kRunKeys;
  const int begin = blockIdx.x % p.splits * stretch, end = min(begin + stretch, length);
  const int first = begin + warp_index() * kRunKeys;
  if (first >= end) return;

  KeyStream stream(p, token, first, end);
  Run runs[kRunsInFlight];
  UNROLL
  for (int i = 0; i < kRunsInFlight - 1; ++i) runs[i] = stream.next();
  uint2 q[kHeadOctets][kColumns / 16];
  float2 weights[kHeadOctets];
  UNROLL
  for (int octet = 0; octet < kHeadOctets; ++octet) {
    const i64 head = i64(token) * kHeads + octet * 8;
    const RowPart part = RowPart::load(p.q + (head + lane_index() / 4) * kColumns, true);
    UNROLL
    for (int step = 0; step < kColumns / 16; ++step) q[octet][step] = part.operand(step);
    weights[octet] = reinterpret_cast<const float2*>(p.weights + head)[lane_index() % 4];
  }

  auto score_run = [&](const Run& run, int key) {
    float products[kHeadOctets][4] = {};
    UNROLL
    for (int step = 0; step < kColumns / 16; ++step) {
      const uint2 upper = run.rows[0].operand(step), lower = run.rows[1].operand(step);
      UNROLL
      for (int octet = 0; octet < kHeadOctets; ++octet)
        ptx::mma<f16>(products[octet], {upper.x, lower.x, upper.y, lower.y}, q[octet][step]);
    }
    UNROLL
    for (int half = 0; half < 2; ++half) {
      float score = 0;
      UNROLL
      for (int octet = 0; octet < kHeadOctets; ++octet) {
        score = fmaf(fmaxf(products[octet][2 * half], 0.0f), weights[octet].x, score);
        score = fmaf(fmaxf(products[octet][2 * half + 1], 0.0f), weights[octet].y, score);
      }
      UNROLL
      for (int apart = 1; apart < 4; apart *= 2) score += __shfl_xor_sync(kAllLanes, score, apart);
      const int own = key + half * 8 + lane_index() / 4;
      if (lane_index() % 4 == 0 && own < end)
        p.scores[token * p.score_stride + own] = score * __uint_as_float(run.scales[half]);
    }
  };
  // Each run has its own registers, since moving one would wait for its loads.
  NO_UNROLL
  for (int key = first;;) {
    UNROLL
    for (int i = 0; i < kRunsInFlight; ++i) {
      runs[(i + kRunsInFlight - 1) % kRunsInFlight] = stream.next();
      score_run(runs[i], key);
      if ((key += kWarps * kRunKeys) >= end) return;
    }
  }
}
