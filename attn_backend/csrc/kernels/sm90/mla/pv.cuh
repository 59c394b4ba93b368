// A PV warpgroup: it multiplies the weights by half of V's columns, and stores that half.
#pragma once
#include "kernels/sm90/epilogue.cuh"
#include "kernels/sm90/mla/dequantise.cuh"
#include "ptx/wgmma.cuh"

namespace sm90::mla {

class PvWarpgroup {
  // What the epilogue asks of a softmax.
  struct Totals {
    RowTotal halves[2];

    DEVICE RowTotal total(int half) const { return halves[half]; }
    DEVICE void reset(int half, bool) { halves[half] = {kNoLogit, 0}; }
  };

  const AttentionParams& p;
  const int warpgroup;
  const Portion portion;
  ValueRing values;
  WeightRing weight_tiles;

 public:
  DEVICE PvWarpgroup(const AttentionParams& p, int warp)
      : p(p), warpgroup(warp / 4), portion{warp % 4, warpgroup * kOwnColumns} {}

  DEVICE void run() {
    for (WorkRing ring;; ring.release()) {
      const int steps = uniform(ring.wait_for_tile().keys.steps);
      if (steps == 0) return;
      Accumulator output = {};
      Totals totals;
      NO_UNROLL
      for (int left = steps;; release_values()) {
        if (kFp8Products) dequantise_values(ring.assignment().item.tile.keys, left);
        mma_pv(output, totals, --left == 0);
        if (left == 0) break;
      }
      ring.wait_for_factors();
      finish(ring, output, totals);
    }
  }

 private:
  DEVICE u32 own_values() const {
    return (kFp8Products ? kDequantisedValues : values.data()) +
           OperandTile::column_offset(kOwnColumns * sizeof(Operand)) * warpgroup;
  }

  DEVICE void release_values() {
    if (!kFp8Products) values.release();
  }

  // Each warp takes a slab, while the QK warpgroup multiplies the same tile.
  DEVICE void dequantise_values(const KeyRange& keys, int steps_left) {
    const int key = keys.first + (steps_left - 1) * kPrefillKeys;
    const u32 slab = own_values() + portion.warp * OperandTile::kSlabBytes;
    values.wait_full();
    ptx::barrier_sync(kFirstPvBarrier + warpgroup, 128);  // All have read the previous values.
    dequantise_slab(values.data() + (4 * warpgroup + portion.warp) * KeyTile::kSlabBytes, slab);
    values.release();
    if (uniform(!keys.valid.covers(key, kPrefillKeys)))
      zero_dead_values<8, OperandTile::kSlabColumns>(slab, key, keys.valid, 0);
    ptx::fence_async_proxy();
    ptx::barrier_sync(kFirstPvBarrier + warpgroup, 128);
  }

  DEVICE void mma_pv(Accumulator& output, Totals& totals, bool last) {
    u32 w[kPrefillKeys / 4];
    float rescale[2];
    weight_tiles.wait_full();
    const WeightTile& tile = ptx::shared_at<WeightTile>(weight_tiles.data());
    UNROLL
    for (int i = 0; i < kPrefillKeys / 4; i += 4) {
      const uint4 words = tile.words[i / 4][portion.warp * 32 + lane_index()];
      w[i] = words.x, w[i + 1] = words.y, w[i + 2] = words.z, w[i + 3] = words.w;
    }
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row(portion.warp * 16, half);
      rescale[half] = row_statistics().rescale[row];
      totals.halves[half] = last ? row_statistics().totals[row] : RowTotal{};
    }
    weight_tiles.release();

    // A row that is not live has NaN for a factor, which compares false.
    if (__any_sync(kAllLanes, rescale[0] < 1 || rescale[1] < 1)) {
      UNROLL
      for (int i = 0; i < kOwnColumns / 2; ++i) output[i] *= rescale[i / 2 % 2];
    }
    if (!kFp8Products) values.wait_full();
    const auto v = ptx::MatrixDescriptor<128, OperandTile::kSlabBytes>::at(own_values());
    ptx::pin(output);
    ptx::wgmma_fence();
    // One instruction may not have more registers than a thread starts with, so 256 columns take
    // two.
    UNROLL
    for (int key = 0; key < kPrefillKeys; key += 16) {
      UNROLL
      for (int first = 0; first < kOwnColumns; first += 128)
        ptx::Wgmma<128>::transposed<Operand>(
            output + first / 2, w + key / 4,
            v + (OperandTile::column_offset(2 * first) + key * 128), true);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait();
    ptx::pin(output);
  }

  // It still holds the last tile, since the output leaves through this warpgroup's columns of it.
  DEVICE void finish(const WorkRing& ring, Accumulator& output, Totals& totals) {
    const Assignment& assignment = ring.assignment();
    if (!assignment.is_partial()) {
      ptx::barrier_sync(kFirstPvBarrier + warpgroup, 128);
      const u32 slab = own_values() + portion.warp * kOutputSlabBytes;
      store_output(p, assignment, portion, slab, totals, output);
      ptx::fence_async_proxy();
      release_values();
    } else {
      release_values();
      WorkRing next = ring;
      next.advance();
      const bool ends_block = uniform(next.wait_for_tile().keys.steps) == 0;
      store_partial_result(p, assignment, portion, totals, output, ends_block);
    }
  }
};

}  // namespace sm90::mla
