// A consumer warpgroup: 64 rows of each work item.
//
// A step issues this tile's Q K^T together with the previous tile's P V, and then does its softmax
// while the other warpgroups use the tensor cores. The pipeline does not drain between items: the
// last P V of one goes out with the first Q K^T of the next.
#pragma once
#include "kernels/sm90/mma.cuh"
#include "kernels/sm90/prefill/edge.cuh"
#include "kernels/sm90/prefill/layout.cuh"
#include "pipeline/barriers.cuh"

namespace sm90::prefill {

// Releasing Q right after its last product takes a test in the main loop, which pays only when the
// next item has no other buffer.
constexpr bool kReleasesQueriesEarly = kQueryStages == 1;

// `attend_with_maximum` returns to the main loop after this many tiles without a rescale.
constexpr int kStableTiles = 8;

// Walks a work tile's keys from the last tile to the first. The tile on the diagonal needs a mask
// and the first to be visited needs a maximum, so this order pays for both at once.
struct KeyTiles {
  int key, lowest;

  DEVICE explicit KeyTiles(const KeyRange& keys)
      : key(keys.top(kPrefillKeys)), lowest(keys.first) {}

  DEVICE bool is_last() const { return key == lowest; }
  DEVICE void advance() { key -= kPrefillKeys; }

  // The tile after this one lies inside `unmasked` for as long as `key` is at least the result.
  DEVICE int interior_limit(Span unmasked) const {
    return uniform(key <= unmasked.end ? max(unmasked.begin, lowest) + kPrefillKeys : key + 1);
  }
};

class Consumer {
  const AttentionParams& p;
  const int warp, warpgroup;
  const PingPong<kConsumerWarpgroups> ping_pong;
  WorkRing current, pending;  // The second stays on an item until its epilogue is done.
  QueryRing queries;
  KeyRing keys;
  ValueRing values;

  Softmax softmax;
  // Left undefined, these two make ptxas 12.8 and older serialise every wgmma.
  Softmax::Weights weights = {};
  Accumulator output = {};
  bool has_pending = false;  // whether an item still needs its last P V and its epilogue
  // Whether the next P V adds to `output`, or starts it. A bool would lengthen the main loop.
  int accumulates = false;

 public:
  DEVICE Consumer(const AttentionParams& p, int warp)
      : p(p), warp(warp), warpgroup(warp / 4), ping_pong{warpgroup} {}

  DEVICE void run() {
    ping_pong.start();
    for (;; current.advance()) {
      const WorkTile& work = current.wait_for_tile();
      const int steps = uniform(work.keys.steps);
      const bool has_rows = uniform(warpgroup * 64 < work.rows.tokens * p.group_size);
      // A merge needs the registers that the next scores would take.
      if (has_pending && (!has_rows || pending.assignment().is_partial())) drain(steps == 0);
      if (steps == 0) return;
      if (has_rows)
        attend(work);
      else
        skip_item(steps);
    }
  }

 private:
  DEVICE auto rescaler() {
    return [this](int half, float factor) {
      UNROLL
      for (int i = 0; i < kValueSize / 4; ++i) output[score_index(half, i)] *= factor;
    };
  }

  // Runs an item but for its last P V and its epilogue, which stay pending.
  DEVICE void attend(const WorkTile& work) {
    Softmax::Scores scores;
    KeyTiles tile(work.keys);
    start_item(tile, scores);

    current.wait_for_factors();
    const LogitScale<> scale = current.assignment().scale;
    Span unmasked = Mask(p, work).seen_by_all(token_of_row(p, warpgroup * 64),
                                              token_of_row(p, warpgroup * 64 + 63));
    // Only edge tiles apply a scale for each row.
    if (current.assignment().has_row_scales()) unmasked.end = -1;
    UNROLL
    for (int half = 0; half < 2; ++half)
      softmax.reset(half, token_of_row(p, lane_row(warp * 16, half)) < work.rows.live_tokens);

    NO_UNROLL
    for (bool first = true;; first = false) {
      if (current.assignment().has_row_scales())
        current.assignment().apply_row_scales(p, warp * 16, scores);
      update_softmax_on_edge(work, tile, unmasked, scale, first, scores);
      // Which tile is a row's first depends on the batch, so batch invariance treats all as edges.
      if (!kBatchInvariant) attend_interior(tile, tile.interior_limit(unmasked), scale, scores);
      if (tile.is_last()) break;
      tile.advance();
      mma_qk_and_previous_pv(tile, scores);
    }
    if (!kReleasesQueriesEarly) queries.release();
  }

