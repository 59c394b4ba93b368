// Turns quantised boxes, as TMA or the gatherer leaves them, into 16-bit operands.
#pragma once
#include "kernels/sm90/mla/layout.cuh"

namespace sm90::mla {

// One warp dequantises `kBoxes` boxes, a slab apart. Each may lie at the start of the space it
// fills. `scale_of(box, i)` is the scale of the lane's i-th row, if it has one.
template <class From, int kBoxRows, int kBoxes, class ScaleOf>
DEVICE void dequantise_boxes(u32 from, u32 to, ScaleOf scale_of) {
  using Box = Tile<e4m3, kBoxRows, 64>;
  const int row = lane_index() % 8, chunk = lane_index() / 8;
  uint4 loaded[kBoxes][kBoxRows / 8];
  UNROLL
  for (int box = 0; box < kBoxes; ++box) {
    UNROLL
    for (int i = 0; i < kBoxRows / 8; ++i)
      loaded[box][i] = ptx::shared_at<uint4>(from + Box::chunk_offset(row, chunk) +
                                             box * OperandTile::kSlabBytes + i * 8 * Box::kWidth);
  }
  __syncwarp();
  UNROLL
  for (int box = 0; box < kBoxes; ++box) {
    UNROLL
    for (int i = 0; i < kBoxRows / 8; ++i) {
      const u32 even = to + OperandTile::chunk_offset(row, 2 * chunk);
      const int offset = box * OperandTile::kSlabBytes + i * 8 * OperandTile::kWidth;
      dequantise_latent<From, Operand>(loaded[box][i], scale_of(box, i),
                                       ptx::shared_at<uint4>(even + offset),
                                       ptx::shared_at<uint4>((even ^ 16) + offset));
    }
  }
}

DEVICE float no_scale(int, int) { return 1; }

// One warp dequantises a run of a key tile.
template <class From>
DEVICE void dequantise_run(u32 run) {
  if constexpr (same<From, DsMla>) {
    float4 scales[2];
    UNROLL
    for (int i = 0; i < 2; ++i)
      scales[i] = ptx::shared_at<float4>(run + kScalesAfterRun + (i * 8 + lane_index() % 8) * 16);
    NO_UNROLL
    for (int half = 0; half < 2; ++half) {
      const u32 boxes = run + 4 * half * OperandTile::kSlabBytes;
      dequantise_boxes<From, kRunKeys, 4>(boxes, boxes, [&](int box, int i) {
        const float4 own = scales[i];
        return half ? (box < 2 ? own.z : own.w) : (box < 2 ? own.x : own.y);
      });
    }
  } else {
    constexpr int kBoxes = OperandTile::kSlabs % 3 ? 4 : 3;
    NO_UNROLL
    for (int slab = 0; slab < OperandTile::kSlabs; slab += kBoxes) {
      const u32 boxes = run + slab * OperandTile::kSlabBytes;
      dequantise_boxes<From, kRunKeys, kBoxes>(boxes, boxes, no_scale);
    }
  }
}

// One warp dequantises a slab of e4m3 into another place.
DEVICE void dequantise_slab(u32 from, u32 to) {
  NO_UNROLL
  for (int row = 0; row < kRows; row += 32)
    dequantise_boxes<e4m3, 32, 1>(from + row * StoredTile<e4m3>::kWidth,
                                  to + row * OperandTile::kWidth, no_scale);
}

}  // namespace sm90::mla
