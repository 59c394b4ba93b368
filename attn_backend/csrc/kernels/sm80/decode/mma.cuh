// The decode path's products on a cache whose rows have no scale of their own.
#pragma once
#include "kernels/sm80/decode/products.cuh"

namespace decode {

// A dot product may take its terms in any order. So a lane reads whole 16-byte chunks of K, one in
// every four, and holds the same columns of q.
template <class T>
class Queries {
  static constexpr int kRounds = ceil_div(kKeyBytes, 64);
  static constexpr int kRoundWords = Dequantised<T, Operand>::kPairs;
  static constexpr bool kRescaled = same<Query, bf16> && same<Operand, f16>;
  u32 words[kLaneRows][kRounds * kRoundWords];
  u32 exponents = 0;  // a byte for each row: the power of two that undoes its rescaling

 public:
  DEVICE void load(int row, const char* query, bool live) {
    constexpr int kLaneBytes = 16 / sizeof(T) * sizeof(Query);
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

  // A quantised cache converts most cheaply to fp16. So a bf16 q is scaled into fp16's range, row
  // by row, and `mma_qk` undoes that in the scores.
  DEVICE void convert_to_operand() {
    if constexpr (kRescaled) {
      UNROLL
      for (int row = 0; row < kLaneRows; ++row) {
        u32 largest = 0;
        UNROLL
        for (u32 pair : words[row]) largest = __vmaxu2(largest, pair & 0x7f807f80u);
        const int shift = fp16_shift(max(largest & 0xffff, largest >> 16) >> 7);
        const float factor = power_of_two(shift);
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
      OctetProducts products;
      UNROLL
      for (int round = 0; round < kRounds; ++round) {
        const u32 lane_chunk =
            stage + chunk_offset(lane_index() / 4, round % 2 * 4 + lane_index() % 4);
        const Dequantised<T, Operand> keys(
            ptx::shared_at<uint4>(lane_chunk + round / 2 * 128 + octet * 8 * kPitch));
        UNROLL
        for (int i = 0; i < kRoundWords; i += 2)
          products.add(words, round * kRoundWords + i, {keys.pairs[i], keys.pairs[i + 1]});
      }
      products.store(scores, octet, [&](float product, int row, int) {
        return kRescaled ? product * __uint_as_float((exponents >> 8 * row & 0xff) << 23) : product;
      });
    }
  }
};

template <class T>
class Accumulator {
  static constexpr bool kQuantised = Format<T>::kQuantised;
  static constexpr int kPairs = ceil_div(kValueBytes, 32);  // of chunks
  static constexpr int kTiles = kPairs * (kQuantised ? 2 : 1);
  TransposedSums<kTiles> output;

 public:
  DEVICE void rescale(int row, float factor) { output.rescale(row, factor); }

  // The loader has left zeros in the rows that no query sees.
  DEVICE void mma_pv(u32 stage, Span, const Softmax::Weights& weights) {
    const int key_row = lane_index() % 8 + lane_index() / 16 * 8, lane_chunk = lane_index() / 8 % 2;
    UNROLL
    for (int run = 0; run < kDecodeKeys / 16; ++run) {
      UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        const int chunk = kFirstValueChunk + 2 * pair;
        const u32 at = stage + chunk_offset(key_row, chunk % 8 + lane_chunk);
        const uint4 m = ptx::load_matrices_transposed(at + chunk / 8 * 128 + run * 16 * kPitch);
        if constexpr (kQuantised) {
          output.add(2 * pair, run, dequantise_transposed(m.x, m.z), weights);
          output.add(2 * pair + 1, run, dequantise_transposed(m.y, m.w), weights);
        } else {
          output.add(pair, run, m, weights);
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
            output.sums[row][tile][i];
      }
    }
  }

 private:
  // ldmatrix transposes pairs of bytes, so a word holds two columns of two keys. Sorting it by
  // column puts the even columns in the operand's upper eight rows and the odd ones in the lower.
  DEVICE static uint4 dequantise_transposed(u32 early_keys, u32 late_keys) {
    const uint2 early = Format<T>::template dequantise<Operand>(__byte_perm(early_keys, 0, 0x3120));
    const uint2 late = Format<T>::template dequantise<Operand>(__byte_perm(late_keys, 0, 0x3120));
    return {early.x, early.y, late.x, late.y};
  }
};

}  // namespace decode
