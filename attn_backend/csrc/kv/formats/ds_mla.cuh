// A latent row of fp8_ds_mla: 512 e4m3 codes, a float32 scale for each 128 of them, and 64 bf16.
#pragma once
#include "kv/codes.cuh"
#include "kv/formats/plain.cuh"

template <>
struct Format<DsMla> {
  static constexpr bool kQuantised = true, kScaled = false, kRotated = false;
  using Operand = bf16;

  static constexpr int kCodeBytes = 512, kRopeByte = 528;

  static constexpr int row_bytes(int) { return 656; }
};

// Sixteen latent columns of a quantised cache as two chunks of To. Only DsMla has a `scale`.
template <class From, class To>
DEVICE void dequantise_latent(uint4 codes, float scale, uint4& first, uint4& second) {
  const u32 words[] = {codes.x, codes.y, codes.z, codes.w};
  auto chunk = [&](const u32* two) {
    if constexpr (same<From, DsMla>) {
      float values[8];
      Codes<e4m3>::to_floats(two, values);
      UNROLL
      for (int i = 0; i < 8; ++i) values[i] *= scale;
      return ptx::pack<To>(values);
    } else {
      const uint2 low = Format<From>::template dequantise<To>(two[0]);
      const uint2 high = Format<From>::template dequantise<To>(two[1]);
      return uint4{low.x, low.y, high.x, high.y};
    }
  };
  first = chunk(words), second = chunk(words + 2);
}
