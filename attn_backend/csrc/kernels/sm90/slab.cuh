// A warp's sixteen rows of an accumulator leave through a slab of shared memory, 64 columns at a
// time, so that eight lanes store one whole cache line.
#pragma once
#include "pipeline/tile.cuh"
#include "ptx/math.cuh"
#include "ptx/memory.cuh"

namespace sm90 {

constexpr int kOutputSlabBytes = 16 * 128;

// Puts sixteen columns, packed as a product's first operand, into sixteen rows of a swizzled slab.
DEVICE void stage_columns(u32 slab, int column, uint4 pairs) {
  const int lane = lane_index();
  ptx::store_matrices((slab + Tile<f16, 16, 64>::chunk_offset(lane % 16, lane / 16)) ^ column * 2,
                      pairs);
}

// Calls `store(row, first, chunk)` with the eight columns from `first + lane % 8 * 8` on.
template <class T, int kColumns, class Store>
DEVICE void store_through_slab(u32 slab, const float* sums, const float (&factors)[2],
                               Store store) {
  const int lane = lane_index();
  UNROLL
  for (int first = 0; first < kColumns; first += 64) {
    UNROLL
    for (int column = 0; column < least(kColumns - first, 64); column += 16) {
      const float* s = sums + (first + column) / 2;
      auto pair = [&](int i) {
        return ptx::pack<T>(s[2 * i] * factors[i % 2], s[2 * i + 1] * factors[i % 2]);
      };
      stage_columns(slab, column, {pair(0), pair(1), pair(2), pair(3)});
    }
    __syncwarp();
    UNROLL
    for (int r = 0; r < 16; r += 4) {
      const int row = r + lane / 8;
      store(row, first, ptx::shared_at<uint4>(slab + Tile<T, 16, 64>::chunk_offset(row, lane % 8)));
    }
    __syncwarp();
  }
}

}  // namespace sm90
