// Rows of e5m2, which is the upper byte of an fp16. They have a descale, as those of e4m3 do.
#pragma once
#include "kv/formats/plain.cuh"
#include "ptx/math.cuh"

template <>
struct Format<e5m2> {
  static constexpr bool kQuantised = true, kScaled = false, kRotated = false;
  using Operand = f16;

  static constexpr int row_bytes(int size) { return size; }

  DEVICE static u16 quantise(float first, float second) {
    return ptx::from_float<e5m2>(first) | ptx::from_float<e5m2>(second) << 8;
  }

  template <class To>
  DEVICE static uint2 dequantise(u32 word) {
    auto convert = [&](u32 selector) {
      const u32 pair = __byte_perm(word, 0, selector);
      if constexpr (same<To, f16>) return pair;
      const float2 values = ptx::unpack<f16>(pair);
      return __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
    };
    return {convert(0x1404), convert(0x3424)};
  }
};
