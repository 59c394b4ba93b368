// Special functions and conversions. A `u32` of 16-bit floats holds the first in its low half.
#pragma once
#include "ptx/types.cuh"

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

DEVICE float infinity() { return __int_as_float(0x7f800000); }

namespace ptx {

DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

template <class T>
DEVICE u32 pack(float first, float second) {
  u32 pair;
  if constexpr (same<T, f16>)
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  else
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

template <class T>
DEVICE float to_float(u16 bits) {
  if constexpr (same<T, bf16>) return __uint_as_float(u32(bits) << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Rounds to nearest even, and saturates at 448.
DEVICE u16 pack_e4m3(float first, float second) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  return pair;
}

// Four e4m3 values as two pairs of T. It is exact.
template <class T>
DEVICE uint2 widen(u32 four) {
  uint2 pairs;
  if constexpr (same<T, f16>) {
    asm("{ .reg .b16 low, high;\n"
        "mov.b32 {low, high}, %2;\n"
        "cvt.rn.f16x2.e4m3x2 %0, low;\n"
        "cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(four));
  } else {
    // There is no instruction for bf16. Move the fields into place, with the sign smeared over
    // the byte above them, and multiply by 2^120 to correct the exponent's bias.
    auto convert = [&](u32 selector) {
      u32 pair;
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(four), "r"(selector));
      pair = (pair << 4) & 0x87f087f0u;
      asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x7b807b80u));
      return pair;
    };
    pairs = {convert(0x9180), convert(0xb3a2)};
  }
  return pairs;
}

}  // namespace ptx
