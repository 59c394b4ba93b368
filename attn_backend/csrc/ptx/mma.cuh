// The warp's matrix instructions.
#pragma once
#include "config.cuh"
#include "ptx/types.cuh"

namespace ptx {

#define MMA_M16N8(K, TYPE)                                              \
  asm("mma.sync.aligned.m16n8k" K ".row.col.f32." TYPE "." TYPE         \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))

// c[16 x 8] += a[16 x 8] b[8 x 8], in fp16
DEVICE void mma_k8(float* c, uint2 a, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(b));
}

// c[16 x 8] += a[16 x 16] b[16 x 8]. From sm_89 on, e4m3 takes twice the depth in as many bytes.
template <class T>
DEVICE void mma(float* c, uint4 a, uint2 b) {
  if constexpr (kIsa < 80) {
    static_assert(same<T, f16>);
    mma_k8(c, {a.x, a.y}, b.x);
    mma_k8(c, {a.z, a.w}, b.y);
  } else if constexpr (same<T, f16>) {
    MMA_M16N8("16", "f16");
  } else if constexpr (same<T, e4m3>) {
    MMA_M16N8("32", "e4m3");
  } else {
    MMA_M16N8("16", "bf16");
  }
}

// c[16 x 16] += a b, for two such b side by side
template <class T>
DEVICE void mma_pair(float* c, uint4 a, uint4 b) {
  mma<T>(c, a, {b.x, b.y});
  mma<T>(c + 4, a, {b.z, b.w});
}

#define MMA_M8N8K4(B_ORDER)                                                                       \
  asm("mma.sync.aligned.m8n8k4.row." B_ORDER                                                      \
      ".f32.f16.f16.f32 "                                                                         \
      "{%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, {%10, %11}, {%0, %1, %2, %3, %4, %5, %6, %7};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]),       \
        "+f"(c[7])                                                                                \
      : "r"(a.x), "r"(a.y), "r"(b.x), "r"(b.y))

// c[8 x 8] += a[8 x 4] b[4 x 8] in fp16, on its own in each pair of quads (lanes 4i and 4i + 16
// on). A lane brings a row of a, and a column of b or else half a row of it.
template <bool kColumnsOfB>
DEVICE void mma_in_quad_pairs(float* c, uint2 a, uint2 b) {
  if constexpr (kColumnsOfB)
    MMA_M8N8K4("col");
  else
    MMA_M8N8K4("row");
}

#undef MMA_M16N8
#undef MMA_M8N8K4

}  // namespace ptx
