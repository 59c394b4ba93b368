// A consumer warpgroup: 64 rows of each piece.
//
// A step issues this tile's Q K^T together with the previous tile's P V, and then does its softmax
// while the other warpgroups use the tensor cores. That rhythm carries across pieces: the last P V
// of one goes out with the first Q K^T of the next.
#pragma once
#include "prefill/epilogue.cuh"
#include "prefill/layout.cuh"
#include "prefill/products.cuh"
#include "ptx/wgmma.cuh"

namespace prefill {

using Softmax = OnlineSoftmax<kPrefillKeys, 2>;

constexpr int kFirstTurnBarrier = 8;

// Releasing Q right after its last product takes a test in the main loop, which pays only when the
// next piece has no other buffer.
constexpr bool kReleasesQueriesEarly = kQueryStages == 1;

class Consumer {
  const AttentionParams& p;
  const int warp, group;
  PieceRing pieces, unfinished;
  QueryRing queries;
  KeyRing keys;
  ValueRing values;

  Softmax softmax;
  // Left undefined, these two make ptxas 12.8 and older serialise every wgmma.
  Softmax::Weights weights = {};
  Sums sums = {};
  bool owes = false;      // whether a piece still needs its last P V and its epilogue
  bool has_sums = false;  // whether that P V adds to earlier ones

 public:
  DEVICE Consumer(const AttentionParams& p, int warp) : p(p), warp(warp), group(warp / 4) {}

  DEVICE void run() {
    if (group == kConsumerGroups - 1) pass_turn();
    for (;; pieces.advance()) {
      const Unit& unit = next_piece(pieces).unit;
      const int steps = uniform(unit.steps);
      const bool has_rows = uniform(group * 64 < unit.tokens * p.group_size);
      // A merge needs the registers that the next scores would take.
      if (owes && (!has_rows || owed_piece_is_cut())) settle(steps == 0);
      if (steps == 0) return;
      if (has_rows)
        attend(unit);
      else
        sit_out(steps);
    }
  }

 private:
  DEVICE bool owed_piece_is_cut() const {
    return uniform(assignment_at(unfinished).piece.split.pieces) > 1;
  }

  // Ends owing the last tile's P V.
  DEVICE void attend(const Unit& unit) {
    Softmax::Scores scores;
    int key = top_key(unit);
    const int last_key = unit.first_key;
    queries.wait_full();
    if (owes) {
      multiply(scores, key == last_key);
      finish_whole(p, assignment_at(unfinished), {warp}, output_slab(), softmax, sums);
      unfinished.release();
    } else {
      keys.wait_full();
      wait_turn();
      multiply_keys(scores);
      pass_turn();
      wait_for_products(scores);
      release_keys(key == last_key);
    }
    owes = true, has_sums = false;

    ptx::mbarrier_wait(completion_of(pieces), pieces.lap);
    const LogitScale scale = assignment_at(pieces).scale;
    const Span clear =
        mask(unit).seen_by_all(token_of_row(p, group * 64), token_of_row(p, group * 64 + 63));
    UNROLL
    for (int half = 0; half < 2; ++half)
      softmax.reset(half, token_of_row(p, row_index(warp, half)) < unit.live_tokens);

    auto rescale_sums = [&](int half, float factor) { rescale(half, factor); };
    auto next_scores = [&] {
      key -= kPrefillKeys;
      multiply(scores, key == last_key);
    };
    NO_UNROLL
    for (bool first_tile = true;; first_tile = false) {
      scale.cap(scores[0]);
      softmax.update(
          scores, scale.after_cap, kBatchInvariant, weights, rescale_sums,
          [&] {
            exponentiate_edge(scores, scale.after_cap,
                              {shown_scores(unit, 0, key), shown_scores(unit, 1, key)}, first_tile);
          },
          [&] {
            UNROLL
            for (int half = 0; half < 2; ++half)
              shown_scores(unit, half, key).hide_rest<0, kPrefillKeys>(scores[0], half);
          });

      // The main loop, over the tiles that every row sees whole.
      const int stop =
          uniform(key <= clear.end ? max(clear.begin, last_key) + kPrefillKeys : key + 1);
      NO_UNROLL
      while (key >= stop) {
        next_scores();
        scale.cap(scores[0]);
        softmax.update(scores, scale.after_cap, kBatchInvariant, weights, rescale_sums);
      }
      if (key == last_key) break;
      next_scores();
    }
    if (!kReleasesQueriesEarly) queries.release();
  }

  // This tile's Q K^T, and the P V of the tile before.
  DEVICE void multiply(Softmax::Scores& scores, bool last_tile) {
    // The two tests overlap, where two waits would follow each other.
    if (!(keys.is_full() & values.is_full())) keys.wait_full(), values.wait_full();
    wait_turn();
    multiply_keys(scores);
    multiply_values(has_sums);
    pass_turn();
    wait_for_products(scores);
    release_keys(last_tile);
    values.release();
    has_sums = true;
  }

