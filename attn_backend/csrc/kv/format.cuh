// Cache formats: how a row of k or v is stored. Every kernel converts through `Format<T>`, where T
// is the stored type. An FP8 q does too.
//
// A format gives `row_bytes(size)`, and the 16-bit `Operand` that it converts to most cheaply. One
// that is `kQuantised` also has `quantise`, from two floats to two bytes, and `dequantise<To>`,
// from a word of four to two pairs of To. One that is `kScaled` has a `ScaledRow` instead.
#pragma once
#include "config.cuh"
#include "kv/formats/ds_mla.cuh"
#include "kv/formats/fp8_e4m3.cuh"
#include "kv/formats/fp8_e5m2.cuh"
#include "kv/formats/plain.cuh"
#include "kv/formats/scaled.cuh"

// The formats of k and of v. They differ only in a *compact* cache, whose rows have their own
// scales.
using CacheFormat = Format<Cache>;
using ValueFormat = Format<ValueCache>;
constexpr bool kCompact = CacheFormat::kScaled;

// A 16-byte chunk of a row of From, as pairs of To.
template <class From, class To>
struct Dequantised {
  static constexpr int kPairs = Format<From>::kQuantised ? 8 : 4;
  u32 pairs[kPairs];

  DEVICE explicit Dequantised(uint4 chunk) {
    const u32 words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
    UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (Format<From>::kQuantised) {
        const uint2 converted = Format<From>::template dequantise<To>(words[i]);
        pairs[2 * i] = converted.x, pairs[2 * i + 1] = converted.y;
      } else {
        pairs[i] = words[i];
      }
    }
  }

  // The result's i-th chunk of 16 bytes. A quantised chunk yields two.
  DEVICE uint4 chunk(int i) const {
    return {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]};
  }
};

// Stores elements 8 * index to 8 * index + 7 of a row of To.
template <class From, class To>
DEVICE void store_quantised(char* row, int index, uint4 elements, float descale) {
  if constexpr (Format<To>::kQuantised) {
    auto quantise = [&](u32 pair) -> u32 {
      return Format<To>::quantise(ptx::to_float<From>(pair) / descale,
                                  ptx::to_float<From>(pair >> 16) / descale);
    };
    reinterpret_cast<uint2*>(row)[index] = {quantise(elements.x) | quantise(elements.y) << 16,
                                            quantise(elements.z) | quantise(elements.w) << 16};
  } else {
    reinterpret_cast<uint4*>(row)[index] = elements;
  }
}
