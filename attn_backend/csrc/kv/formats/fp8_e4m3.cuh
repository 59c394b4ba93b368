// Rows of e4m3, divided by a descale that the logits and the output are multiplied by again.
#pragma once
#include "kv/formats/plain.cuh"
#include "ptx/math.cuh"

template <>
struct Format<e4m3> {
  static constexpr bool kQuantised = true, kScaled = false, kRotated = false;
  using Operand = f16;  // One instruction converts to it, where bf16 takes four.

  static constexpr int row_bytes(int size) { return size; }

  DEVICE static u16 quantise(float first, float second) { return ptx::pack_e4m3(first, second); }

  template <class To>
  DEVICE static uint2 dequantise(u32 word) {
    return ptx::unpack_e4m3<To>(word);
  }
};
