// How a warp holds a tile of scores, and how a mask applies to it.
#pragma once
#include "common/mask.cuh"
#include "ptx/math.cuh"

// Scores lie as the matrix instructions leave them: of rows lane / 4 (half 0) and lane / 4 + 8
// (half 1), a lane holds two neighbouring columns in every eight. This finds its i-th of a half.
constexpr int score_index(int half, int i) { return i / 2 * 4 + half * 2 + i % 2; }

// Which of its scores in one row a lane may keep, a bit each. That turns two comparisons per score
// into one predicate, and the card unpacks predicates in bulk.
struct ShownScores {
  u32 bits;

  DEVICE ShownScores(Span visible, int tile_key) {
    auto before = [&](int key) {
      const int column = key - tile_key - lane_index() % 4 * 2;
      return __funnelshift_lc(~0u, 0, max(((column + 7) >> 3) + ((column + 6) >> 3), 0));
    };
    bits = before(visible.end) & ~before(visible.begin);
  }

  // Sets the other scores to -inf, whatever they held.
  template <int kFirstKey, int kEndKey>
  DEVICE void hide_rest(float* scores, int half) const {
    static_assert(kEndKey <= 128);
    UNROLL
    for (int i = kFirstKey / 4; i < kEndKey / 4; ++i) {
      float& score = scores[score_index(half, i)];
      score = bits & 1u << i ? score : -infinity();
    }
  }
};