  // How a warp's rows see a tile that some of them do not see whole.
  struct Edge {
    ShownScores shown[2];
    u32 seen, hidden;  // by any row, and from any, in the bits of `shown`

    DEVICE Edge(ShownScores upper, ShownScores lower)
        : shown{upper, lower},
          seen(__reduce_or_sync(kAllLanes, upper.bits | lower.bits)),
          hidden(__reduce_or_sync(kAllLanes, ~(upper.bits & lower.bits))) {}
  };

  // Goes through the tile in stretches, of which most are either hidden or in full view. On the
  // first tile, the first stretch's maximum is a good enough reference.
  template <int kFirst = 0>
  DEVICE void exponentiate_edge(Softmax::Scores& scores, float scale, const Edge& edge,
                                bool first_tile) {
    constexpr int kEnd = least(kFirst + 32, kPrefillKeys);
    constexpr u32 kStretch = ((1u << (kEnd - kFirst) / 4) - 1) << kFirst / 4;
    if (edge.seen & kStretch) {
      if (edge.hidden & kStretch) {
        UNROLL
        for (int half = 0; half < 2; ++half)
          edge.shown[half].hide_rest<kFirst, kEnd>(scores[0], half);
      }
      if (kFirst == 0 && first_tile) softmax.seed<kEnd>(scores, scale);
      softmax.weigh<kFirst, kEnd>(scores, scale, weights);
    } else {
      UNROLL
      for (int i = kFirst / 4; i < kEnd / 4; ++i) weights[0][i] = 0;
    }
    if constexpr (kEnd < kPrefillKeys) exponentiate_edge<kEnd>(scores, scale, edge, first_tile);
  }

  DEVICE void rescale(int half, float factor) {
    UNROLL
    for (int i = 0; i < kValueSize / 4; ++i) sums[score_index(half, i)] *= factor;
  }

  // Finishes the owed piece on its own.
  DEVICE void settle(bool ends_block) {
    values.wait_full();
    multiply_values(has_sums);
    ptx::wgmma_wait();
    ptx::pin(sums);
    values.release();
    if (owed_piece_is_cut())
      finish_cut(p, assignment_at(unfinished), {warp}, softmax, sums, ends_block);
    else
      finish_whole(p, assignment_at(unfinished), {warp}, output_slab(), softmax, sums);
    unfinished.release();
    owes = false;
    // The old values are never read, but only this shows the compiler that their registers are
    // free.
    UNROLL
    for (float& sum : sums) sum = 0;
    UNROLL
    for (u32& weight : weights[0]) weight = 0;
  }

  // A warpgroup with no rows in this piece only keeps the rings and the turns moving.
  DEVICE void sit_out(int steps) {
    queries.wait_full();
    NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      keys.wait_full();
      wait_turn();
      pass_turn();
      release_keys(step == steps - 1);
      values.wait_full();
      values.release();
    }
    if (!kReleasesQueriesEarly) queries.release();
    unfinished.release();
  }

  DEVICE u32 output_slab() const { return kOutputSlabs + warp * kOutputSlabBytes; }

  DEVICE Mask mask(const Unit& unit) const { return {unit, p.window_left, p.window_right}; }

  DEVICE ShownScores shown_scores(const Unit& unit, int half, int key) const {
    return {mask(unit).visible(token_of_row(p, row_index(warp, half))), key};
  }

  DEVICE void release_keys(bool last) {
    keys.release();
    if (kReleasesQueriesEarly && last) queries.release();
  }

  // Taking turns at the tensor cores keeps the warpgroups out of step with each other.
  DEVICE void wait_turn() const { ptx::barrier_sync(kFirstTurnBarrier + group, 256); }

  DEVICE void pass_turn() const {
    ptx::barrier_arrive(kFirstTurnBarrier + (group + 1) % kConsumerGroups, 256);
  }

  DEVICE void multiply_keys(Softmax::Scores& scores) {
    start_scores<Query, QueryTile, KeyTile>(
        scores[0], queries.data() + group * 64 * QueryTile::kWidth, keys.data());
  }

  DEVICE void multiply_values(bool accumulate) {
    const auto v = ptx::MatrixDescriptor<128, ValueTile::kSlabBytes>::at(values.data());
    ptx::wgmma_fence();
    UNROLL
    for (int key = 0; key < kPrefillKeys; key += 16)
      ptx::Wgmma<kSummedColumns>::transposed<Probability>(sums, weights[0] + key / 4, v + key * 128,
                                                          accumulate || key > 0);
    ptx::wgmma_commit();
  }

  DEVICE void wait_for_products(Softmax::Scores& scores) {
    ptx::wgmma_wait();
    ptx::pin(scores[0]);
    ptx::pin(sums);
  }
};

}  // namespace prefill
