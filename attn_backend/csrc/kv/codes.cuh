// The codes in a compact cache's rows. An element is (code - zero) * scale.
//
// Each kind of code converts in two ways. `to_floats` and `from_floats` convert eight elements, in
// order. `to_pairs` feeds mma straight from the codes: it turns one word into fp16 pairs with the
// fewest instructions. The caller must allow for their order (`column`), their factor (`kUnit`
// times `excess`) and their `zero` point.
#pragma once
#include "ptx/math.cuh"

template <class Code>
struct Codes;

// Integer to float without a conversion instruction: a byte placed in the fraction of kByteOffset
// gives the float kByteOffset + byte. sm_90 places it by a dot product (dp4a), which runs on the
// pipe that packing leaves idle. Other cards use a byte permute.
constexpr bool kOffsetsByProduct = kIsa == 90;
constexpr float kByteOffset = kOffsetsByProduct ? 0x1p16f : 0x1p15f;
constexpr u32 kByteOne = 0x1p23f / kByteOffset;  // what adding 1 adds to that float's bits

DEVICE float offset_code(u32 code) {
  return __uint_as_float(__float_as_uint(kByteOffset) + code * kByteOne);
}

// kByteOffset plus one byte of `word`, plus 128 if it is signed. The low `kShift` bits of each byte
// must be zeros, and are shifted out.
template <bool kSigned, int kShift = 0>
DEVICE float offset_byte(u32 word, int byte) {
  if constexpr (kOffsetsByProduct) {
    const u32 zero = __float_as_uint(offset_code(kSigned ? 128 : 0));
    return __uint_as_float(ptx::dot_bytes<kSigned>(word, kByteOne >> kShift << 8 * byte, zero));
  } else {
    const u32 codes = word >> kShift ^ (kSigned ? 0x80808080 : 0);
    return __uint_as_float(__byte_perm(codes, __float_as_uint(kByteOffset), 0x7404 + 16 * byte));
  }
}

// The low bits of the result are the nearest integer, with ties to even.
DEVICE u32 integer_bits(float value) { return __float_as_uint(value + 0x1.8p23f); }

// A *group* here is a quantisation group: the codes that share a scale and a zero point. These rows
// are one group.
struct OneGroup {
  static constexpr int kGroups = 1;

  // A group's scale as a float, with any zero in its lowest four bits.
  DEVICE static u32 of_group(u32 row_word, int) { return row_word; }

  // The inverse, for a scale that has been through `storable`.
  DEVICE static u32 in_row(u32 scale_word, int) { return scale_word; }
  DEVICE static float storable(float scale) { return scale; }
};

struct ByteCodes : OneGroup {
  static constexpr int kBits = 8, kInWord = 4;

  // Which of the word's columns a half of a pair holds, and how many times too large it is.
  static constexpr int column(int pair, int half) { return 2 * pair + half; }
  static constexpr float excess(int) { return 1; }

  // Two words, whose pairs hold each column of `first` beside the same of `second`, in order.
  DEVICE static uint2 interleave(u32 first, u32 second) {
    return {__byte_perm(first, second, 0x5140), __byte_perm(first, second, 0x7362)};
  }
};

// An integer in the low bits of an fp16 is a subnormal, which tensor cores take at full speed.
constexpr float kSubnormalUnit = 0x1p-24f;

template <>
struct Codes<i8> : ByteCodes {
  static constexpr float kLargest = 127, kUnit = kSubnormalUnit;
  static constexpr bool kHasZero = true;

  // Both ways of converting make the codes unsigned.
  DEVICE static u32 zero(u32) { return 128; }

  DEVICE static void to_pairs(u32 word, u32* pairs) {
    pairs[0] = __byte_perm(word ^ 0x80808080, 0, 0x4140);
    pairs[1] = __byte_perm(word ^ 0x80808080, 0, 0x4342);
  }

  // The results are too large by kByteOffset.
  DEVICE static void to_floats(const u32* words, float* values) {
    UNROLL
    for (int i = 0; i < 8; ++i) values[i] = offset_byte<true>(words[i / 4], i % 4);
  }

  DEVICE static void from_floats(const float* values, const u32*, u32* words) {
    UNROLL
    for (int i = 0; i < 8; ++i) words[i / 4] |= (integer_bits(values[i]) & 0xff) << i % 4 * 8;
  }
};

template <>
struct Codes<e4m3> : ByteCodes {
  static constexpr float kLargest = 448, kUnit = 1;
  static constexpr bool kHasZero = false;

  DEVICE static u32 zero(u32) { return 0; }

  DEVICE static void to_pairs(u32 word, u32* pairs) {
    const uint2 both = ptx::unpack_e4m3<f16>(word);
    pairs[0] = both.x, pairs[1] = both.y;
  }

  DEVICE static void to_floats(const u32* words, float* values) {
    using Step = Either<(kIsa < 70), bf16, f16>;  // sm_61 all but lacks fp16 arithmetic.
    const uint2 low = ptx::unpack_e4m3<Step>(words[0]), high = ptx::unpack_e4m3<Step>(words[1]);
    ptx::unpack<Step>(uint4{low.x, low.y, high.x, high.y}, values);
  }

  DEVICE static void from_floats(const float* values, const u32*, u32* words) {
    UNROLL
    for (int i = 0; i < 8; i += 2)
      words[i / 4] |= u32(ptx::pack_e4m3(values[i], values[i + 1])) << i % 4 * 8;
  }
};

template <>
struct Codes<u4> : OneGroup {
  static constexpr int kBits = 4, kInWord = 8;
  static constexpr float kLargest = 15, kUnit = kSubnormalUnit;
  static constexpr bool kHasZero = true;

  DEVICE static u32 zero(u32 scale_word) { return scale_word & 15; }

  static constexpr int column(int pair, int half) { return pair + 4 * half; }
  static constexpr float excess(int pair) { return pair % 2 ? 16 : 1; }

  DEVICE static uint2 interleave(u32 first, u32 second) {
    return {__byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632)};
  }

  DEVICE static void to_pairs(u32 word, u32* pairs) {
    UNROLL
    for (int i = 0; i < 4; ++i) pairs[i] = word >> i / 2 * 8 & 0x000f000f << i % 2 * 4;
  }

  DEVICE static void to_floats(const u32* words, float* values) {
    UNROLL
    for (int i = 0; i < 4; ++i) {
      values[2 * i] = offset_byte<false>(words[0] & 0x0f0f0f0f, i);
      values[2 * i + 1] = offset_byte<false, 4>(words[0] & 0xf0f0f0f0, i);
    }
  }

  DEVICE static void from_floats(const float* values, const u32* zeros, u32* words) {
    UNROLL
    for (int i = 0; i < 8; ++i)
      words[0] |=
          u32(min(max(int(integer_bits(values[i]) - integer_bits(0) + zeros[i / 4]), 0), 15))
          << 4 * i;
  }
};

// The first four of every eight codes are a group, and the others another. Each has half of the
// row's word: a float's exponent, four bits of its fraction, and the zero.
template <>
struct Codes<paired_u4> : Codes<u4> {
  static constexpr int kGroups = 2;

  DEVICE static u32 of_group(u32 row_word, int group) {
    const u32 half = row_word >> 16 * group;
    return (half & 0xfff0) << 15 | (half & 15);
  }

  DEVICE static u32 in_row(u32 scale_word, int group) {
    return (scale_word >> 15 | (scale_word & 15)) << 16 * group;
  }

  DEVICE static float storable(float scale) {
    return __uint_as_float(min(__float_as_uint(scale), 0x7fc00000u) + 0x40000 & 0x7ff80000);
  }
};
