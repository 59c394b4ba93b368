// How translated asm statements, and a launch, hand over their operands.
#pragma once
#include "runtime/interface.h"

namespace emu {

template <class To, class From>
EMU_INLINE To low_bytes(const From& from) {
  To to = {};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

template <class Bits, class T>
EMU_INLINE Bits input(T value) {
  return low_bytes<Bits>(value);
}

template <class Bits, class T>
EMU_INLINE Bits* in_place(T* variable) {
  static_assert(sizeof(T) == sizeof(Bits), "the operand's size does not match its constraint");
  return (Bits*)variable;
}

// What a predicate leaves unwritten is undefined.
template <class Bits, class T>
EMU_INLINE Bits* output(T* variable) {
  return &(*in_place<Bits>(variable) = Bits(-1));
}

// The registers between a pair of braces, or a single one.
template <int kCount>
struct Vector {
  u64 registers[kCount];

  template <class... Bits>
  EMU_INLINE Vector(Bits... bits) : registers{u64(bits)...} {
    static_assert(sizeof...(bits) == kCount || sizeof...(bits) == 0, "wrong number of registers");
  }
  template <int kOther>
  Vector(Vector<kOther>) = delete;
  EMU_INLINE u64 operator[](int i) const { return registers[i]; }
};

template <int kCount>
struct Array {
  u32* first;
};

template <class... Rest>
EMU_INLINE Array<1 + sizeof...(Rest)> adjacent(u32* first, Rest... rest) {
  u32* next = first;
  if (((rest != ++next) || ...)) fail("the emulator needs a wgmma's accumulators in one array");
  return {first};
}

template <class... Parameters>
EMU_INLINE void call(void (*kernel)(Parameters...), void* const* parameters) {
  // Braces fix the order in which the parameters are taken.
  struct InOrder {
    InOrder(void (*kernel)(Parameters...), const Parameters&... values) { kernel(values...); }
  };
  InOrder{kernel, *static_cast<const Parameters*>(*parameters++)...};
}

template <auto kKernel, class... Parameters>
constexpr Entry entry_of(void (*)(Parameters...), bool has_static_shared) {
  return {[](void* const* parameters) { call(kKernel, parameters); },
          has_static_shared,
          {sizeof(Parameters)...}};
}

template <auto kKernel>
constexpr Entry entry(bool has_static_shared) {
  return entry_of<kKernel>(kKernel, has_static_shared);
}

}  // namespace emu
