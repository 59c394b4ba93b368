// Volta's matrix policy, on mma.m8n8k4. Each of a warp's four quad pairs (eight lanes) computes an
// 8 x 8 x 4 product of its own.
//
// The pairs take eight rows each, so a row's scores lie on just two lanes and the softmax stays in
// registers. With fewer than 32 rows, the spare pairs repeat the scores and take a part of V's
// columns. Every load is 16 bytes, and feeds two instructions.
#pragma once
#include "kernels/generic/layout.cuh"
#include "ptx/mma.cuh"

namespace generic {

template <int kRows, int kKeys>
struct QuadMma {
  static constexpr int kBandRows = least(kRows, 32), kRowPairs = kBandRows / 8,
                       kParts = 4 / kRowPairs;
  static constexpr int kRounds = ceil_div(kValueSize, 16 * kParts);  // of sixteen columns
  static constexpr int kBands = kRows / kBandRows, kLaneKeys = kKeys / 2,
                       kLaneColumns = 8 * kRounds;
  using Softmax = OnlineSoftmax<kKeys, 2 * kBands, f16, 2, 2>;

  DEVICE static int row(int band, int half) {
    return band * kBandRows + quad_row() + half * 2 + lane_index() % 2;
  }
  DEVICE static int lane_key() { return lane_index() & 2; }
  static constexpr int key_offset(int i) { return i / 2 * 4 + i % 2; }
  DEVICE static int column(int i) {
    return (i / 8 * kParts + part()) * 16 + i / 2 % 2 * 8 + i / 4 % 2 * 4 + lane_key() + i % 2;
  }
  DEVICE static bool leads_row() { return lane_key() == 0 && part() == 0; }

  DEVICE static void mma_qk(u32 queries, u32 keys, float (&scores)[kBands][2 * kLaneKeys]) {
    queries += (quad_row() + lane_index() % 4) * kKeyPitch;
    // Left to itself, the compiler adds up each load's address anew.
    keys = rematerialise(keys + (upper_quad() * 4 + lane_index() % 4) * kKeyPitch);
    UNROLL
    for (int byte = 0; byte < 2 * kHeadSize; byte += 16) {
      uint4 q[kBands];
      UNROLL
      for (int band = 0; band < kBands; ++band)
        q[band] = ptx::shared_at<uint4>(queries + band * kBandRows * kKeyPitch + byte);
      UNROLL
      for (int key = 0; key < kKeys; key += 8) {
        const uint4 k = ptx::shared_at<uint4>(keys + key * kKeyPitch + byte);
        UNROLL
        for (int band = 0; band < kBands; ++band) {
          ptx::mma_in_quad_pairs<true>(scores[band] + key, {q[band].x, q[band].y}, {k.x, k.y});
          ptx::mma_in_quad_pairs<true>(scores[band] + key, {q[band].z, q[band].w}, {k.z, k.w});
        }
      }
    }
  }

  DEVICE static void mma_pv(u32 values, const u32 (&weights)[kBands][kLaneKeys],
                            float (&sums)[kBands][2 * kLaneColumns]) {
    values += lane_index() % 4 * kValuePitch + upper_quad() * 16;
    UNROLL
    for (int key = 0; key < kKeys; key += 4) {
      uint2 w[kBands];
      UNROLL
      for (int band = 0; band < kBands; ++band) w[band] = whole_row(weights[band] + key / 2);
      UNROLL
      for (int round = 0; round < kRounds; ++round) {
        const int first = (round * kParts + part()) * 16;
        const int inside =
            (round + 1) * kParts * 16 <= kValueSize ? first : min(first, kValueSize - 16);
        const uint4 v = ptx::shared_at<uint4>(values + key * kValuePitch + 2 * inside);
        UNROLL
        for (int band = 0; band < kBands; ++band) {
          ptx::mma_in_quad_pairs<false>(sums[band] + round * 16, w[band], {v.x, v.y});
          ptx::mma_in_quad_pairs<false>(sums[band] + round * 16 + 8, w[band], {v.z, v.w});
        }
      }
    }
  }

 private:
  DEVICE static int upper_quad() { return lane_index() / 16; }
  DEVICE static int part() { return lane_index() / 4 % 4 / kRowPairs; }

  // Neighbouring quads have neighbouring rows, which lie in different banks.
  DEVICE static int quad_row() {
    return (upper_quad() * kRowPairs + lane_index() / 4 % kRowPairs) * 4;
  }

  // A lane has two of four keys for two rows, and the next product wants all four for one row.
  DEVICE static uint2 whole_row(const u32* halves) {
    const bool second = lane_key() != 0;
    const u32 other = __shfl_xor_sync(kAllLanes, second ? halves[0] : halves[1], 2);
    return {second ? other : halves[0], second ? halves[1] : other};
  }
};

}  // namespace generic
