// The decode path's products on a compact cache. They multiply the codes without dequantising them:
// a key's scale multiplies its score, a value's scale multiplies its weight, and a zero point is
// subtracted as one more sum.
#pragma once
#include "kernels/sm80/decode/products.cuh"

namespace decode {

// A lane reads a quarter of every 128 bytes of a key's codes, and holds the same columns of q.
template <class T>
class CompactQueries {
  using KeyRow = ScaledRow<T, kHeadSize>;
  static_assert(KeyRow::kGroups == 1);
  static constexpr int kRoundBytes = least(KeyRow::kCodeBytes, 128), kLaneWords = kRoundBytes / 16;
  static constexpr int kWordPairs = KeyRow::kInWord / 2, kPairs = kHeadSize / 8;
  using Quads = Rotation<kHeadSize, kLaneWords * KeyRow::kInWord, 4>;

  u32 words[kLaneRows][kPairs];
  float sums[kLaneRows];     // what a row's product with a key of ones would be
  float factors[kLaneRows];  // from a row's products to its scores

 public:
  DEVICE void load(int row, const char* query, bool live) {
    UNROLL
    for (int i = 0; i < kPairs; i += 4) {
      const uint4 chunk = ptx::load_or_zero(live, query + 2 * Quads::column(2 * i));
      u32* const to = words[row] + i;
      to[0] = chunk.x, to[1] = chunk.y, to[2] = chunk.z, to[3] = chunk.w;
    }
  }

  DEVICE void convert_to_operand() {
    UNROLL
    for (int row = 0; row < kLaneRows; ++row) {
      typename Quads::Values q;
      UNROLL
      for (int i = 0; i < kPairs; ++i) {
        const float2 pair = ptx::unpack<Query>(words[row][i]);
        q[2 * i] = pair.x, q[2 * i + 1] = pair.y;
      }
      if constexpr (Format<T>::kRotated) Quads::for_query(q);
      float largest = 0;
      UNROLL
      for (float value : q) largest = fmaxf(largest, fabsf(value));
      const int shift = fp16_shift(__float_as_uint(largest) >> 23);

      float sum = 0;
      UNROLL
      for (int i = 0; i < kPairs; ++i) {
        const float* const of_word = q + i / kWordPairs * KeyRow::kInWord;
        const int pair = i % kWordPairs;
        const float factor = power_of_two(shift) / KeyRow::excess(pair);
        words[row][i] = ptx::pack<f16>(of_word[KeyRow::column(pair, 0)] * factor,
                                       of_word[KeyRow::column(pair, 1)] * factor);
        const float2 rounded = ptx::unpack<f16>(words[row][i]);
        sum = fmaf(rounded.x + rounded.y, KeyRow::excess(pair) * KeyRow::kUnit, sum);
      }
      UNROLL
      for (int apart = 1; apart < 4; apart *= 2) sum += __shfl_xor_sync(kAllLanes, sum, apart);
      sums[row] = sum;
      factors[row] = power_of_two(-shift) * (KeyRow::kShrink / KeyRow::kUnit);
    }
  }

  // A dead slot's score may be NaN, which the mask replaces.
  DEVICE void mma_qk(u32 stage, Softmax::Scores& scores) const {
    const u32 lane_codes = stage + lane_index() / 4 * kPitch + lane_index() % 4 * kLaneWords * 4;
    const u32 lane_scales = stage + lane_index() % 4 * 2 * kPitch + KeyRow::kCodeBytes;
    UNROLL
    for (int octet = 0; octet < kDecodeKeys / 8; ++octet) {
      OctetProducts products;
      UNROLL
      for (int word = 0; word < kPairs / kWordPairs; word += 2) {
        const uint2 codes =
            ptx::shared_at<uint2>(lane_codes + octet * 8 * kPitch +
                                  word / kLaneWords * kRoundBytes + word % kLaneWords * 4);
        u32 keys[2 * kWordPairs];
        KeyRow::to_pairs(codes.x, keys);
        KeyRow::to_pairs(codes.y, keys + kWordPairs);
        UNROLL
        for (int i = 0; i < 2 * kWordPairs; i += 2)
          products.add(words, word * kWordPairs + i, {keys[i], keys[i + 1]});
      }
      products.store(scores, octet, [&](float product, int row, int key) {
        const u32 word = ptx::shared_at<u32>(lane_scales + (octet * 8 + key) * kPitch);
        // OR-ing the zero point into the bits of 2^23 converts it to a float, in the same
        // instruction as its mask.
        if constexpr (KeyRow::kHasZero)
          product =
              fmaf(0x1p23f - __uint_as_float(0x4b000000 | KeyRow::zero(word)), sums[row], product);
        return product * factors[row] * KeyRow::scale(word);
      });
    }
  }
};

// A lane reads one word in every eight of four keys' values, and pairs up their codes.
//
// A weight times a scale must fit fp16. So scales are divided by `scale_bound`, a power of two
// above all that the warp has met. A key with a far smaller scale then loses bits, but never more
// than 2^-25 of the largest value.
template <class T>
class CompactAccumulator {
  using ValueRow = ScaledRow<T, kValueSize>;
  static constexpr int kWordTiles = ValueRow::kInWord / 2, kTiles = kValueSize / 16;
  static constexpr int kRounds = ceil_div(kDecodeKeys, 32), kGroups = ValueRow::kGroups;

  TransposedSums<kTiles + kGroups * ValueRow::kHasZero> output;  // The last tiles sum the zeros.
  u32 scale_bound = 0;                                           // a float's bits

 public:
  DEVICE void rescale(int row, float factor) { output.rescale(row, factor); }

