// One warp's part of one work item.
#pragma once
#include "kernels/sm80/sparse_mla/loader.cuh"
#include "ptx/mma.cuh"
#include "schedule/merge.cuh"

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

// A warp as the merger of its own rows and columns.
struct MergingWarp {
  static constexpr int row_shift = 3, kLeastRowShift = row_shift;
  const AttentionParams& p;
  const QueryRows& rows;
  int first_row, part;
  int thread_in_row = lane_index() % 8;
  int passes = min(ceil_div(max(p.group_size - first_row, 0), 4), 4);

  DEVICE int slot_row(int pass) const { return first_row + pass * 4 + lane_index() / 8; }
  DEVICE Row row(int pass) const { return {p, rows, rows.kv_head, slot_row(pass)}; }
  DEVICE float sink(int pass) const { return sink_logit(p, row(pass).head); }

  template <class Function>
  DEVICE u32 broadcast(Function function) const {
    __syncwarp();
    const u32 result = function();
    __syncwarp();
    return result;
  }
};

template <class T>
DEVICE void store_half(T* row, const Sums& sums, int half, float factor) {
  UNROLL
  for (int i = 0; i < kValueQuarter / 4; i += 2) {
    const float2 pair = {sums[score_index(half, i)] * factor,
                         sums[score_index(half, i + 1)] * factor};
    const int at = i * 2 + lane_index() % 4;
    if constexpr (same<T, float>)
      reinterpret_cast<float2*>(row)[at] = pair;
    else if constexpr (same<T, e4m3>)
      reinterpret_cast<u16*>(row)[at] = ptx::pack_e4m3(pair.x, pair.y);
    else
      reinterpret_cast<u32*>(row)[at] = ptx::pack<T>(pair.x, pair.y);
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
      store_half(row.output(p) + first_column, sums, half, normaliser.factor * descale);
      if (first_column == 0 && lane_index() % 4 == 0) row.store_lse(p, normaliser);
    } else {
      store_half(partials.output(index, row), sums, half, descale);
      if (lane_index() % 4 == 0) partials.store_total(index, row, total);
    }
  }
  if (!item.split.is_whole())
    partials.arrive_and_merge(MergingWarp{p, rows, first_row, warp}, can_wait);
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
