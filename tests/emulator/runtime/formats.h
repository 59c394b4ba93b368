// The narrow float formats. Every conversion to one rounds to nearest even.
#pragma once
#include "interface.h"

namespace emu {

EMU_INLINE float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
EMU_INLINE u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }

using Floats4 [[gnu::vector_size(16)]] = float;
using Halves8 [[gnu::vector_size(16)]] = short;

EMU_INLINE float from_f16(u16 bits) { return __builtin_ia32_vcvtph2ps(Halves8{short(bits)})[0]; }
EMU_INLINE u16 to_f16(float value) {
  return value != value ? 0x7fff : __builtin_ia32_vcvtps2ph(Floats4{value}, 0)[0];
}

EMU_INLINE float from_bf16(u16 bits) { return as_float(u32(bits) << 16); }
EMU_INLINE u16 to_bf16(float value) {
  const u32 bits = as_bits(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float from_e4m3(u8 bits) {
  if ((bits & 0x7f) == 0x7f) return __builtin_nanf("");
  return from_f16((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
}

// Saturates at 448.
inline u8 to_e4m3(float value) {
  if (value != value) return 0x7f;
  const u8 sign = as_bits(value) >> 31 << 7;
  const float size = __builtin_fabsf(value);
  if (size >= 448) return sign | 0x7e;
  if (size < 0x1p-6f) return sign | int(__builtin_rintf(size * 0x1p9f));
  const u32 bits = as_bits(size) - (120 << 23);
  return sign | (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
}

}  // namespace emu
