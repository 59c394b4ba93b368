// One warp's part of one work item.
#pragma once
#include "attention/warp_rows.cuh"
#include "kernels/sm80/sparse_mla/loader.cuh"
#include "ptx/mma.cuh"

namespace sparse {

constexpr int kHeadQuarter = kHeadSize / kBandWarps, kValueQuarter = kValueSize / kBandWarps;
using Sums = float[kValueQuarter / 2];  // laid out like scores

// A warp's sixteen rows of q, in its quarter of the columns.
class Queries {
  uint4 fragments[kHeadQuarter / 16];

 public:
  DEVICE Queries(const Row (&rows)[2], const AttentionParams& p, int quarter) {
    auto pair = [&](int half, int column) {
      const int own = quarter * kHeadQuarter + column + lane_index() % 4 * 2;
      return ptx::load_word_or_zero(rows[half].live, rows[half].query(p) + 2 * own);
    };
    UNROLL
    for (int i = 0; i < kHeadQuarter / 16; ++i)
      fragments[i] = {pair(0, 16 * i), pair(1, 16 * i), pair(0, 16 * i + 8), pair(1, 16 * i + 8)};
  }

  DEVICE void mma_qk(u32 tile, int quarter, Softmax::Scores& scores) const {
    const int lane = lane_index();
    tile += (lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * 16 + quarter * kHeadQuarter * 2;
    UNROLL
    for (int i = 0; i < kHeadQuarter / 16; ++i) {
      UNROLL
      for (int key = 0; key < kKeys; key += 16)
        ptx::mma_pair<Operand>(scores[0] + key / 2, fragments[i],
                               ptx::load_matrices(tile + key * kPitch + i * 32));
    }
  }
};

// All of a band's warps add in the same order, so they take the same softmax.
DEVICE void add_quarters(int warp, Softmax::Scores& scores) {
  auto place = [&](int of_warp, int i) -> float4& {
    return ptx::shared_at<float4>(scores_of(of_warp) + (i / 4 * 32 + lane_index()) * 16);
  };
  float* const own = scores[0];
  UNROLL
  for (int i = 0; i < kKeys / 2; i += 4)
    place(warp, i) = {own[i], own[i + 1], own[i + 2], own[i + 3]};
  __syncthreads();
  UNROLL
  for (int i = 0; i < kKeys / 2; i += 4) {
    float4 sum = {};
    UNROLL
    for (int other = 0; other < kBandWarps; ++other)
      add_weighted(sum, 1.0f, place(warp / kBandWarps * kBandWarps + other, i));
    own[i] = sum.x, own[i + 1] = sum.y, own[i + 2] = sum.z, own[i + 3] = sum.w;
  }
}

DEVICE void mma_pv(u32 tile, int quarter, const Softmax::Weights& weights, Sums& sums) {
  tile += lane_index() % 16 * kPitch + lane_index() / 16 * 16 + quarter * kValueQuarter * 2;
  UNROLL
  for (int key = 0; key < kKeys; key += 16) {
    const u32* w = weights[0] + key / 4;
    UNROLL
    for (int column = 0; column < kValueQuarter; column += 16)
      ptx::mma_pair<Operand>(sums + column / 2, {w[0], w[1], w[2], w[3]},
                             ptx::load_matrices_transposed(tile + key * kPitch + 2 * column));
  }
}

DEVICE void finish(const AttentionParams& p, const WorkItem& item, int warp, const Softmax& softmax,
                   const Sums& sums, bool can_wait) {
  const QueryRows& rows = item.tile.rows;
  const int first_row = warp / kBandWarps * 16, first_column = warp % kBandWarps * kValueQuarter;
  const PartialResults partials = {p, item.split, first_column};
  const float descale = value_scale(p, rows.request, rows.kv_head);
  UNROLL
  for (int half = 0; half < 2; ++half) {
    const int index = lane_row(first_row, half);
    const Row row(p, rows, rows.kv_head, index);
    const RowTotal total = softmax.total(half);
    if (!row.exists) continue;
    if (item.split.is_whole()) {
      const Normaliser normaliser(total, sink_logit(p, row.head));
      store_half<kValueQuarter>(row.output(p) + first_column, sums, half,
                                normaliser.factor * descale);
      if (first_column == 0 && lane_index() % 4 == 0) row.store_lse(p, normaliser);
    } else {
      store_half<kValueQuarter>(partials.output(index, row), sums, half, descale);
      if (lane_index() % 4 == 0) partials.store_total(index, row, total);
    }
  }
  if (item.split.is_whole()) return;
  auto sink_of = [&](int row) { return sink_logit(p, Row(p, rows, rows.kv_head, row).head); };
  partials.arrive_and_merge(MergingWarp<decltype(sink_of)>{p, rows, first_row, warp, sink_of},
                            can_wait);
}

// `can_wait` says that the block has nothing to do afterwards.
DEVICE void attend(const AttentionParams& p, const WorkItem& item, int warp, bool can_wait) {
  const WorkTile& work = item.tile;
  const int first_row = warp / kBandWarps * 16, quarter = warp % kBandWarps;
  Loader<Cache> loader(p, work.keys, warp);
  const Row rows[] = {{p, work.rows, work.rows.kv_head, lane_row(first_row, 0)},
                      {p, work.rows, work.rows.kv_head, lane_row(first_row, 1)}};
  const Queries queries(rows, p, quarter);
  const LogitScale<> scale(p, work.rows.request, work.rows.kv_head);
  Softmax softmax;
  UNROLL
  for (int half = 0; half < 2; ++half) softmax.reset(half, rows[half].live);
  Sums sums = {};

  __syncthreads();  // The last item's tiles are free.
  u32 next_present = loader.start(0);
  NO_UNROLL
  for (int step = 0; step < work.keys.steps; ++step) {
    const u32 present = next_present;
    loader.land(step);
    __syncthreads();
    if (step + 1 < work.keys.steps) next_present = loader.start(step + 1);

    Softmax::Scores scores = {};
    Softmax::Weights weights;
    queries.mma_qk(tile_of(step), quarter, scores);
    add_quarters(warp, scores);
    scale.cap(scores);
    if (present != kAllLanes) hide_absent(present, scores);
    softmax.update(scores, scale.after_cap, step == 0, weights, [&](int half, float factor) {
      UNROLL
      for (int i = 0; i < kValueQuarter / 4; ++i) sums[score_index(half, i)] *= factor;
    });
    mma_pv(tile_of(step), quarter, weights, sums);
  }
  finish(p, item, warp, softmax, sums, can_wait);
}

}  // namespace sparse
