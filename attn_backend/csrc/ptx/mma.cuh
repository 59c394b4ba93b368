// The warp's matrix instruction.
#pragma once
#include "ptx/types.cuh"

namespace ptx {

#define MMA_M16N8K16(TYPE)                                              \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))

// c[16 x 8] += a[16 x 16] b[16 x 8]
template <class T>
DEVICE void mma(float* c, uint4 a, uint2 b) {
  if constexpr (same<T, f16>)
    MMA_M16N8K16("f16");
  else
    MMA_M16N8K16("bf16");
}

#undef MMA_M16N8K16

}  // namespace ptx
