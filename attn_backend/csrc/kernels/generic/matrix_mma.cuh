// The matrix policy from Turing on: ldmatrix, and mma over sixteen rows.
#pragma once
#include "kernels/generic/layout.cuh"
#include "ptx/mma.cuh"

namespace generic {

template <int kRows, int kKeys, class KeyOperand>
struct WarpMma {
  static constexpr int kBands = kRows / 16, kLaneKeys = kKeys / 4, kLaneColumns = kValueSize / 4;
  using Softmax = OnlineSoftmax<kKeys, 2 * kBands, Operand>;

  DEVICE static int row(int band, int half) { return band * 16 + half * 8 + lane_index() / 4; }
  DEVICE static int lane_key() { return lane_index() % 4 * 2; }
  static constexpr int key_offset(int i) { return i / 2 * 8 + i % 2; }
  DEVICE static int column(int i) { return lane_key() + key_offset(i); }
  DEVICE static bool leads_row() { return lane_index() % 4 == 0; }

  DEVICE static void mma_qk(u32 queries, u32 keys, float (&scores)[kBands][2 * kLaneKeys]) {
    const int lane = lane_index();
    queries += lane % 16 * kKeyPitch + lane / 16 * 16;
    keys += (lane % 8 + lane / 16 * 8) * kKeyPitch + lane / 8 % 2 * 16;
    UNROLL
    for (int byte = 0; byte < kHeadSize * sizeof(KeyOperand); byte += 32) {
      uint4 q[kBands];
      UNROLL
      for (int band = 0; band < kBands; ++band)
        q[band] = ptx::load_matrices(queries + band * 16 * kKeyPitch + byte);
      UNROLL
      for (int key = 0; key < kKeys; key += 16) {
        const uint4 k = ptx::load_matrices(keys + key * kKeyPitch + byte);
        UNROLL
        for (int band = 0; band < kBands; ++band)
          ptx::mma_pair<KeyOperand>(scores[band] + key / 2, q[band], k);
      }
    }
  }

  DEVICE static void mma_pv(u32 values, const u32 (&weights)[kBands][kLaneKeys],
                            float (&sums)[kBands][2 * kLaneColumns]) {
    values += lane_index() % 16 * kValuePitch + lane_index() / 16 * 16;
    UNROLL
    for (int key = 0; key < kKeys; key += 16) {
      UNROLL
      for (int first = 0; first < kValueSize; first += 16) {
        const uint4 v = ptx::load_matrices_transposed(values + key * kValuePitch + 2 * first);
        UNROLL
        for (int band = 0; band < kBands; ++band) {
          const u32* w = weights[band] + key / 4;
          ptx::mma_pair<Operand>(sums[band] + first / 2, {w[0], w[1], w[2], w[3]}, v);
        }
      }
    }
  }
};

}  // namespace generic
