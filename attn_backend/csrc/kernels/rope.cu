// The rotary embedding of q and k, which pairs column i with the one half a head on. One block per
// token, and a thread takes eight pairs of a head at a time.
//
// By programmatic dependent launch, attention starts at once. It reads its plan and prefetches its
// first keys into L2 while this kernel, and the end of the projection before it, still run.
#include "config.cuh"
#include "ptx/math.cuh"
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"

// Strides are in bytes.
struct RopeParams {
  const i64* positions;
  const char* table;  // for each position, half a head of cosines and then as many sines
  const char* q;
  const char* k;
  char* new_q;
  char* new_k;
  i64 q_stride;
  i64 k_stride;
  int table_rows;
  int q_heads;
  int kv_heads;
};

constexpr int kHalfChunks = kHeadSize / 16;

template <class T>
DEVICE void load_eight(const char* row, int chunk, float* values) {
  const uint4* const chunks = reinterpret_cast<const uint4*>(row);
  if constexpr (same<T, float>) {
    UNROLL
    for (int i = 0; i < 2; ++i) {
      const float4 four = ptx::load(reinterpret_cast<const float4*>(chunks) + 2 * chunk + i);
      float* const to = values + 4 * i;
      to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
    }
  } else {
    ptx::unpack<T>(ptx::load(chunks + chunk), values);
  }
}

struct Angles {
  float cos[8], sin[8];

  DEVICE Angles(const RopeParams& p, u32 position, int chunk) {
    const char* const row = p.table + i64(position) * kHeadSize * sizeof(Table);
    load_eight<Table>(row, chunk, cos), load_eight<Table>(row, kHalfChunks + chunk, sin);
  }
};

extern "C" __global__ void attn_backend_rope(const RopeParams p) {
  constexpr int kHeadBytes = kHeadSize * sizeof(Source);
  const int token = blockIdx.x, chunk = threadIdx.x % kHalfChunks;
  ptx::let_next_kernel_start();
  // The previous kernel seldom writes the positions. So read the angles speculatively, before it
  // has ended, and again below if the position turns out to differ.
  const u32 guess = min(u32(ptx::load(p.positions + token)), u32(p.table_rows - 1));
  Angles angles(p, guess, chunk);
  ptx::wait_for_previous_kernel();
  const i64 position = ptx::load_from_l2(p.positions + token);

  NO_UNROLL
  for (int head = threadIdx.x / kHalfChunks; head < p.q_heads + p.kv_heads;
       head += blockDim.x / kHalfChunks) {
    const bool is_query = head < p.q_heads;
    const int own = is_query ? head : head - p.q_heads, heads = is_query ? p.q_heads : p.kv_heads;
    const char* const from =
        (is_query ? p.q + token * p.q_stride : p.k + token * p.k_stride) + own * kHeadBytes;
    float x[8], y[8];
    load_eight<Source>(from, chunk, x), load_eight<Source>(from, kHalfChunks + chunk, y);
    if (position != guess) {
      if (u64(position) >= p.table_rows) __trap();
      angles = Angles(p, position, chunk);
    }
    UNROLL
    for (int i = 0; i < 8; ++i) {
      const float first = x[i] * angles.cos[i] - y[i] * angles.sin[i];
      y[i] = y[i] * angles.cos[i] + x[i] * angles.sin[i], x[i] = first;
    }
    uint4* const to = reinterpret_cast<uint4*>((is_query ? p.new_q : p.new_k) +
                                               (i64(token) * heads + own) * kHeadBytes);
    to[chunk] = ptx::pack<Source>(x), to[kHalfChunks + chunk] = ptx::pack<Source>(y);
  }
}
