// Makes a tile that TMA has loaded fit for wgmma.
#pragma once
#include "kv/format.cuh"
#include "pipeline/tile.cuh"
#include "ptx/memory.cuh"
#include "schedule/work.cuh"

namespace sm90 {

// A compact cache's values are multiplied by their scales, so they need the range of q's type.
using ValueOperand = Either<kCompact, Query, CacheFormat::Operand>;
using ValueTile = Tile<ValueOperand, kPrefillKeys, kValueColumns>;

// A quantised chunk fills the chunk at `even_chunk + offset`, and its neighbour in the swizzle.
template <class From, class To>
DEVICE void store_dequantised(u32 even_chunk, int offset, uint4 quantised) {
  const Dequantised<From, To> converted(quantised);
  ptx::shared_at<uint4>(even_chunk + offset) = converted.chunk(0);
  ptx::shared_at<uint4>((even_chunk ^ 16) + offset) = converted.chunk(1);
}

// Slots outside `valid` may hold NaN, which a weight of zero would not hide. A warp takes eight
// rows in every `kRowStride`. A lane zeroes the chunks that it wrote in `dequantise_tile`, so no
// barrier is needed between the two.
template <int kRowStride, int kColumns = kValueSize>
DEVICE void zero_dead_values(u32 tile, int tile_key, Span valid, int first_row) {
  static_assert(kPrefillKeys % kRowStride == 0 && kColumns % 8 == 0);
  NO_UNROLL
  for (int rows = 0; rows < kPrefillKeys; rows += kRowStride) {
    const int row = rows + first_row + lane_index() % 8;
    UNROLL
    for (int first = 0; first < kColumns / 8; first += 8) {
      const int chunk = first + lane_index() / 8 * 2;
      const u32 at = tile + ValueTile::chunk_offset(row, chunk);
      if (!valid.holds(tile_key + row) && (kColumns % 64 == 0 || chunk < kColumns / 8))
        ptx::shared_at<uint4>(at) = ptx::shared_at<uint4>(at ^ 16) = {};
    }
  }
}

}  // namespace sm90
