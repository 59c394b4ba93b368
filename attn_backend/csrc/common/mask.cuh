// Which keys a query sees. Tile ranges, loads and masks all derive from `Mask::visible`.
#pragma once
#include "common/work.cuh"
#include "ptx/math.cuh"

struct Span {
  int begin, end;

  DEVICE bool holds(int key) const { return key >= begin && key < end; }
  DEVICE bool covers(int key, int count) const { return key >= begin && key + count <= end; }
  DEVICE bool meets(int key, int count) const { return max(key, begin) < min(key + count, end); }
};

struct Mask {
  Span keys;
  int diagonal;
  int left, right;  // an open side is a reach longer than any request

  DEVICE Mask(const Unit& unit, int left, int right)
      : keys{unit.key_begin, unit.key_end}, diagonal(unit.diagonal), left(left), right(right) {}

  // `token` counts from the unit's first.
  DEVICE Span visible(int token) const {
    return {max(keys.begin, diagonal + token - left), min(keys.end, diagonal + token + right + 1)};
  }

  DEVICE Span seen_by_any(int tokens) const {
    return tokens > 0 ? Span{visible(0).begin, visible(tokens - 1).end} : Span{0, 0};
  }

  DEVICE Span seen_by_all(int first_token, int last_token) const {
    return {visible(last_token).begin, visible(first_token).end};
  }
};

// Scores lie as the matrix instructions leave them: of rows lane / 4 (half 0) and lane / 4 + 8
// (half 1), a lane holds two neighbouring columns in every eight. This finds its i-th of a half.
constexpr int score_index(int half, int i) { return i / 2 * 4 + half * 2 + i % 2; }

// Sets a row's scores outside `visible` to -inf, whatever they held.
template <int kCount> DEVICE void hide(float (&scores)[kCount], int half, Span visible, int tile_key) {
  // A bit per score turns two comparisons into one predicate, which the card unpacks in bulk.
  auto scores_before = [&](int key) {
    const int column = max(key - tile_key - lane_index() % 4 * 2, 0);
    return column / 8 * 2 + min(column % 8, 2);
  };
  auto low_bits = [](int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); };
  const int begin = scores_before(visible.begin), end = scores_before(visible.end);
  UNROLL for (int first = 0; first < kCount / 2; first += 32) {
    const u32 shown = low_bits(end - first) & ~low_bits(begin - first);
    UNROLL for (int i = first; i < least(first + 32, kCount / 2); ++i) {
      float& score = scores[score_index(half, i)];
      score = shown & 1u << (i - first) ? score : -infinity();
    }
  }
}