  // Keys outside `seen`, which counts from the tile's first, may hold anything.
  DEVICE void mma_pv(u32 stage, Span seen, const Softmax::Weights& weights) {
    u32 pairs[kGroups][kRounds];
    read_scales(stage, seen, pairs);
    UNROLL
    for (int run = 0; run < kDecodeKeys / 16; ++run) {
      Softmax::Weights scaled[kGroups];
      UNROLL
      for (int group = 0; group < kGroups; ++group)
        scale_run(run, group, pairs[group], weights, scaled[group]);
      u32 rows[2][2];
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const int key = run * 16 + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
        rows[i / 2][i % 2] =
            stage + readable(key, seen) * kPitch + kKeyBytes + lane_index() / 4 * 4;
      }
      UNROLL
      for (int word = 0; word < kTiles / kWordTiles; ++word) {
        u32 columns[2][ValueRow::kInWord];
        UNROLL
        for (int half = 0; half < 2; ++half) {
          const uint2 codes = ValueRow::interleave(ptx::shared_at<u32>(rows[half][0] + word * 32),
                                                   ptx::shared_at<u32>(rows[half][1] + word * 32));
          ValueRow::to_pairs(codes.x, columns[half]);
          ValueRow::to_pairs(codes.y, columns[half] + kWordTiles);
        }
        UNROLL
        for (int i = 0; i < kWordTiles; ++i) {
          const u32 *early = columns[0] + 2 * i, *late = columns[1] + 2 * i;
          output.add(word * kWordTiles + i, run, {early[0], early[1], late[0], late[1]},
                     scaled[group_of(i)]);
        }
      }
    }
  }

  DEVICE void spill(int row, u32 stage) const {
    const float factor = __uint_as_float(scale_bound) * (ValueRow::kShrink / ValueRow::kUnit);
    UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      const int column =
          (tile / kWordTiles * 8 + lane_index() / 4) * ValueRow::kInWord + tile % kWordTiles * 2;
      auto value = [&](int i) {
        float sum = output.sums[row][tile][i] / ValueRow::excess(i / 2);
        if constexpr (ValueRow::kHasZero) sum -= output.sums[row][kTiles + group_of(tile)][i % 2];
        return sum * factor;
      };
      UNROLL
      for (int i = 0; i < 2; ++i)
        ptx::shared_at<float2>(SpillArea::at(stage, lane_index() % 4 * 2 + i, column)) = {
            value(i), value(i + 2)};
    }
  }

 private:
  static constexpr int group_of(int tile) { return ValueRow::group_of(tile % kWordTiles * 2); }

  // A weight of zero hides any integer, but not a NaN. So a dead key takes a live one's FP8 codes.
  DEVICE static int readable(int key, Span seen) {
    if constexpr (ValueRow::kHasZero) return key;
    return min(max(min(max(key, seen.begin), seen.end - 1), key / 16 * 16), key / 16 * 16 + 15);
  }

  // Each lane reads one key's scale. An even lane ends with its own and the next lane's scales as
  // an fp16 pair, and that odd lane with their two zero points.
  DEVICE void read_scales(u32 stage, Span seen, u32 (&pairs)[kGroups][kRounds]) {
    u32 largest = 0;
    UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int key = round * 32 + lane_index() % kDecodeKeys;
      const u32 word = ptx::shared_at<u32>(stage + key * kPitch + kPitch - 4);
      UNROLL
      for (int group = 0; group < kGroups; ++group) {
        pairs[group][round] = ValueRow::of_group(seen.holds(key) ? word : 0, group);
        largest = max(largest, pairs[group][round]);
      }
    }
    largest = __reduce_max_sync(kAllLanes, largest);
    if (largest >= scale_bound)
      raise_scale_bound(min(largest, 0x7d800000u) + 0x800000 & 0x7f800000);
    UNROLL
    for (int i = 0; i < kGroups * kRounds; ++i) {
      u32& pair = pairs[i / kRounds][i % kRounds];
      const float scale = ValueRow::scale(pair) * inverse(scale_bound);
      const u32 own = ptx::from_float<f16>(scale) | ValueRow::zero(pair) << 16;
      pair =
          __byte_perm(own, __shfl_xor_sync(kAllLanes, own, 1), lane_index() % 2 ? 0x3276 : 0x5410);
    }
  }

  // Multiplies a run's weights by a group's scales, and sums that group's zeros by the result.
  DEVICE void scale_run(int run, int group, const u32* pairs, const Softmax::Weights& weights,
                        Softmax::Weights& scaled) {
    u32 zeros[2];
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int octet = 2 * run + half, lane = octet % 4 * 8 + lane_index() % 4 * 2;
      const u32 scales = __shfl_sync(kAllLanes, pairs[octet / 4], lane);
      zeros[half] = ValueRow::kBits == 4 ? __shfl_sync(kAllLanes, pairs[octet / 4], lane + 1)
                                         : ValueRow::zero(0) * 0x10001;
      UNROLL
      for (int row = 0; row < kLaneRows; ++row) {
        const int at = octet * 2 + row % 2;
        scaled[row / 2][at] = ptx::scale_pair<f16>(weights[row / 2][at], scales);
      }
    }
    if constexpr (ValueRow::kHasZero)
      output.add(kTiles + group, run, {zeros[0], zeros[0], zeros[1], zeros[1]}, scaled);
  }

  DEVICE static float inverse(u32 power) { return __uint_as_float(0x7f000000 - power); }

  DEVICE void raise_scale_bound(u32 higher) {
    const float factor = __uint_as_float(scale_bound) * inverse(higher);
    scale_bound = higher;
    UNROLL
    for (auto& row : output.sums) {
      UNROLL
      for (auto& tile : row) {
        UNROLL
        for (float& sum : tile) sum *= factor;
      }
    }
  }
};

}  // namespace decode
