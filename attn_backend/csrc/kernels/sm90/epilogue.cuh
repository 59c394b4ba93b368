// The epilogue of the kernels that use wgmma. A warp stores its sixteen rows, and needs no other.
#pragma once
#include "attention/warp_rows.cuh"
#include "kernels/sm90/slab.cuh"
#include "kernels/sm90/work_ring.cuh"
#include "kv/padding.cuh"

namespace sm90 {

constexpr int kAccumulatorColumns = ceil_div(kOwnColumns, 16) * 16;
using Accumulator = float[kAccumulatorColumns / 2];  // laid out like scores

// Which sixteen rows and which columns a warp holds.
struct Portion {
  int warp;
  int first_column = 0;
};

DEVICE float sink_of_row(const AttentionParams& p, const Assignment& assignment, int row) {
  return assignment.sinks[row - token_of_row(p, row) * p.group_size];
}

// Stores a 16-bit output through the warp's slab.
template <class T>
DEVICE void store_pairs(const AttentionParams& p, const Assignment& assignment, Portion portion,
                        u32 slab, const Accumulator& sums, const float (&factors)[2]) {
  const int lane = lane_index(), tokens = assignment.item.tile.rows.tokens;
  char* const out = reinterpret_cast<char*>(assignment.out + portion.first_column) + lane % 8 * 16;
  store_through_slab<T, kOwnColumns>(slab, sums, factors, [&](int own_row, int first, uint4 chunk) {
    const u32 row = portion.warp * 16 + own_row, token = token_of_row(p, row),
              head = row - token * p.group_size;
    ptx::store_if(token < tokens && row_has(kOwnColumns, first, 64, lane % 8 * 8),
                  out + token * p.out_token_stride + head * p.out_head_stride + first * sizeof(T),
                  chunk);
  });
}

// The same for e4m3, where four lanes store a row's 64 columns.
DEVICE void store_bytes(const AttentionParams& p, const Assignment& assignment, Portion portion,
                        u32 slab, const Accumulator& sums, const float (&factors)[2]) {
  constexpr int kPitch = 80;  // spreads eight rows over the banks
  const int lane = lane_index(), tokens = assignment.item.tile.rows.tokens;
  char* const out = reinterpret_cast<char*>(assignment.out + portion.first_column) + lane % 4 * 16;
  UNROLL
  for (int first = 0; first < kOwnColumns; first += 64) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const u32 staged = slab + lane_row(0, half) * kPitch;
      UNROLL
      for (int column = 0; column < least(kOwnColumns - first, 64); column += 8) {
        const float* s = sums + score_index(half, (first + column) / 4);
        ptx::shared_at<u16>(staged + column + lane % 4 * 2) =
            ptx::pack_e4m3(s[0] * factors[half], s[1] * factors[half]);
      }
      __syncwarp();
      const u32 row = lane_row(portion.warp * 16, half), token = token_of_row(p, row);
      ptx::store_if(token < tokens && row_has(kOwnColumns, first, 64, lane % 4 * 16),
                    out + token * p.out_token_stride +
                        (row - token * p.group_size) * p.out_head_stride + first,
                    ptx::shared_at<uint4>(staged + lane % 4 * 16));
    }
    __syncwarp();
  }
}

// A row that is not live may have accumulated NaN.
template <class Softmax>
DEVICE void clear_dead_rows(const AttentionParams& p, const QueryRows& rows, int warp,
                            Softmax& softmax, Accumulator& sums) {
  if (uniform(rows.live_tokens == rows.tokens)) return;
  UNROLL
  for (int half = 0; half < 2; ++half) {
    if (token_of_row(p, lane_row(warp * 16, half)) < rows.live_tokens) continue;
    softmax.reset(half, true);
    UNROLL
    for (int i = 0; i < kOwnColumns / 4; ++i) sums[score_index(half, i)] = 0;
  }
}

template <class Softmax>
DEVICE void store_output(const AttentionParams& p, const Assignment& assignment, Portion portion,
                         u32 slab, Softmax& softmax, Accumulator& sums) {
  const int warp = portion.warp;
  const QueryRows& rows = assignment.item.tile.rows;
  clear_dead_rows(p, rows, warp, softmax, sums);
  auto normaliser = [&](int half) {
    return Normaliser(softmax.total(half), sink_of_row(p, assignment, lane_row(warp * 16, half)));
  };
  const Normaliser normalisers[] = {normaliser(0), normaliser(1)};
  const float factors[] = {normalisers[0].factor * assignment.value_scale,
                           normalisers[1].factor * assignment.value_scale};
  if constexpr (same<Output, e4m3>)
    store_bytes(p, assignment, portion, slab, sums, factors);
  else if constexpr (!same<Output, float>)
    store_pairs<Output>(p, assignment, portion, slab, sums, factors);
  if (!same<Output, float> && !p.lse) return;
  UNROLL
  for (int half = 0; half < 2; ++half) {
    const Row row(p, rows, rows.kv_head, lane_row(warp * 16, half));
    if (!row.exists) continue;
    if constexpr (same<Output, float>)
      store_half<kOwnColumns>(row.output(p) + portion.first_column, sums, half, factors[half]);
    if (lane_index() % 4 == 0) row.store_lse(p, normalisers[half]);
  }
}

DEVICE PartialResults partial_results(const AttentionParams& p, const Assignment& assignment,
                                      Portion portion) {
  return {p, assignment.item.split, portion.first_column,
          kShares ? assignment.first_part : kNoPart};
}

template <class Softmax>
DEVICE void store_partial_result(const AttentionParams& p, const Assignment& assignment,
                                 Portion portion, const Softmax& softmax, const Accumulator& sums) {
  const QueryRows& rows = assignment.item.tile.rows;
  const PartialResults partials = partial_results(p, assignment, portion);
  UNROLL
  for (int half = 0; half < 2; ++half) {
    const int index = lane_row(portion.warp * 16, half);
    const RowTotal total = softmax.total(half);
    const Row row(p, rows, rows.kv_head, index);
    if (!row.exists) continue;
    store_half<kOwnColumns>(partials.output(index, row), sums, half,
                            partials.are_parts() ? 1.0f : assignment.value_scale);
    if (lane_index() % 4 == 0) partials.store_total(index, row, total);
  }
}

// The split-KV merge, once the partial results are stored. Each warp merges `warp_rows` rows. One
// SM reads slowly, so each warp of a tile starts its slices at a different split, and so on a
// different block.
DEVICE void merge_partial_results(const AttentionParams& p, const Assignment& assignment,
                                  Portion portion, int warp_rows, int warps, bool can_wait) {
  const int merger_id = portion.warp + portion.first_column / kOwnColumns * 4;
  PartialResults partials = partial_results(p, assignment, portion);
  partials.first_offerer = merger_id * partials.split.count / warps;
  auto sink_of = [&](int row) { return sink_of_row(p, assignment, row); };
  partials.arrive_and_merge(
      MergingWarp<decltype(sink_of)>{p, assignment.item.tile.rows, portion.warp * warp_rows,
                                     merger_id, sink_of, warp_rows},
      can_wait);
}

}  // namespace sm90
