// Stores one consumer warp's sixteen rows. It needs no other warp.
#pragma once
#include "common/merge.cuh"
#include "common/padding.cuh"
#include "prefill/pieces.cuh"
#include "prefill/tile.cuh"

namespace prefill {

constexpr int kSummedColumns = ceil_div(kOwnColumns, 16) * 16;
using Sums = float[kSummedColumns / 2];  // laid out like scores

// Which sixteen rows and which columns a warp has summed.
struct Portion {
  int warp;
  int first_column = 0;
};

DEVICE int row_index(int warp, int half) { return warp * 16 + half * 8 + lane_index() / 4; }

DEVICE float sink_of_row(const AttentionParams& p, const Assignment& assignment, int row) {
  return assignment.sinks[row - token_of_row(p, row) * p.group_size];
}

DEVICE void store_floats(float* to, const Sums& sums, int half, float factor) {
  UNROLL
  for (int i = 0; i < kOwnColumns / 4; i += 2)
    reinterpret_cast<float2*>(to)[i * 2 + lane_index() % 4] = {
        sums[score_index(half, i)] * factor, sums[score_index(half, i + 1)] * factor};
}

// Passes 64 columns at a time through shared memory, so that eight lanes store one whole line.
template <class T>
DEVICE void store_halves(const AttentionParams& p, const Assignment& assignment, Portion portion,
                         u32 slab, const Sums& sums, const float (&factors)[2]) {
  using Slab = Tile<T, 16, 64>;
  const int warp = portion.warp;
  const int lane = lane_index(), tokens = assignment.piece.unit.tokens;
  char* const out = reinterpret_cast<char*>(assignment.out + portion.first_column) + lane % 8 * 16;
  UNROLL
  for (int first = 0; first < kOwnColumns; first += 64) {
    UNROLL
    for (int column = 0; column < least(kOwnColumns - first, 64); column += 16) {
      const float* s = sums + (first + column) / 2;
      auto pair = [&](int i) {
        return ptx::pack<T>(s[2 * i] * factors[i % 2], s[2 * i + 1] * factors[i % 2]);
      };
      ptx::store_matrices((slab + Slab::chunk_offset(lane % 16, lane / 16)) ^ column * 2,
                          {pair(0), pair(1), pair(2), pair(3)});
    }
    __syncwarp();
    UNROLL
    for (int r = 0; r < 16; r += 4) {
      const u32 row = warp * 16 + r + lane / 8, token = token_of_row(p, row),
                head = row - token * p.group_size;
      ptx::store_if(token < tokens && row_has(kOwnColumns, first, 64, lane % 8 * 8),
                    out + token * p.out_token_stride + head * p.out_head_stride + first * sizeof(T),
                    ptx::shared_at<uint4>(slab + Slab::chunk_offset(r + lane / 8, lane % 8)));
    }
    __syncwarp();
  }
}

// What rows that are not live have summed may be NaN.
template <class Softmax>
DEVICE void clear_dead_rows(const AttentionParams& p, const Unit& unit, int warp, Softmax& softmax,
                            Sums& sums) {
  if (uniform(unit.live_tokens == unit.tokens)) return;
  UNROLL
  for (int half = 0; half < 2; ++half) {
    if (token_of_row(p, row_index(warp, half)) < unit.live_tokens) continue;
    softmax.reset(half, true);
    UNROLL
    for (int i = 0; i < kOwnColumns / 4; ++i) sums[score_index(half, i)] = 0;
  }
}

template <class Softmax>
DEVICE void finish_whole(const AttentionParams& p, const Assignment& assignment, Portion portion,
                         u32 slab, Softmax& softmax, Sums& sums) {
  const int warp = portion.warp;
  const Unit& unit = assignment.piece.unit;
  clear_dead_rows(p, unit, warp, softmax, sums);
  auto normaliser = [&](int half) {
    return Normaliser(softmax.total(half), sink_of_row(p, assignment, row_index(warp, half)));
  };
  const Normaliser normalisers[] = {normaliser(0), normaliser(1)};
  const float factors[] = {normalisers[0].factor * assignment.value_scale,
                           normalisers[1].factor * assignment.value_scale};
  if constexpr (!same<Output, float>)
    store_halves<Output>(p, assignment, portion, slab, sums, factors);
  if (!same<Output, float> && !p.lse) return;
  UNROLL
  for (int half = 0; half < 2; ++half) {
    const Row row(p, unit, unit.kv_head, row_index(warp, half));
    if (!row.exists) continue;
    if constexpr (same<Output, float>)
      store_floats(reinterpret_cast<float*>(row.output(p) + portion.first_column), sums, half,
                   factors[half]);
    if (lane_index() % 4 == 0) row.store_lse(p, normalisers[half]);
  }
}

struct MergingWarp {
  static constexpr int row_shift = 3, kLeastRowShift = row_shift;
  const AttentionParams& p;
  const Assignment& assignment;
  int warp, part;
  int thread_in_row = lane_index() % 8;
  int row_groups =
      min(ceil_div(max(uniform(assignment.piece.unit.tokens) * p.group_size - warp * 16, 0), 4), 4);

  DEVICE int partial_row(int group) const { return warp * 16 + group * 4 + lane_index() / 8; }
  DEVICE Row row(int group) const {
    return {p, assignment.piece.unit, assignment.piece.unit.kv_head, partial_row(group)};
  }
  DEVICE float sink(int group) const { return sink_of_row(p, assignment, partial_row(group)); }

  template <class Function>
  DEVICE u32 agree(Function function) const {
    __syncwarp();
    const u32 result = function();
    __syncwarp();
    return result;
  }
};

template <class Softmax>
DEVICE void finish_cut(const AttentionParams& p, const Assignment& assignment, Portion portion,
                       const Softmax& softmax, const Sums& sums, bool has_time) {
  const int warp = portion.warp;
  const auto& [unit, split] = assignment.piece;
  const Partials partials{p, split, portion.first_column};
  UNROLL
  for (int half = 0; half < 2; ++half) {
    const int index = row_index(warp, half);
    const RowTotal total = softmax.total(half);
    if (token_of_row(p, index) >= unit.tokens) continue;
    store_floats(partials.values(split.index, index), sums, half, assignment.value_scale);
    if (lane_index() % 4 == 0) *partials.total(split.index, index) = total;
  }
  partials.finish(MergingWarp{p, assignment, warp, warp + portion.first_column / kOwnColumns * 4},
                  has_time);
}

}  // namespace prefill
