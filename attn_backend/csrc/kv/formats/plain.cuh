// Rows of fp16 or bf16, stored as they come.
#pragma once
#include "ptx/types.cuh"

template <class T>
struct Format {
  static_assert(sizeof(T) == 2, "a quantised type needs a Format of its own");
  static constexpr bool kQuantised = false, kScaled = false, kRotated = false;
  using Operand = T;

  static constexpr int row_bytes(int size) { return 2 * size; }
};
