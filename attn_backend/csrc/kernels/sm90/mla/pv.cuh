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
      NO_UNROLL
      for (int left = steps;; release_values(), weight_tiles.release()) {
        if (kFp8Products) dequantise_values(ring.assignment().item.tile.keys, left);
        mma_pv(output);
        if (--left == 0) break;
      }
      Totals totals = {{row_statistics().totals[row(0)], row_statistics().totals[row(1)]}};
      weight_tiles.release();
      ring.wait_for_factors();
      finish(ring, output, totals);
    }
  }

 private:
  DEVICE int row(int half) const { return lane_row(portion.warp * 16, half); }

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

  // The caller releases the weights.
  DEVICE void mma_pv(Accumulator& output) {
    weight_tiles.wait_full();
    const float rescale[] = {row_statistics().rescale[row(0)], row_statistics().rescale[row(1)]};
    // A row that is not live has NaN for a factor, which compares false.
    if (__any_sync(kAllLanes, rescale[0] < 1 || rescale[1] < 1)) {
      UNROLL
      for (int i = 0; i < kOwnColumns / 2; ++i) output[i] *= rescale[i / 2 % 2];
    }
    if (!kFp8Products) values.wait_full();
    const auto w = ptx::MatrixDescriptor<128>::at(weight_tiles.data());
    const auto v = ptx::MatrixDescriptor<128, OperandTile::kSlabBytes>::at(own_values());
    ptx::pin(output);
    ptx::wgmma_fence();
    // An instruction may not use more registers than a thread has before setmaxnreg, which is 128.
    // So 256 columns take two.
    UNROLL
    for (int key = 0; key < kPrefillKeys; key += 16) {
      UNROLL
      for (int first = 0; first < kOwnColumns; first += 128)
        ptx::Wgmma<128>::shared_transposed<Operand>(
            output + first / 2, w + 2 * key,
            v + (OperandTile::column_offset(2 * first) + key * 128), true);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait();
    ptx::pin(output);
  }

  // The last V tile is not yet released, since the output is staged in this warpgroup's columns of
  // it. The barrier waits until all four warps have read those, and the fence orders the staging
  // before TMA refills the tile.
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
      store_partial_result(p, assignment, portion, totals, output);
      // All four warps share the merge, however few of them have rows.
      ptx::barrier_sync(kFirstPvBarrier + warpgroup, 128);
      const int warp_rows =
          ceil_div(uniform(assignment.item.tile.rows.tokens) * p.group_size, 16) * 4;
      WorkRing next = ring;
      next.advance();
      const bool ends_block = uniform(next.wait_for_tile().keys.steps) == 0;
      merge_partial_results(p, assignment, portion, warp_rows, 8, ends_block);
    }
  }
};

}  // namespace sm90::mla
