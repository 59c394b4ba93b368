// The rows of a compact cache: codes, and then a word that holds the row's scale as a float. With
// 4-bit codes, that word's lowest four bits are the code of zero, or it holds two such scales.
// docs/caches.md has the layout.
//
// Rows start on 4-byte boundaries only. But a key's row is followed by its value's, and then by the
// next key's, so a run of one head is a single piece that starts on a 16-byte boundary.
#pragma once
#include "kv/codes.cuh"
#include "kv/formats/plain.cuh"
#include "kv/rotation.cuh"

template <class Code, bool kIsRotated>
struct Format<Scaled<Code, kIsRotated>> {
  static constexpr bool kQuantised = true, kScaled = true, kRotated = kIsRotated;
  using Operand = f16;
  using RowCodes = Codes<Code>;

  static constexpr int row_bytes(int size) { return size * RowCodes::kBits / 8 + 4; }
};

// A row of `kSize` elements. It is read and written in chunks of eight.
template <class T, int kSize>
struct ScaledRow : Format<T>::RowCodes {
  using RowCodes = typename Format<T>::RowCodes;
  static constexpr int kCodeBytes = kSize * RowCodes::kBits / 8;
  static constexpr int kChunks = kSize / 8, kChunkWords = RowCodes::kBits / 4;
  static constexpr float kShrink = Format<T>::kRotated ? RotationScale<kSize>::kOfRows : 1.0f;

  static constexpr int kGroups = RowCodes::kGroups, kGroupChunk = 8 / kGroups;
  static constexpr int group_of(int column) { return column % 8 / kGroupChunk; }

  // The zero point in the low bits changes the scale by two millionths at most, so it is not
  // masked.
  DEVICE static float scale(u32 scale_word) { return __uint_as_float(scale_word); }

  // One fused multiply-add applies the scale, and removes kByteOffset and the zero point. Rounding
  // its bias moves an element by 2^-8 of a quantisation step at most.
  class Dequantiser {
    float factors[kGroups], biases[kGroups];

   public:
    DEVICE explicit Dequantiser(u32 row_word) {
      UNROLL
      for (int group = 0; group < kGroups; ++group) {
        const u32 word = RowCodes::of_group(row_word, group);
        factors[group] = scale(word) * kShrink;
        biases[group] = -offset_code(RowCodes::zero(word)) * factors[group];
      }
    }

    template <class To>
    DEVICE uint4 chunk(const u32* words) const {
      float values[8];
      RowCodes::to_floats(words, values);
      UNROLL
      for (int i = 0; i < 8; ++i) {
        const float factor = factors[group_of(i)];
        values[i] =
            RowCodes::kHasZero ? fmaf(values[i], factor, biases[group_of(i)]) : values[i] * factor;
      }
      return ptx::pack<To>(values);
    }
  };

  // A warp stores several rows at once, each from this many lanes.
  static constexpr int kLanes = 1 << ceil_log2(kChunks), kWarpRows = 32 / kLanes;

  DEVICE static int lane_chunk() { return lane_index() % kLanes; }

  DEVICE static uint4 load_new(const char* row, bool wanted) {
    return ptx::load_or_zero(wanted && lane_chunk() < kChunks, row + 16 * lane_chunk());
  }

  // Quantises and stores `values`, which `load_new` gave. The arithmetic matches that of the triton
  // and torch families to the bit.
  DEVICE static void store(char* row, bool wanted, float (&values)[8]) {
    if constexpr (Format<T>::kRotated) Rotation<kSize, 8, kLanes>::for_cache(values);
    constexpr bool kSymmetric = RowCodes::kBits == 8;
    u32 row_word = 0, zeros[2];  // of each four of the eight
    UNROLL
    for (int group = 0; group < kGroups; ++group) {
      float* const own = values + group * kGroupChunk;
      const float above = largest(own, [&](float x) { return kSymmetric || !(x < 0); });
      const float below = kSymmetric ? 0 : largest(own, [](float x) { return x < 0; });
      float step = __fmul_rn(above + below, 1 / RowCodes::kLargest);
      step = RowCodes::storable(step < 1e-6f ? 1e-6f : step);
      const float inverse = 1 / step;
      zeros[1] = zeros[group] = integer_bits(fminf(below * inverse, 15.0f)) & 15;
      UNROLL
      for (int i = 0; i < kGroupChunk; ++i) own[i] = __fmul_rn(own[i], inverse);
      const u32 bits = __float_as_uint(step);
      row_word |= RowCodes::in_row(kSymmetric ? bits : bits & ~15u | zeros[group], group);
    }
    u32 words[kChunkWords] = {};
    RowCodes::from_floats(values, zeros, words);

    if (!wanted || lane_chunk() >= kChunks) return;
    u32* const to = reinterpret_cast<u32*>(row);
    UNROLL
    for (int i = 0; i < kChunkWords; ++i) to[lane_chunk() * kChunkWords + i] = words[i];
    if (lane_chunk() == 0) to[kCodeBytes / 4] = row_word;
  }

 private:
  // The largest magnitude among a group's values for which `counts`. Comparing their bits keeps a
  // NaN, which fmaxf would drop.
  template <class Counts>
  DEVICE static float largest(const float* values, Counts counts) {
    u32 bits = 0;
    UNROLL
    for (int i = 0; i < kGroupChunk; ++i)
      bits = max(bits, counts(values[i]) ? __float_as_uint(values[i]) << 1 : 0);
    UNROLL
    for (int apart = 1; apart < kLanes; apart *= 2)
      bits = max(bits, __shfl_xor_sync(kAllLanes, bits, apart));
    return __uint_as_float(bits >> 1);
  }
};
