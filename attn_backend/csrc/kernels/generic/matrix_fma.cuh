// The matrix policy without tensor cores: register blocks of float32 products.
//
// A warp is four lanes of rows by eight lanes of keys, or of V's columns. A lane converts each
// element that it reads once, for all the rows or keys of its block.
#pragma once
#include "kernels/generic/layout.cuh"

namespace generic {

template <int kRows, int kKeys>
struct PlainFma {
  static constexpr int kRounds = ceil_div(kValueSize, 64);
  static constexpr int kBands = kRows / 8, kLaneKeys = kKeys / 8, kLaneColumns = 8 * kRounds;
  using Softmax = OnlineSoftmax<kKeys, 2 * kBands, float, 8, 2>;

  // Shared memory serves a vector load in half the time if lanes one or two apart read the same
  // address. Hence bit 0 of the lane picks the row and bit 1 the key.
  DEVICE static int row(int band, int half) {
    return band * 8 + half * 4 + lane_index() / 16 * 2 + lane_index() % 2;
  }
  DEVICE static int lane_key() { return lane_index() / 2 % 8; }
  static constexpr int key_offset(int i) { return i * 8; }
  DEVICE static int column(int i) { return i / 8 * 64 + lane_key() * 8 + i % 8; }
  DEVICE static bool leads_row() { return lane_key() == 0; }

  DEVICE static void mma_qk(u32 queries, u32 keys, float (&scores)[kBands][2 * kLaneKeys]) {
    queries += row(0, 0) * kKeyPitch;
    keys += lane_key() * kKeyPitch;
    NO_UNROLL
    for (int byte = 0; byte < 2 * kHeadSize; byte += 8) {
      Floats<4> k[kLaneKeys];
      UNROLL
      for (int i = 0; i < kLaneKeys; ++i)
        k[i] = read<Operand, 4>(keys + key_offset(i) * kKeyPitch + byte);
      UNROLL
      for (int r = 0; r < 2 * kBands; ++r) {
        const Floats<4> q = read<QueryOperand<Operand>, 4>(queries + r * 4 * kKeyPitch + byte);
        UNROLL
        for (int d = 0; d < 4; ++d) {
          UNROLL
          for (int i = 0; i < kLaneKeys; ++i) {
            float& score = scores[r / 2][score_index(r % 2, i)];
            score = fmaf(q.at[d], k[i].at[d], score);
          }
        }
      }
    }
  }

  DEVICE static void mma_pv(u32 values, const float2 (&weights)[kBands][kLaneKeys],
                            float (&sums)[kBands][2 * kLaneColumns]) {
    UNROLL
    for (int i = 0; i < kLaneKeys; ++i) {
      UNROLL_TWICE
      for (int holder = 0; holder < 8; ++holder) {
        float w[2 * kBands];
        UNROLL
        for (int r = 0; r < 2 * kBands; ++r) {
          const float2 pair = weights[r / 2][score_index(r % 2, i) / 2];
          w[r] = __shfl_sync(kAllLanes, i % 2 ? pair.y : pair.x, (lane_index() & 17) + 2 * holder);
        }
        UNROLL
        for (int round = 0; round < kRounds; ++round) {
          const int first = column(round * 8);
          const int inside = (round + 1) * 64 <= kValueSize ? first : min(first, kValueSize - 8);
          const Floats<8> v =
              read<Operand, 8>(values + (key_offset(i) + holder) * kValuePitch + 2 * inside);
          UNROLL
          for (int r = 0; r < 2 * kBands; ++r) {
            UNROLL
            for (int c = 0; c < 8; ++c) {
              float& sum = sums[r / 2][score_index(r % 2, round * 8 + c)];
              sum = fmaf(w[r], v.at[c], sum);
            }
          }
        }
      }
    }
  }

 private:
  template <int kCount>
  struct Floats {
    float at[kCount];
  };

  template <class T, int kCount>
  DEVICE static Floats<kCount> read(u32 address) {
    struct alignas(2 * kCount) Pairs {
      u32 at[kCount / 2];
    };
    const Pairs pairs = ptx::shared_at<Pairs>(address);
    Floats<kCount> floats;
    UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      const float2 pair = ptx::unpack<T>(pairs.at[i]);
      floats.at[2 * i] = pair.x, floats.at[2 * i + 1] = pair.y;
    }
    return floats;
  }
};

}  // namespace generic
