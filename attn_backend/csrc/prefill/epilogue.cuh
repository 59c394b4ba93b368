// Stores one consumer warp's sixteen rows. It needs no other warp.
#pragma once
#include "common/merge.cuh"
#include "prefill/layout.cuh"

namespace prefill {

using Softmax = OnlineSoftmax<kPrefillKeys, 2, kPolynomialPeriod>;
using Sums = float[kHeadSize / 2];  // laid out like scores

DEVICE int row_index(int warp, int half) { return warp * 16 + half * 8 + lane_index() / 4; }

DEVICE void store_floats(const Row& row, float* to, const Sums& sums, int half, float factor) {
  UNROLL for (int i = 0; i < kHeadSize / 4; i += 2) {
    const float2 pair = {sums[score_index(half, i)] * factor, sums[score_index(half, i + 1)] * factor};
    reinterpret_cast<float2*>(to)[i * 2 + lane_index() % 4] = row.live ? pair : float2{};
  }
}

// Passes 64 columns at a time through shared memory, so that eight lanes store one whole line.
template <class T>
DEVICE void store_halves(const AttentionParams& p, const Unit& unit, int warp, const Sums& sums, const float (&factors)[2]) {
  using Slab = Tile<T, 16>;
  const u32 slab = kOutputSlabs + warp * kOutputSlabBytes;
  const int lane = lane_index();
  UNROLL for (int first = 0; first < kHeadSize; first += 64) {
    UNROLL for (int column = 0; column < 64; column += 16) {
      const float* s = sums + (first + column) / 2;
      auto pair = [&](int i) { return ptx::pack<T>(s[2 * i] * factors[i % 2], s[2 * i + 1] * factors[i % 2]); };
      ptx::store_matrices((slab + Slab::chunk_offset(lane % 16, lane / 16)) ^ column * 2, {pair(0), pair(1), pair(2), pair(3)});
    }
    __syncwarp();
    UNROLL for (int r = 0; r < 16; r += 4) {
      const Row row(p, unit, unit.kv_head, warp * 16 + r + lane / 8);
      const uint4 chunk = ptx::shared_at<uint4>(slab + Slab::chunk_offset(r + lane / 8, lane % 8));
      if (row.exists) reinterpret_cast<uint4*>(row.output(p) + first)[lane % 8] = row.live ? chunk : uint4{};
    }
    __syncwarp();
  }
}

DEVICE void finish_whole(const AttentionParams& p, const Unit unit, int warp, const Softmax& softmax, const Sums& sums) {
  const float descale = value_scale(p, unit.request, unit.kv_head);
  float factors[2];
  UNROLL for (int half = 0; half < 2; ++half) {
    const Row row(p, unit, unit.kv_head, row_index(warp, half));
    const Normaliser normaliser = row.normaliser(softmax.total(half), sink_logit(p, row.head));
    factors[half] = normaliser.factor * descale;
    if (row.exists && lane_index() % 4 == 0) row.store_lse(p, normaliser);
    if constexpr (same<Output, float>) {
      if (row.exists) store_floats(row, reinterpret_cast<float*>(row.output(p)), sums, half, factors[half]);
    }
  }
  if constexpr (!same<Output, float>) store_halves<Output>(p, unit, warp, sums, factors);
}

DEVICE void finish_cut(const AttentionParams& p, const Piece& piece, int warp, const Softmax& softmax, const Sums& sums) {
  const Unit& unit = piece.unit;
  const Partials partials{p, piece.split};
  UNROLL for (int half = 0; half < 2; ++half) {
    const int index = row_index(warp, half);
    const Row row(p, unit, unit.kv_head, index);
    const Normaliser normaliser = row.normaliser(softmax.total(half), -infinity());
    if (!row.exists) continue;
    store_floats(row, partials.values(partials.own_piece(), index), sums, half, normaliser.factor);
    if (lane_index() % 4 == 0) *partials.lse(partials.own_piece(), index) = normaliser.lse;
  }
  __syncwarp();
  const bool last = lane_index() == 0 && partials.arrive_is_last(warp);
  __syncwarp();
  if (!__any_sync(kAllLanes, last)) return;

  constexpr int kRowThreads = 8;
  NO_UNROLL for (int index = warp * 16 + lane_index() / kRowThreads; index < warp * 16 + 16; index += 32 / kRowThreads) {
    const Row row(p, unit, unit.kv_head, index);
    partials.merge<kRowThreads>(row, index, lane_index() % kRowThreads, sink_logit(p, row.head),
                                value_scale(p, unit.request, unit.kv_head));
  }
  __syncwarp();
}

}  // namespace prefill
