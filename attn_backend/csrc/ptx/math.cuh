// Special functions and conversions. A `u32` of 16-bit floats holds the first in its low half.
//
// `kIsa` names the newest instruction set that a kernel may use, as 75 for sm_75. It is a setting
// and not the compiler's target, so that a newer card can run an older card's code.
#pragma once
#include "config.cuh"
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
  if constexpr (kIsa >= 75)
    asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  else
    y = fmaf(-2.0f, reciprocal(exp2(2 * kLog2E * x) + 1), 1.0f);
  return y;
}

// `sum` plus the products of four pairs of bytes. Those of `factors` are unsigned.
template <bool kSigned>
DEVICE u32 dot_bytes(u32 bytes, u32 factors, u32 sum) {
  if constexpr (kSigned)
    asm("dp4a.s32.u32 %0, %1, %2, %3;" : "=r"(sum) : "r"(bytes), "r"(factors), "r"(sum));
  else
    asm("dp4a.u32.u32 %0, %1, %2, %3;" : "=r"(sum) : "r"(bytes), "r"(factors), "r"(sum));
  return sum;
}

// Rounds to nearest even at this bit, and drops the lower ones.
template <int kDropped>
DEVICE u32 round_bits(u32 bits) {
  return (bits + (1u << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
}

template <class T>
DEVICE u32 from_float(float value) {
  if constexpr (same<T, f16>) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  } else if constexpr (same<T, bf16>) {
    return value != value ? 0x7fff : round_bits<16>(__float_as_uint(value));
  } else if constexpr (same<T, e5m2>) {
    // e5m2's subnormals are 2^-16 apart, as floats are from 2^7 on.
    const float size = fminf(fabsf(value), 57344.0f);
    const u32 code = size < 0x1p-14f ? __float_as_uint(size + 128.0f) & 7
                                     : round_bits<21>(__float_as_uint(size)) - (112 << 2);
    return value != value ? 0x7f : code | (__float_as_uint(value) >> 24 & 0x80);
  } else {
    // e4m3's subnormals are 2^-9 apart, as floats are from 2^14 on.
    const float size = fminf(fabsf(value), 448.0f);
    const u32 code = size < 0.015625f ? __float_as_uint(size + 16384.0f) & 15
                                      : round_bits<20>(__float_as_uint(size)) - (120 << 3);
    return value != value ? 0x7f : code | (__float_as_uint(value) >> 24 & 0x80);
  }
}

template <class T>
DEVICE u32 pack(float first, float second) {
  u32 pair;
  if constexpr (kIsa < 80)
    pair = __byte_perm(from_float<T>(first), from_float<T>(second), 0x5410);
  else if constexpr (same<T, f16>)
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

template <class T>
DEVICE float2 unpack(u32 pair) {
  if constexpr (same<T, bf16>)
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  float2 values;
  asm("{ .reg .b16 low, high;\n"
      "mov.b32 {low, high}, %2;\n"
      "cvt.f32.f16 %0, low;\n"
      "cvt.f32.f16 %1, high; }"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}

template <class T>
DEVICE void unpack(uint4 chunk, float* values) {
  const u32 pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
  UNROLL
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack<T>(pairs[i]);
    values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
  }
}

template <class T>
DEVICE uint4 pack(const float* eight) {
  return {pack<T>(eight[0], eight[1]), pack<T>(eight[2], eight[3]), pack<T>(eight[4], eight[5]),
          pack<T>(eight[6], eight[7])};
}

// Rounds to nearest even, and saturates at 448.
DEVICE u16 pack_e4m3(float first, float second) {
  u16 pair;
  if constexpr (kIsa >= 89)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  else
    pair = from_float<e4m3>(first) | from_float<e4m3>(second) << 8;
  return pair;
}

// Multiplies two pairs. Below sm_80, a bf16 `factor` must hold one power of two twice.
template <class T>
DEVICE u32 scale_pair(u32 pair, u32 factor) {
  if constexpr (same<T, f16>) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(factor));
  } else if constexpr (kIsa >= 90) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factor));
  } else if constexpr (kIsa >= 80) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factor), "r"(0x80008000u));
  } else {
    const float by = __uint_as_float(factor << 16);
    const float2 values = unpack<bf16>(pair);
    pair = __byte_perm(__float_as_uint(values.x * by), __float_as_uint(values.y * by), 0x7632);
  }
  return pair;
}

// Four e4m3 values as two pairs of T. It is exact.
template <class T>
DEVICE uint2 unpack_e4m3(u32 four) {
  uint2 pairs;
  if constexpr (same<T, f16> && kIsa >= 89) {
    asm("{ .reg .b16 low, high;\n"
        "mov.b32 {low, high}, %2;\n"
        "cvt.rn.f16x2.e4m3x2 %0, low;\n"
        "cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(four));
  } else {
    // Move the fields into place, with the sign smeared over the byte above them, and multiply by
    // 2^8 or 2^120 to correct the exponent's bias.
    auto convert = [&](u32 selector) {
      u32 pair;
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(four), "r"(selector));
      return same<T, f16> ? scale_pair<T>((pair << 7) & 0xbf80bf80u, 0x5c005c00u)
                          : scale_pair<T>((pair << 4) & 0x87f087f0u, 0x7b807b80u);
    };
    pairs = {convert(0x9180), convert(0xb3a2)};
  }
  return pairs;
}

}  // namespace ptx