  // The main loop, over the tiles that every row sees whole. The retry stands outside the inner
  // loop, which is then one straight run of instructions. With two exits it would copy the weights.
  DEVICE void attend_interior(KeyTiles& tile, int limit, const LogitScale<>& scale,
                              Softmax::Scores& scores) {
    NO_UNROLL
    for (bool fits; tile.key >= limit;) {
      NO_UNROLL
      do {
        tile.advance();
        mma_qk_and_previous_pv(tile, scores);
        scale.cap(scores);
        fits = softmax.try_tile([&] { softmax.weigh(scores, scale.after_cap, weights); });
        if (fits) softmax.keep_tile();
      } while (fits & (tile.key >= limit));
      if (fits) return;
      attend_with_maximum(tile, limit, scale, scores);
    }
  }

  // The interior after a failed try. That costs far more than the search for a maximum, and sharp
  // logits would fail again. So a warp searches on every tile until its references are stable. The
  // search needs only the scores, so it runs while P V does.
  DEVICE void attend_with_maximum(KeyTiles& tile, int limit, const LogitScale<>& scale,
                                  Softmax::Scores& scores) {
    softmax.raise_by_maximum(scores, scale.after_cap, rescaler());
    NO_UNROLL
    for (int stable_tiles = 0;;) {
      softmax.weigh_again(scores, scale.after_cap, weights);
      softmax.keep_tile();
      if (stable_tiles == kStableTiles || tile.key < limit) return;
      tile.advance();
      issue_qk_and_previous_pv(scores);
      ptx::wgmma_wait<1>();
      ptx::pin(scores[0]);
      release_keys(tile.is_last());
      scale.cap(scores);
      float factors[2];
      auto note = [&](int half, float factor) { factors[half] = factor; };
      // Each branch waits for itself, since ptxas would move a common wait ahead of the search.
      if (softmax.raise_by_maximum(scores, scale.after_cap, note)) {
        wait_for_pv();
        UNROLL
        for (int half = 0; half < 2; ++half) rescaler()(half, factors[half]);
        stable_tiles = 0;
      } else {
        wait_for_pv();
        ++stable_tiles;
      }
    }
  }

  // The item's first Q K^T, beside the end of the pending item if there is one.
  DEVICE void start_item(KeyTiles tile, Softmax::Scores& scores) {
    queries.wait_full();
    rotate_own_queries();
    if (has_pending) {
      mma_qk_and_previous_pv(tile, scores);
      rotate_output_back();
      store_output(p, pending.assignment(), {warp}, output_slab(), softmax, output);
      pending.release();
    } else {
      keys.wait_full();
      ping_pong.wait();
      issue_qk(scores);
      ping_pong.pass();
      wait_for_products(scores);
      release_keys(tile.is_last());
    }
    has_pending = true, accumulates = false;
  }

  DEVICE void issue_qk_and_previous_pv(Softmax::Scores& scores) {
    // Two tests overlap their latencies, where two waits would run one after the other.
    if (!(keys.is_full() & values.is_full())) keys.wait_full(), values.wait_full();
    ping_pong.wait();
    issue_qk(scores);
    issue_pv();
    ping_pong.pass();
    accumulates = true;
  }

  DEVICE void mma_qk_and_previous_pv(KeyTiles tile, Softmax::Scores& scores) {
    issue_qk_and_previous_pv(scores);
    wait_for_products(scores);
    release_keys(tile.is_last());
    values.release();
  }

