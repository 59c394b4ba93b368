// A warpgroup that multiplies the weights by half of V's columns, and stores that half.
#pragma once
#include "prefill/epilogue.cuh"
#include "ptx/wgmma.cuh"
#include "wide/layout.cuh"

namespace wide {

class Summer {
  // What the epilogue asks of a softmax.
  struct Totals {
    RowTotal halves[2];

    DEVICE RowTotal total(int half) const { return halves[half]; }
    DEVICE void reset(int half, bool) { halves[half] = {kNoLogit, 0}; }
  };

  const AttentionParams& p;
  const int group;
  const prefill::Portion portion;
  ValueRing values;
  WeightRing weight_tiles;

 public:
  DEVICE Summer(const AttentionParams& p, int warp)
      : p(p), group(warp / 4), portion{warp % 4, group * kOwnColumns} {}

  DEVICE void run() {
    for (PieceRing pieces;; pieces.release()) {
      const int steps = uniform(prefill::next_piece(pieces).unit.steps);
      if (steps == 0) return;
      prefill::Sums sums = {};
      Totals totals;
      NO_UNROLL
      for (int left = steps;; values.release()) {
        add_tile(sums, totals, --left == 0);
        if (left == 0) break;
      }
      ptx::mbarrier_wait(prefill::completion_of(pieces), pieces.lap);
      finish(pieces, sums, totals);
    }
  }

 private:
  DEVICE u32 own_values() const {
    return values.data() + WideTile::column_offset(kOwnColumns * sizeof(Operand)) * group;
  }

  DEVICE void add_tile(prefill::Sums& sums, Totals& totals, bool last) {
    u32 w[kPrefillKeys / 4];
    float shrink[2];
    weight_tiles.wait_full();
    const Weights& tile = ptx::shared_at<Weights>(weight_tiles.data());
    UNROLL
    for (int i = 0; i < kPrefillKeys / 4; i += 4) {
      const uint4 words = tile.words[i / 4][portion.warp * 32 + lane_index()];
      w[i] = words.x, w[i + 1] = words.y, w[i + 2] = words.z, w[i + 3] = words.w;
    }
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = prefill::row_index(portion.warp, half);
      shrink[half] = row_notes().shrink[row];
      totals.halves[half] = last ? row_notes().totals[row] : RowTotal{};
    }
    weight_tiles.release();

    // A row that is not live has NaN for a factor, which asks for nothing here.
    if (__any_sync(kAllLanes, shrink[0] < 1 || shrink[1] < 1)) {
      UNROLL
      for (int i = 0; i < kOwnColumns / 2; ++i) sums[i] *= shrink[i / 2 % 2];
    }
    values.wait_full();
    const auto v = ptx::MatrixDescriptor<128, WideTile::kSlabBytes>::at(own_values());
    ptx::pin(sums);
    ptx::wgmma_fence();
    // One instruction may not have more registers than a thread starts with, so 256 columns take
    // two.
    UNROLL
    for (int key = 0; key < kPrefillKeys; key += 16) {
      UNROLL
      for (int first = 0; first < kOwnColumns; first += 128)
        ptx::Wgmma<128>::transposed<Operand>(sums + first / 2, w + key / 4,
                                             v + (WideTile::column_offset(2 * first) + key * 128),
                                             true);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait();
    ptx::pin(sums);
  }

  // It still holds the last tile, since results leave through this warpgroup's columns of it.
  DEVICE void finish(const PieceRing& pieces, prefill::Sums& sums, Totals& totals) {
    const Assignment& assignment = prefill::assignment_at(pieces);
    if (uniform(assignment.piece.split.pieces) == 1) {
      ptx::barrier_sync(kFirstSummerBarrier + group, 128);
      const u32 slab = own_values() + portion.warp * prefill::kOutputSlabBytes;
      prefill::finish_whole(p, assignment, portion, slab, totals, sums);
      ptx::fence_async_proxy();
      values.release();
    } else {
      values.release();
      PieceRing next = pieces;
      next.advance();
      const bool ends_block = uniform(prefill::next_piece(next).unit.steps) == 0;
      prefill::finish_cut(p, assignment, portion, totals, sums, ends_block);
    }
  }
};

}  // namespace wide
