// The QK warpgroup: it readies each tile for wgmma, and turns Q K^T into weights.
#pragma once
#include "kernels/sm90/mla/dequantise.cuh"
#include "kernels/sm90/mma.cuh"
#include "kernels/sm90/slab.cuh"
#include "ptx/wgmma.cuh"

namespace sm90::mla {

class QkWarpgroup {
  const AttentionParams& p;
  const int warp;
  QueryRing queries;
  KeyRing keys;
  ValueRing values;
  WeightRing weight_tiles;

  // With only 64 keys, wgmma is bound by shared memory unless Q comes from registers. Those hold
  // half of a 16-bit row, or all of an FP8 one.
  static constexpr int kHeldQueryBytes = kHeadSize;
  using HeldQueries = u32[kHeldQueryBytes / 8];

 public:
  DEVICE QkWarpgroup(const AttentionParams& p, int warp) : p(p), warp(warp) {}

  DEVICE void run() {
    for (WorkRing ring;; ring.release()) {
      if (uniform(ring.wait_for_tile().keys.steps) == 0) return;
      ready_queries();
      ring.wait_for_factors();
      attend(ring.assignment());
    }
  }

 private:
  DEVICE int row(int half) const { return lane_row(warp * 16, half); }

  DEVICE void attend(const Assignment& assignment) {
    const WorkTile& work = assignment.item.tile;
    const LogitScale<> scale = assignment.scale;
    const bool has_row_scales = assignment.has_row_scales();
    const Mask mask(p, work);
    const Span valid = work.keys.valid;
    const Span unmasked = mask.seen_by_all(0, work.rows.tokens - 1);
    const int top_key = uniform(work.keys.top(kPrefillKeys)), lowest_key = uniform(work.keys.first);
    HeldQueries held;
    hold_queries(held);
    Softmax softmax;
    UNROLL
    for (int half = 0; half < 2; ++half)
      softmax.reset(half, token_of_row(p, row(half)) < work.rows.live_tokens);

    NO_UNROLL
    for (int key = top_key; key >= lowest_key; key -= kPrefillKeys) {
      Softmax::Scores scores;
      Softmax::Weights weights;
      ready_tile(keys, valid, key);
      const u64 present = kIndexed ? present_keys(keys) : 0;
      mma_qk(held, scores);
      kLatent && !kFp8Products ? keys.advance() : keys.release();
      if (key == lowest_key) queries.release();

      if (has_row_scales) assignment.apply_row_scales(p, warp * 16, scores);
      scale.cap(scores);
      if (kIndexed && uniform(~present != 0)) hide_absent(present, scores);
      if (!kIndexed && uniform(!unmasked.covers(key, kPrefillKeys)))
        apply_mask<2>(p, mask, warp * 16, key, scores);
      float rescale[] = {1.0f, 1.0f};
      softmax.update(scores, scale.after_cap, key == top_key || kBatchInvariant, weights,
                     [&](int half, float factor) { rescale[half] = factor; });
      if (!kLatent) ready_tile(values, valid, key), values.advance();
      send_to_pv(weights, rescale, softmax, key == lowest_key);
    }
  }

  DEVICE void ready_queries() const {
    queries.wait_full();
    if constexpr (Format<Query>::kQuantised && !kFp8Products) {
      NO_UNROLL
      for (int slab = warp; slab < OperandTile::kSlabs; slab += 4) {
        const u32 box = queries.data() + slab * OperandTile::kSlabBytes;
        dequantise_boxes<Query, kRows, 1>(box, box, no_scale);
      }
      publish_to_wgmma();
    }
  }

  template <class TileRing>
  DEVICE void ready_tile(const TileRing& tiles, Span valid, int key) const {
    constexpr bool kDequantises = CacheFormat::kQuantised;
    const bool has_dead_slots =
        !kIndexed && same<TileRing, ValueRing> && uniform(!valid.covers(key, kPrefillKeys));
    tiles.wait_full();
    if (kFp8Products) return;
    if constexpr (kDequantises) {
      dequantise_run<Cache>(tiles.data() + warp * kRunKeys * OperandTile::kWidth);
      if (has_dead_slots) ptx::barrier_sync(kQkBarrier, 128);
    }
    if (has_dead_slots) zero_dead_values<32>(tiles.data(), key, valid, warp * 8);
    // The gatherer does not wait for its cp.async, so the proxy fence for those falls to this side.
    if (kDequantises || has_dead_slots)
      publish_to_wgmma();
    else if (kIndexed)
      ptx::fence_async_proxy();
  }

  DEVICE static void publish_to_wgmma() {
    ptx::fence_async_proxy();
    ptx::barrier_sync(kQkBarrier, 128);
  }

  DEVICE void hold_queries(HeldQueries& held) const {
    const int row = warp * 16 + lane_index() % 16;
    UNROLL
    for (int byte = 0; byte < kHeldQueryBytes; byte += 32) {
      const uint4 four = ptx::load_matrices(
          queries.data() + byte / KeyTile::kWidth * KeyTile::kSlabBytes +
          (KeyTile::chunk_offset(row, lane_index() / 16) ^ byte % KeyTile::kWidth));
      u32* const to = held + byte / 8;
      to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
    }
  }

  DEVICE void mma_qk(const HeldQueries& held, Softmax::Scores& scores) const {
    issue_dot_products<KeyOperand, kHeadSize, kPrefillKeys, KeyTile, KeyTile, kHeldQueryBytes>(
        scores[0], queries.data(), keys.data(), held);
    ptx::wgmma_wait();
    ptx::pin(scores[0]);
  }

  DEVICE void send_to_pv(const Softmax::Weights& weights, const float (&rescale)[2],
                         const Softmax& softmax, bool last) {
    weight_tiles.wait_empty();
    UNROLL
    for (int key = 0; key < kPrefillKeys; key += 16) {
      const u32* const w = weights[0] + key / 4;
      stage_columns(weight_tiles.data() + warp * 16 * WeightTile::kWidth, key,
                    {w[0], w[1], w[2], w[3]});
    }
    UNROLL
    for (int half = 0; half < 2; ++half) {
      if (lane_index() % 4 == 0) row_statistics().rescale[row(half)] = rescale[half];
      if (!last) continue;
      const RowTotal total = softmax.total(half);
      if (lane_index() % 4 == 0) row_statistics().totals[row(half)] = total;
    }
    ptx::fence_async_proxy();
    weight_tiles.publish();
  }
};

}  // namespace sm90::mla