  DEVICE void update_softmax_on_edge(const WorkTile& work, KeyTiles tile, Span unmasked,
                                     const LogitScale<>& scale, bool first,
                                     Softmax::Scores& scores) {
    scale.cap(scores);
    softmax.update(
        scores, scale.after_cap, kBatchInvariant, weights, rescaler(),
        [&] {
          EdgeTile(p, Mask(p, work), warp * 16, tile.key)
              .weigh(softmax, scores, scale.after_cap, first, weights);
        },
        [&] {
          if (kBatchInvariant && uniform(unmasked.covers(tile.key, kPrefillKeys))) return;
          apply_mask<2>(p, Mask(p, work), warp * 16, tile.key, scores);
        });
  }

  // Finishes the pending item on its own.
  DEVICE void drain(bool ends_block) {
    values.wait_full();
    issue_pv();
    wait_for_pv();
    rotate_output_back();
    if (pending.assignment().is_partial()) {
      store_partial_result(p, pending.assignment(), {warp}, softmax, output);
      merge_partial_results(p, pending.assignment(), {warp}, 16, kConsumerWarps, ends_block);
    } else {
      store_output(p, pending.assignment(), {warp}, output_slab(), softmax, output);
    }
    pending.release();
    has_pending = false;
    // The old values are never read, but only this shows the compiler that their registers are
    // free.
    UNROLL
    for (float& sum : output) sum = 0;
    UNROLL
    for (u32& weight : weights[0]) weight = 0;
  }

  // A warpgroup with no rows in this item only keeps the rings and the ping-pong moving.
  DEVICE void skip_item(int steps) {
    queries.wait_full();
    NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      keys.wait_full();
      ping_pong.wait();
      ping_pong.pass();
      release_keys(step == steps - 1);
      values.wait_full();
      values.release();
    }
    if (!kReleasesQueriesEarly) queries.release();
    pending.release();
  }

  // Each warp rotates its own rows in place. The ping-pong barrier then syncs the warpgroup before
  // wgmma reads them.
  DEVICE void rotate_own_queries() const {
    if constexpr (CacheFormat::kRotated) {
      rotate_queries<ValueOperand, kHeadSize, 16>([&](int row, int chunk) {
        return queries.data() + QueryTile::chunk_offset(warp * 16 + row, chunk);
      });
      ptx::fence_async_proxy();
    }
  }

  DEVICE void rotate_output_back() {
    if constexpr (ValueFormat::kRotated) {
      using Quads = Rotation<kValueSize, 2, 4>;
      UNROLL
      for (int half = 0; half < 2; ++half) {
        Quads::Values row;
        UNROLL
        for (int i = 0; i < Quads::kCount; ++i) row[i] = output[score_index(half, i)];
        Quads::back(row);
        UNROLL
        for (int i = 0; i < Quads::kCount; ++i) output[score_index(half, i)] = row[i];
      }
    }
  }

  DEVICE u32 output_slab() const { return kOutputSlabs + warp * kOutputSlabBytes; }

  DEVICE void release_keys(bool last) {
    keys.release();
    if (kReleasesQueriesEarly && last) queries.release();
  }

  DEVICE void issue_qk(Softmax::Scores& scores) {
    issue_dot_products<Query, kHeadSize, kPrefillKeys, QueryTile, KeyTile>(
        scores[0], queries.data() + warpgroup * 64 * QueryTile::kWidth, keys.data());
  }

  DEVICE void issue_pv() {
    const auto v = ptx::MatrixDescriptor<128, ValueTile::kSlabBytes>::at(values.data());
    ptx::wgmma_fence();
    UNROLL
    for (int key = 0; key < kPrefillKeys; key += 16)
      ptx::Wgmma<kAccumulatorColumns>::transposed<ValueOperand>(
          output, weights[0] + key / 4, v + key * 128, accumulates || key > 0);
    ptx::wgmma_commit();
  }

  DEVICE void wait_for_pv() {
    ptx::wgmma_wait();
    ptx::pin(output);
    values.release();
  }

  DEVICE void wait_for_products(Softmax::Scores& scores) {
    ptx::wgmma_wait();
    ptx::pin(scores[0]);
    ptx::pin(output);
  }
};

}  // namespace sm90::prefill
