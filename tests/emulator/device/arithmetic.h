// The PTX instructions that work on one thread's registers.
#pragma once
#include "device/operands.h"
#include "runtime/formats.h"

namespace emu::ptx {

using emu::u16, emu::u32, emu::u64, emu::u8;
using b8 = u8;
using b16 = u16;
using b32 = u32;
using b64 = u64;
using s8 = signed char;
using s16 = short;
using s32 = int;
using s64 = long long;
using f32 = float;
using f64 = double;

template <Format kItsFormat, int kItsCount>
struct Narrow {
  static constexpr Format kFormat = kItsFormat;
  static constexpr int kCount = kItsCount, kBits = kFormat == Format::kE4m3 ? 8 : 16;
  char bytes[kCount * kBits / 8];
};
using f16 = Narrow<Format::kF16, 1>;
using f16x2 = Narrow<Format::kF16, 2>;
using bf16 = Narrow<Format::kBf16, 1>;
using bf16x2 = Narrow<Format::kBf16, 2>;
using e4m3 = Narrow<Format::kE4m3, 1>;
using e4m3x2 = Narrow<Format::kE4m3, 2>;

// The floats in a register. Element 0 lies in its low bits.
template <class T>
struct Floats {
  static constexpr int kCount = T::kCount;

  EMU_INLINE static float get(u64 bits, int i) {
    if constexpr (T::kFormat == Format::kE4m3) return from_e4m3(bits >> 8 * i);
    return T::kFormat == Format::kF16 ? from_f16(bits >> 16 * i) : from_bf16(bits >> 16 * i);
  }
  EMU_INLINE static u64 put(float value, int i) {
    if constexpr (T::kFormat == Format::kE4m3) return u64(to_e4m3(value)) << 8 * i;
    return u64(T::kFormat == Format::kF16 ? to_f16(value) : to_bf16(value)) << 16 * i;
  }
};

template <>
struct Floats<f32> {
  static constexpr int kCount = 1;
  EMU_INLINE static float get(u64 bits, int) { return as_float(bits); }
  EMU_INLINE static u64 put(float value, int) { return as_bits(value); }
};

#define EMU_OPERATION(name, result)         \
  struct op_##name {                        \
    template <class T>                      \
    EMU_INLINE static T of(T a, T b, T c) { \
      return result;                        \
    }                                       \
  };
EMU_OPERATION(add, a + b)
EMU_OPERATION(sub, a - b)
EMU_OPERATION(mul, (a * b))
EMU_OPERATION(fma, __builtin_fmaf(a, b, c))
EMU_OPERATION(min, a < b || b != b ? a : b)
EMU_OPERATION(max, a > b || b != b ? a : b)
EMU_OPERATION(and, (a & b))
EMU_OPERATION(or, a | b)
EMU_OPERATION(xor, a ^ b)
EMU_OPERATION(inc, a >= b ? 0 : a + 1)
EMU_OPERATION(exch, b)
EMU_OPERATION(cas, a == b ? c : a)
EMU_OPERATION(eq, a == b)
EMU_OPERATION(ne, a < b || b < a)
EMU_OPERATION(lt, a < b)
EMU_OPERATION(le, a <= b)
EMU_OPERATION(gt, a > b)
EMU_OPERATION(ge, a >= b)
EMU_OPERATION(ex2, __builtin_exp2f(a))
EMU_OPERATION(lg2, __builtin_log2f(a))
EMU_OPERATION(rcp, 1 / a)
EMU_OPERATION(tanh, __builtin_tanhf(a))
#undef EMU_OPERATION

template <class Operation, class T>
EMU_INLINE u64 combine(u64 a, u64 b, u64 c = 0) {
  return low_bytes<u64>(Operation::of(low_bytes<T>(a), low_bytes<T>(b), low_bytes<T>(c)));
}

template <class Operation, class T>
EMU_INLINE u64 arithmetic(u64 a, u64 b, u64 c = 0) {
  using F = Floats<T>;
  auto one = [&](int i) {
    return F::put(Operation::of(F::get(a, i), F::get(b, i), F::get(c, i)), i);
  };
  return F::kCount == 2 ? one(0) | one(1) : one(0);
}

constexpr bool ftz = true;

template <class Operation, bool kFlushes = false>
EMU_INLINE u64 approximate(u64 a) {
  auto flush = [](u32 bits) { return kFlushes && !(bits & 0x7f800000) ? bits & 0x80000000 : bits; };
  return flush(combine<Operation, f32>(flush(a), 0));
}

template <class Operation, class T>
EMU_INLINE bool setp(u64 a, u64 b) {
  return combine<Operation, T>(a, b) != 0;
}

EMU_INLINE u64 selp(u64 a, u64 b, bool first) { return first ? a : b; }

template <class T>
EMU_INLINE u64 shl(u64 a, u32 count) {
  return count < 8 * sizeof(T) ? a << count : 0;
}

template <class T>
EMU_INLINE u64 shr(u64 a, u32 count) {
  return count < 8 * sizeof(T) ? T(a) >> count : -(T(a) < 0);
}

template <class To, class From>
EMU_INLINE u64 cvt(u64 a) {
  static_assert(Floats<To>::kCount == Floats<From>::kCount);
  auto one = [&](int i) { return Floats<To>::put(Floats<From>::get(a, i), i); };
  return Floats<To>::kCount == 2 ? one(0) | one(1) : one(0);
}

template <class To, class From>
EMU_INLINE u64 cvt(u64 upper, u64 lower) {
  static_assert(Floats<To>::kCount == 2 && Floats<From>::kCount == 1);
  return Floats<To>::put(as_float(upper), 1) | Floats<To>::put(as_float(lower), 0);
}

// Converts to as many equal parts as the destination has registers.
template <class T>
struct Unpacked {
  u64 bits;

  template <int kCount>
  EMU_INLINE Vector<kCount> parts() const {
    constexpr int kBits = 8 * sizeof(T) / kCount;
    Vector<kCount> parts;
    for (int i = 0; i < kCount; ++i) parts.registers[i] = bits >> i * kBits & ~0ull >> (64 - kBits);
    return parts;
  }
};

template <class T>
EMU_INLINE Unpacked<T> mov(u64 bits) {
  return {bits};
}

template <class T, int kCount>
EMU_INLINE u64 mov(const Vector<kCount>& parts) {
  constexpr int kBits = 8 * sizeof(T) / kCount;
  u64 bits = 0;
  for (int i = 0; i < kCount; ++i) bits |= (parts[i] & ~0ull >> (64 - kBits)) << i * kBits;
  return bits;
}

// A selector's top bit asks for the byte's sign in all eight bits.
inline u32 prmt(u32 a, u32 b, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const s8 byte = (u64(b) << 32 | a) >> 8 * (selectors & 7);
    result |= u32(u8(selectors & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

template <class Byte>
inline u32 dp4a(u32 a, u32 b, u32 sum) {
  for (int i = 0; i < 32; i += 8) sum += Byte(a >> i) * u8(b >> i);
  return sum;
}

inline u32 lop3(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int i = 0; i < 8; ++i)
    if (table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  return result;
}

template <class... Operands>
EMU_INLINE void no_effect(Operands...) {}

}  // namespace emu::ptx

namespace emu {

// What an instruction returned, as the `kCount` registers of its destination.
template <int kCount>
struct Destination {
  EMU_INLINE static Vector<kCount> of(const Vector<kCount>& registers) { return registers; }
  template <class T>
  EMU_INLINE static Vector<kCount> of(ptx::Unpacked<T> whole) {
    return whole.template parts<kCount>();
  }
};

}  // namespace emu
