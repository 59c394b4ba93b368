// The warpgroup that readies each tile, and turns it into weights.
#pragma once
#include "prefill/epilogue.cuh"
#include "prefill/products.cuh"
#include "ptx/wgmma.cuh"
#include "wide/layout.cuh"

namespace wide {

// One warp widens `kBoxes` boxes of FP8, a slab apart. Each lies at the start of its own room.
template <int kBoxRows, int kBoxes>
DEVICE void widen_boxes(u32 first) {
  using Narrow = Tile<e4m3, kBoxRows, 64>;
  const int row = lane_index() % 8, chunk = lane_index() / 8;
  uint4 loaded[kBoxes][kBoxRows / 8];
  UNROLL
  for (int box = 0; box < kBoxes; ++box) {
    UNROLL
    for (int i = 0; i < kBoxRows / 8; ++i)
      loaded[box][i] = ptx::shared_at<uint4>(first + Narrow::chunk_offset(row, chunk) +
                                             box * WideTile::kSlabBytes + i * 8 * Narrow::kWidth);
  }
  __syncwarp();
  UNROLL
  for (int box = 0; box < kBoxes; ++box) {
    UNROLL
    for (int i = 0; i < kBoxRows / 8; ++i)
      prefill::store_widened<Operand>(first + WideTile::chunk_offset(row, 2 * chunk),
                                      box * WideTile::kSlabBytes + i * 8 * WideTile::kWidth,
                                      loaded[box][i]);
  }
}

class Scorer {
  const AttentionParams& p;
  const int warp;
  QueryRing queries;
  KeyRing keys;
  ValueRing values;
  WeightRing weight_tiles;

 public:
  DEVICE Scorer(const AttentionParams& p, int warp) : p(p), warp(warp) {}

  DEVICE void run() {
    for (PieceRing pieces;; pieces.release()) {
      const Unit& unit = prefill::next_piece(pieces).unit;
      if (uniform(unit.steps) == 0) return;
      ready_queries();
      ptx::mbarrier_wait(prefill::completion_of(pieces), pieces.lap);
      score(unit, prefill::assignment_at(pieces).scale);
    }
  }

 private:
  DEVICE int row(int half) const { return prefill::row_index(warp, half); }

  DEVICE void score(const Unit& unit, const LogitScale scale) {
    const Mask mask(unit, p.window_left, p.window_right);
    const Span clear = mask.seen_by_all(0, unit.tokens - 1);
    const int first_key = uniform(prefill::top_key(unit)), last_key = uniform(unit.first_key);
    Softmax softmax;
    UNROLL
    for (int half = 0; half < 2; ++half)
      softmax.reset(half, token_of_row(p, row(half)) < unit.live_tokens);

    NO_UNROLL
    for (int key = first_key; key >= last_key; key -= kPrefillKeys) {
      Softmax::Scores scores;
      Softmax::Weights weights;
      ready_tile(keys, mask.keys, key);
      multiply(scores);
      kLatent ? keys.advance() : keys.release();
      if (key == last_key) queries.release();

      scale.cap(scores[0]);
      if (uniform(!clear.covers(key, kPrefillKeys))) {
        UNROLL
        for (int half = 0; half < 2; ++half)
          ShownScores(mask.visible(token_of_row(p, row(half))), key)
              .hide_rest<0, kPrefillKeys>(scores[0], half);
      }
      float shrink[] = {1.0f, 1.0f};
      softmax.update(scores, scale.after_cap, key == first_key || kBatchInvariant, weights,
                     [&](int half, float factor) { shrink[half] = factor; });
      if (!kLatent) ready_tile(values, mask.keys, key), values.advance();
      pass_on(weights, shrink, softmax, key == last_key);
    }
  }

  DEVICE void ready_queries() const {
    queries.wait_full();
    if constexpr (same<Query, e4m3>) {
      NO_UNROLL
      for (int slab = warp; slab < WideTile::kSlabs; slab += 4)
        widen_boxes<kRows, 1>(queries.data() + slab * WideTile::kSlabBytes);
      show_to_products();
    }
  }

  template <class TileRing>
  DEVICE void ready_tile(const TileRing& tiles, Span live, int key) const {
    constexpr bool kWidens = same<Cache, e4m3>;
    const bool ragged = same<TileRing, ValueRing> && uniform(!live.covers(key, kPrefillKeys));
    tiles.wait_full();
    if constexpr (kWidens) {
      constexpr int kBoxes = WideTile::kSlabs % 3 ? 4 : 3;
      const u32 own_group = tiles.data() + warp * kGroupKeys * WideTile::kWidth;
      NO_UNROLL
      for (int slab = 0; slab < WideTile::kSlabs; slab += kBoxes)
        widen_boxes<kGroupKeys, kBoxes>(own_group + slab * WideTile::kSlabBytes);
      if (ragged) ptx::barrier_sync(kScorerBarrier, 128);
    }
    if (ragged) prefill::zero_dead_values<32>(tiles.data(), key, live, warp * 8);
    if (kWidens || ragged) show_to_products();
  }

  DEVICE static void show_to_products() {
    ptx::fence_async_proxy();
    ptx::barrier_sync(kScorerBarrier, 128);
  }

  DEVICE void multiply(Softmax::Scores& scores) const {
    prefill::start_scores<Operand, WideTile, WideTile>(scores[0], queries.data(), keys.data());
    ptx::wgmma_wait();
    ptx::pin(scores[0]);
  }

  DEVICE void pass_on(const Softmax::Weights& weights, const float (&shrink)[2],
                      const Softmax& softmax, bool last) {
    weight_tiles.wait_empty();
    const auto& w = weights[0];
    Weights& tile = ptx::shared_at<Weights>(weight_tiles.data());
    UNROLL
    for (int i = 0; i < kPrefillKeys / 4; i += 4)
      tile.words[i / 4][warp * 32 + lane_index()] = {w[i], w[i + 1], w[i + 2], w[i + 3]};
    UNROLL
    for (int half = 0; half < 2; ++half) {
      if (lane_index() % 4 == 0) row_notes().shrink[row(half)] = shrink[half];
      if (!last) continue;
      const RowTotal total = softmax.total(half);
      if (lane_index() % 4 == 0) row_notes().totals[row(half)] = total;
    }
    weight_tiles.publish();
  }
};

}  // namespace wide
