// The QK warpgroup: it readies each tile for wgmma, and turns Q K^T into weights.
#pragma once
#include "kernels/sm90/mla/layout.cuh"
#include "kernels/sm90/mma.cuh"
#include "ptx/wgmma.cuh"

namespace sm90::mla {

// One warp dequantises `kBoxes` boxes, a slab apart. Each lies at the start of the space it fills.
// `scale_of(box, i)` is the scale of the lane's i-th row, if it has one.
template <class From, int kBoxRows, int kBoxes, class ScaleOf>
DEVICE void dequantise_boxes(u32 first, ScaleOf scale_of) {
  using Box = Tile<e4m3, kBoxRows, 64>;
  const int row = lane_index() % 8, chunk = lane_index() / 8;
  uint4 loaded[kBoxes][kBoxRows / 8];
  UNROLL
  for (int box = 0; box < kBoxes; ++box) {
    UNROLL
    for (int i = 0; i < kBoxRows / 8; ++i)
      loaded[box][i] = ptx::shared_at<uint4>(first + Box::chunk_offset(row, chunk) +
                                             box * OperandTile::kSlabBytes + i * 8 * Box::kWidth);
  }
  __syncwarp();
  UNROLL
  for (int box = 0; box < kBoxes; ++box) {
    UNROLL
    for (int i = 0; i < kBoxRows / 8; ++i) {
      const u32 even = first + OperandTile::chunk_offset(row, 2 * chunk);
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
    for (int half = 0; half < 2; ++half)
      dequantise_boxes<From, kRunKeys, 4>(
          run + 4 * half * OperandTile::kSlabBytes, [&](int box, int i) {
            const float4 own = scales[i];
            return half ? (box < 2 ? own.z : own.w) : (box < 2 ? own.x : own.y);
          });
  } else {
    constexpr int kBoxes = OperandTile::kSlabs % 3 ? 4 : 3;
    NO_UNROLL
    for (int slab = 0; slab < OperandTile::kSlabs; slab += kBoxes)
      dequantise_boxes<From, kRunKeys, kBoxes>(run + slab * OperandTile::kSlabBytes, no_scale);
  }
}

class QkWarpgroup {
  const AttentionParams& p;
  const int warp;
  QueryRing queries;
  KeyRing keys;
  ValueRing values;
  WeightRing weight_tiles;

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
      mma_qk(scores);
      kLatent ? keys.advance() : keys.release();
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
    if constexpr (Format<Query>::kQuantised) {
      NO_UNROLL
      for (int slab = warp; slab < OperandTile::kSlabs; slab += 4)
        dequantise_boxes<Query, kRows, 1>(queries.data() + slab * OperandTile::kSlabBytes,
                                          no_scale);
      publish_to_wgmma();
    }
  }

  template <class TileRing>
  DEVICE void ready_tile(const TileRing& tiles, Span valid, int key) const {
    constexpr bool kDequantises = CacheFormat::kQuantised;
    const bool has_dead_slots =
        !kIndexed && same<TileRing, ValueRing> && uniform(!valid.covers(key, kPrefillKeys));
    tiles.wait_full();
    if constexpr (kDequantises) {
      dequantise_run<Cache>(tiles.data() + warp * kRunKeys * OperandTile::kWidth);
      if (has_dead_slots) ptx::barrier_sync(kQkBarrier, 128);
    }
    if (has_dead_slots) zero_dead_values<32>(tiles.data(), key, valid, warp * 8);
    if (kDequantises || has_dead_slots) publish_to_wgmma();
  }

  DEVICE static void publish_to_wgmma() {
    ptx::fence_async_proxy();
    ptx::barrier_sync(kQkBarrier, 128);
  }

  DEVICE void mma_qk(Softmax::Scores& scores) const {
    issue_qk<Operand, OperandTile, OperandTile>(scores[0], queries.data(), keys.data());
    ptx::wgmma_wait();
    ptx::pin(scores[0]);
  }

  DEVICE void send_to_pv(const Softmax::Weights& weights, const float (&rescale)[2],
                         const Softmax& softmax, bool last) {
    weight_tiles.wait_empty();
    const auto& w = weights[0];
    WeightTile& tile = ptx::shared_at<WeightTile>(weight_tiles.data());
    UNROLL
    for (int i = 0; i < kPrefillKeys / 4; i += 4)
      tile.words[i / 4][warp * 32 + lane_index()] = {w[i], w[i + 1], w[i + 2], w[i + 3]};
    UNROLL
    for (int half = 0; half < 2; ++half) {
      if (lane_index() % 4 == 0) row_statistics().rescale[row(half)] = rescale[half];
      if (!last) continue;
      const RowTotal total = softmax.total(half);
      if (lane_index() % 4 == 0) row_statistics().totals[row(half)] = total;
    }
    weight_tiles.publish();
  }
};

}  // namespace sm90::mla
