// The decode path's two matrix products, in 16 bits whatever the cache holds.
//
// Q K^T has the queries on the 16-row axis, which leaves the weights laid out just as the
// 8-column operand of V^T P^T needs them. So eight rows waste nothing in the second product.
#pragma once
#include "kernels/sm80/decode/layout.cuh"
#include "ptx/mma.cuh"

namespace decode {

using Operand = CacheFormat::Operand;
constexpr bool kQuantised = CacheFormat::kQuantised;
constexpr int kLaneRows = kDecodeRows / 8;  // A lane has one row in every eight.
constexpr int kHalves = least(kLaneRows, 2), kBands = kLaneRows / kHalves;

using Softmax = OnlineSoftmax<kDecodeKeys, kLaneRows, Operand>;

// A dot product may take its terms in any order. So a lane reads whole 16-byte chunks of K, one in
// every four, and holds the same columns of q.
class Queries {
  static constexpr int kRounds = ceil_div(kKeyBytes, 64);
  static constexpr int kRoundWords = Dequantised<Cache, Operand>::kPairs;
  static constexpr bool kRescaled = same<Query, bf16> && same<Operand, f16>;
  u32 words[kLaneRows][kRounds * kRoundWords];
  u32 exponents = 0;  // a byte for each row: the power of two that undoes its rescaling

 public:
  DEVICE void load(int row, const char* query, bool live) {
    constexpr int kLaneBytes = 16 / sizeof(Cache) * sizeof(Query);
    UNROLL
    for (int round = 0; round < kRounds; ++round) {
      UNROLL
      for (int byte = 0; byte < kLaneBytes; byte += 16) {
        const char* from = query + (round * 4 + lane_index() % 4) * kLaneBytes + byte;
        const bool inside = row_has(kKeyBytes, round * 64, 64, lane_index() % 4 * 16);
        const uint4 chunk =
            live && inside ? ptx::load(reinterpret_cast<const uint4*>(from)) : uint4{};
        const Dequantised<Query, Operand> q(chunk);
        UNROLL
        for (int i = 0; i < q.kPairs; ++i)
          words[row][round * kRoundWords + byte / 4 + i] = q.pairs[i];
      }
    }
  }

  // A bf16 q meets a quantised cache in fp16. A row is scaled by a power of two so that its largest
  // element is near fp16's, and then converts exactly down to 2^-31 of that.
  DEVICE void convert_to_operand() {
    if constexpr (kRescaled) {
      UNROLL
      for (int row = 0; row < kLaneRows; ++row) {
        u32 largest = 0;
        UNROLL
        for (u32 pair : words[row]) largest = __vmaxu2(largest, pair & 0x7f807f80u);
        largest = max(largest & 0xffff, largest >> 16);
        UNROLL
        for (int apart = 1; apart < 4; apart *= 2)
          largest = max(largest, __shfl_xor_sync(kAllLanes, largest, apart));
        const int shift = 14 - (max(int(largest >> 7), 15) - 127);
        const float factor = __int_as_float((127 + shift) << 23);
        UNROLL
        for (u32& pair : words[row])
          pair = ptx::pack<f16>(ptx::to_float<bf16>(pair) * factor,
                                ptx::to_float<bf16>(pair >> 16) * factor);
        exponents |= u32(127 - shift) << 8 * row;
      }
    }
  }

