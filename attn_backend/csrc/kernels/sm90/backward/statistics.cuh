// What the gradients' kernels need to know of each row of q, and where they sum q's gradient.
#pragma once
#include "kernels/sm90/backward/tiles.cuh"

// A weight is 2^((score - reference) * scale - offset), and its logit's gradient is the weight
// times (v . d_out - delta). The reference is 0, or a renormalised row's largest score.
enum Statistic { kOffset, kDelta, kReference };

// Of 64 rows of one head.
struct alignas(16) RowStatistics {
  float values[3][64];
  u32 renormalised[4];  // whether any of sixteen rows is

  // The four columns that a lane holds of sixteen lie together.
  DEVICE static int place(int row) {
    return row / 16 * 16 + row / 2 % 4 * 4 + row / 8 % 2 * 2 + row % 2;
  }
};

// Numbers the runs of 64 rows. `tile` counts over all requests.
DEVICE i64 first_half(const BackwardParams& p, int head, int tile) {
  return 2 * (i64(head) * p.query_tiles + tile);
}

// The sums lie in pieces of 64 rows and 64 columns, each in the order of a warpgroup's registers.
constexpr int kPieceFloats = 64 * 64, kPiecesAcross = kColumns / 64;

// A thread's first four of a piece. The others follow, `kQuadStride` apart.
DEVICE float4* own_sums(const BackwardParams& p, i64 piece) {
  return reinterpret_cast<float4*>(p.query_sums + piece * kPieceFloats) + threadIdx.x % 128;
}
constexpr int kQuadStride = 128, kOwnQuads = kPieceFloats / 4 / kQuadStride;
