// A consumer warpgroup: 64 rows of each piece.
//
// A step issues this tile's Q K^T together with the previous tile's P V, and then does its softmax
// while the other warpgroups use the tensor cores. That rhythm carries across pieces: the last P V
// of one goes out with the first Q K^T of the next.
#pragma once
#include "prefill/epilogue.cuh"

namespace prefill {

constexpr int kFirstTurnBarrier = 8;

class Consumer {
  const AttentionParams& p;
  const int warp, group;
  PieceRing pieces, unfinished;
  QueryRing queries;
  KeyRing keys;
  ValueRing values;

  Softmax softmax;
  Softmax::Probabilities weights;
  Sums sums;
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
      if (owes && (!has_rows || owed_piece_is_cut())) settle();
      if (steps == 0) return;
      if (has_rows) attend(unit, steps);
      else sit_out(steps);
    }
  }

 private:
  DEVICE bool owed_piece_is_cut() const { return uniform(assignment_at(unfinished).piece.split.pieces) > 1; }

  // Ends owing the last tile's P V.
  DEVICE void attend(const Unit& unit, int steps) {
    
    Softmax::Scores scores;
    queries.wait_full();
    keys.wait_full();
    if (owes) {
      values.wait_full();
      wait_turn();
      multiply_keys(scores);
      multiply_values(has_sums);
      pass_turn();
      wait_for_products(scores);
      release_keys(steps == 1);
      values.release();
      finish_whole(p, assignment_at(unfinished), warp, softmax, sums);
      unfinished.release();
    } else {
      wait_turn();
      multiply_keys(scores);
      pass_turn();
      wait_for_products(scores);
      release_keys(steps == 1);
    }

    ptx::mbarrier_wait(completion_of(pieces), pieces.lap);
    const LogitScale scale = assignment_at(pieces).scale;
    const Span clear = mask(unit).seen_by_all(token_of_row(p, warp * 16), token_of_row(p, warp * 16 + 15));
    int key = top_key(unit);
    auto make_logits = [&] {
      scale.cap(scores);
      if (clear.covers(key, kPrefillKeys)) return;
      UNROLL for (int half = 0; half < 2; ++half)
        hide(scores, half, mask(unit).visible(token_of_row(p, row_index(warp, half))), key);
    };

    UNROLL for (int half = 0; half < 2; ++half) softmax.reset(half, token_of_row(p, row_index(warp, half)) < unit.live_tokens);
    make_logits();
    softmax.update_exactly(scores, scale.after_cap, weights, [](int, float) {});

    NO_UNROLL for (int step = 1; step < steps; ++step) {
      keys.wait_full();
      values.wait_full();
      wait_turn();
      multiply_keys(scores);
      multiply_values(step > 1);
      pass_turn();
      key -= kPrefillKeys;
      wait_for_products(scores);
      release_keys(step == steps - 1);
      values.release();

      make_logits();
      softmax.update(scores, scale.after_cap, weights, [&](int half, float factor) {
        UNROLL for (int i = 0; i < kHeadSize / 4; ++i) sums[score_index(half, i)] *= factor;
      });
    }
    owes = true, has_sums = steps > 1;
  }

  // Finishes the owed piece on its own.
  DEVICE void settle() {
    values.wait_full();
    multiply_values(has_sums);
    ptx::wgmma_wait();
    ptx::pin(sums);
    values.release();
    if (owed_piece_is_cut()) finish_cut(p, assignment_at(unfinished), warp, softmax, sums);
    else finish_whole(p, assignment_at(unfinished), warp, softmax, sums);
    unfinished.release();
    owes = false;
    // Nothing reads these again, but only so does the compiler see that the merge may use them.
    UNROLL for (float& sum : sums) sum = 0;
    UNROLL for (u32& weight : weights) weight = 0;
  }

  // A warpgroup with no rows in this piece only keeps the rings and the turns moving.
  DEVICE void sit_out(int steps) {
    queries.wait_full();
    NO_UNROLL for (int step = 0; step < steps; ++step) {
      keys.wait_full();
      wait_turn();
      pass_turn();
      release_keys(step == steps - 1);
      values.wait_full();
      values.release();
    }
    unfinished.release();
  }

  DEVICE Mask mask(const Unit& unit) const { return {unit, p.window_left, p.window_right}; }

  DEVICE void release_keys(bool last) {
    keys.release();
    if (last) queries.release();
  }

  // Taking turns at the tensor cores keeps the warpgroups out of step with each other.
  DEVICE void wait_turn() const {
    if constexpr (kTakeTurns) ptx::barrier_sync(kFirstTurnBarrier + group, 256);
  }

  DEVICE void pass_turn() const {
    if constexpr (kTakeTurns) ptx::barrier_arrive(kFirstTurnBarrier + (group + 1) % kConsumerGroups, 256);
  }

  DEVICE void multiply_keys(Softmax::Scores& scores) {
    using Descriptor = ptx::MatrixDescriptor<KeyTile::kWidth>;
    const auto q = Descriptor::at(queries.data() + group * 64 * QueryTile::kWidth);
    const auto k = Descriptor::at(keys.data());
    ptx::wgmma_fence();
    UNROLL for (int byte = 0; byte < KeyTile::kRowBytes; byte += 32)
      ptx::Wgmma<kPrefillKeys>::shared<Query>(scores, q + QueryTile::column_offset(byte), k + KeyTile::column_offset(byte), byte > 0);
    ptx::wgmma_commit();
  }

  DEVICE void multiply_values(bool accumulate) {
    const auto v = ptx::MatrixDescriptor<128, ValueTile::kSlabBytes>::at(values.data());
    ptx::wgmma_fence();
    UNROLL for (int key = 0; key < kPrefillKeys; key += 16)
      ptx::Wgmma<kHeadSize>::transposed<Probability>(sums, weights + key / 4, v + key * 128, accumulate || key > 0);
    ptx::wgmma_commit();
  }

  DEVICE void wait_for_products(Softmax::Scores& scores) {
    ptx::wgmma_wait();
    ptx::pin(scores);
    ptx::pin(sums);
  }
};

}  // namespace prefill