  DEVICE void mma_qk(u32 stage, Softmax::Scores& scores) const {
    UNROLL
    for (int octet = 0; octet < kDecodeKeys / 8; ++octet) {
      float sums[most(kBands, 2)][4] = {};
      UNROLL
      for (int round = 0; round < kRounds; ++round) {
        const u32 lane_chunk =
            stage + chunk_offset(lane_index() / 4, round % 2 * 4 + lane_index() % 4);
        const Dequantised<Cache, Operand> keys(
            ptx::shared_at<uint4>(lane_chunk + round / 2 * 128 + octet * 8 * kPitch));
        const u32* k = keys.pairs;
        UNROLL
        for (int i = 0; i < kRoundWords; i += 2) {
          const int at = round * kRoundWords + i;
          if constexpr (kLaneRows == 1) {
            // The idle rows carry every other step of the sum, which halves q's registers.
            const u32* q = words[0] + at / 4 * 4;
            ptx::mma<Operand>(sums[at / 2 % 2], {q[0], q[2], q[1], q[3]}, {k[i], k[i + 1]});
          } else {
            UNROLL
            for (int band = 0; band < kBands; ++band) {
              const u32 *upper = words[2 * band] + at, *lower = words[2 * band + 1] + at;
              ptx::mma<Operand>(sums[band], {upper[0], lower[0], upper[1], lower[1]},
                                {k[i], k[i + 1]});
            }
          }
        }
      }
      UNROLL
      for (int band = 0; band < kBands; ++band) {
        UNROLL
        for (int i = 0; i < 2 * kHalves; ++i) {
          float& score = scores[band][octet * 4 + i];
          score = kLaneRows == 1 ? sums[0][i] + sums[1][i + 2] : sums[band][i];
          if constexpr (kRescaled)
            score *= __uint_as_float((exponents >> 8 * (2 * band + i / 2) & 0xff) << 23);
        }
      }
    }
  }
};

// The output so far, transposed: a lane holds rows 2 * (lane % 4) and the next.
class Accumulator {
  static constexpr int kPairs = ceil_div(kValueBytes, 32);      // of chunks
  static constexpr int kTiles = kPairs * (kQuantised ? 2 : 1);  // of 16 columns
  float sums[kLaneRows][kTiles][4] = {};

 public:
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

  template <class Format = CacheFormat>
  DEVICE void mma_pv(u32 stage, const Softmax::Weights& weights) {
    const int key_row = lane_index() % 8 + lane_index() / 16 * 8, lane_chunk = lane_index() / 8 % 2;
    UNROLL
    for (int run = 0; run < kDecodeKeys / 16; ++run) {
      auto accumulate = [&](int tile, uint4 values) {
        UNROLL
        for (int row = 0; row < kLaneRows; ++row) {
          const u32* w = weights[row / 2] + run * 4 + row % 2;
          ptx::mma<Operand>(sums[row][tile], values, {w[0], w[2]});
        }
      };
      UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        const int chunk = kFirstValueChunk + 2 * pair;
        const u32 at = stage + chunk_offset(key_row, chunk % 8 + lane_chunk);
        const uint4 m = ptx::load_matrices_transposed(at + chunk / 8 * 128 + run * 16 * kPitch);
        if constexpr (Format::kQuantised) {
          accumulate(2 * pair, dequantise_transposed<Format>(m.x, m.z));
          accumulate(2 * pair + 1, dequantise_transposed<Format>(m.y, m.w));
        } else {
          accumulate(pair, m);
        }
      }
    }
  }

  DEVICE void spill(int row, u32 stage) const {
    const int lane_column = lane_index() / 4;
    UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const int column =
            tile % 2 * 16 + (kQuantised ? 2 * lane_column + i / 2 : lane_column + i / 2 * 8);
        const u32 at = SpillArea::at(stage, lane_index() % 4 * 2, column);
        ptx::shared_at<float>(at + (i % 2 * kDecodeColumns + tile / 2 * 32) * 4) =
            sums[row][tile][i];
      }
    }
  }

 private:
  // ldmatrix transposes pairs of bytes, so a word holds two columns of two keys. Sorting it by
  // column puts the even columns in the operand's upper eight rows and the odd ones in the lower.
  template <class Format>
  DEVICE static uint4 dequantise_transposed(u32 early_keys, u32 late_keys) {
    const uint2 early = Format::template dequantise<Operand>(__byte_perm(early_keys, 0, 0x3120));
    const uint2 late = Format::template dequantise<Operand>(__byte_perm(late_keys, 0, 0x3120));
    return {early.x, early.y, late.x, late.y};
  }
};

}  // namespace decode
