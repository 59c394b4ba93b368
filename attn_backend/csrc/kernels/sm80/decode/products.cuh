// The parts of the decode path's two matrix products that all cache formats share. Operands are
// 16-bit.
//
// Q K^T has the queries on the 16-row axis, which leaves the weights laid out just as the
// 8-column operand of V^T P^T needs them. So eight rows waste nothing in the second product.
#pragma once
#include "kernels/sm80/decode/layout.cuh"
#include "ptx/mma.cuh"

namespace decode {

using Operand = CacheFormat::Operand;
constexpr int kLaneRows = kDecodeRows / 8;  // A lane has one row in every eight.
constexpr int kHalves = least(kLaneRows, 2), kBands = kLaneRows / kHalves;

using Softmax = OnlineSoftmax<kDecodeKeys, kLaneRows, Operand>;

// The power of two that takes a row of q to the top of fp16's range, where it converts exactly down
// to 2^-31 of its largest element. Each of the row's four lanes passes its largest exponent.
DEVICE int fp16_shift(u32 biased_exponent) {
  UNROLL
  for (int apart = 1; apart < 4; apart *= 2)
    biased_exponent = max(biased_exponent, __shfl_xor_sync(kAllLanes, biased_exponent, apart));
  return 14 - (max(int(biased_exponent), 15) - 127);
}

DEVICE float power_of_two(int exponent) { return __int_as_float((127 + exponent) << 23); }

// The products of the queries with eight keys.
class OctetProducts {
  float sums[most(kBands, 2)][4] = {};

 public:
  // Adds those of q's words `at` and `at + 1` with `keys`.
  template <int kWords>
  DEVICE void add(const u32 (&words)[kLaneRows][kWords], int at, uint2 keys) {
    if constexpr (kLaneRows == 1) {
      // Eight queries fill half of mma's sixteen rows. The other half takes every other step of the
      // sum, which halves q's registers.
      const u32* q = words[0] + at / 4 * 4;
      ptx::mma<Operand>(sums[at / 2 % 2], {q[0], q[2], q[1], q[3]}, keys);
    } else {
      UNROLL
      for (int band = 0; band < kBands; ++band) {
        const u32 *upper = words[2 * band] + at, *lower = words[2 * band + 1] + at;
        ptx::mma<Operand>(sums[band], {upper[0], lower[0], upper[1], lower[1]}, keys);
      }
    }
  }

  // A score is `function(product, the lane's row, which of its two keys)`.
  template <class Function>
  DEVICE void store(Softmax::Scores& scores, int octet, Function function) const {
    UNROLL
    for (int band = 0; band < kBands; ++band) {
      UNROLL
      for (int i = 0; i < 2 * kHalves; ++i)
        scores[band][octet * 4 + i] = function(
            kLaneRows == 1 ? sums[0][i] + sums[1][i + 2] : sums[band][i], 2 * band + i / 2, i % 2);
    }
  }
};

// The output so far, transposed, in `kTiles` tiles of 16 columns. A lane holds rows 2 * (lane % 4)
// and the next.
template <int kTiles>
struct TransposedSums {
  float sums[kLaneRows][kTiles][4] = {};

  // Each lane passes the factor of row lane / 4, as the softmax has it.
  DEVICE void rescale(int row, float factor) {
    const float factors[] = {__shfl_sync(kAllLanes, factor, lane_index() % 4 * 8),
                             __shfl_sync(kAllLanes, factor, lane_index() % 4 * 8 + 4)};
    UNROLL
    for (auto& tile : sums[row]) {
      UNROLL
      for (int i = 0; i < 4; ++i) tile[i] *= factors[i % 2];
    }
  }

  // `values` are a tile's columns of the keys of one run.
  DEVICE void add(int tile, int run, uint4 values, const Softmax::Weights& weights) {
    UNROLL
    for (int row = 0; row < kLaneRows; ++row) {
      const u32* w = weights[row / 2] + run * 4 + row % 2;
      ptx::mma<Operand>(sums[row][tile], values, {w[0], w[2]});
    }
  }
};

}  // namespace decode
