// How a warp holds a tile of scores, and how a mask applies to it.
#pragma once
#include "attention/mask.cuh"
#include "params.cuh"
#include "ptx/math.cuh"

// Scores have the accumulator layout of mma and wgmma, in *bands* of sixteen rows. A lane has a
// band's rows lane / 4 (*half* 0) and lane / 4 + 8 (half 1), and of each, two neighbouring columns
// in every eight. This is the index of its i-th score in a half.
constexpr int score_index(int half, int i) { return i / 2 * 4 + half * 2 + i % 2; }

// A factor for each of a lane's rows, or one for all.
template <int kRows>
struct PerRow {
  float values[kRows];

  DEVICE float operator[](int row) const { return values[row % kRows]; }
};

// Which of a work tile's rows is this lane's `index`-th, in a warp whose rows start at `first_row`.
DEVICE int lane_row(int first_row, int index) { return first_row + index * 8 + lane_index() / 4; }

// row / group_size, by a multiplication. Rows and tokens count from the work tile's first.
DEVICE int token_of_row(const AttentionParams& p, int row) {
  return row * p.group_reciprocal >> 16;
}

// Which of its scores in one row a lane may keep, a bit each. That turns two comparisons per score
// into one predicate, and one instruction (R2P) unpacks several predicates.
struct RowMask {
  u32 bits;

  DEVICE RowMask(const AttentionParams& p, const Mask& mask, int row, int tile_key)
      : RowMask(mask.visible(token_of_row(p, row)), tile_key) {}

  DEVICE RowMask(Span visible, int tile_key) {
    // A bit for each of the lane's scores whose key is below `key`.
    auto before = [&](int key) {
      const int column = key - tile_key - lane_index() % 4 * 2;
      return __funnelshift_lc(~0u, 0, max(((column + 7) >> 3) + ((column + 6) >> 3), 0));
    };
    bits = before(visible.end) & ~before(visible.begin);
  }

  // `present` has a bit for each of a tile's keys, which all rows see alike.
  DEVICE explicit RowMask(u64 present) : bits(0) {
    present >>= lane_index() % 4 * 2;
    UNROLL
    for (int octet = 0; octet < 8; ++octet) bits |= (u32(present >> 8 * octet) & 3) << 2 * octet;
  }

  // Sets the other scores to -inf, whatever they held.
  template <int kFirstKey, int kEndKey>
  DEVICE void apply(float* band, int half) const {
    static_assert(kEndKey <= 128);
    UNROLL
    for (int i = kFirstKey / 4; i < kEndKey / 4; ++i) {
      float& score = band[score_index(half, i)];
      score = bits & 1u << i ? score : -infinity();
    }
  }
};

// Masks the indexed keys that name no slot, in one band.
template <int kBandScores>
DEVICE void hide_absent(u64 present, float (&scores)[1][kBandScores]) {
  const RowMask mask(present);
  UNROLL
  for (int half = 0; half < 2; ++half) mask.apply<0, 2 * kBandScores>(scores[0], half);
}

// Masks a whole tile, of which a lane has `kLaneRows` rows.
template <int kLaneRows, int kBands, int kBandScores>
DEVICE void apply_mask(const AttentionParams& p, const Mask& mask, int first_row, int tile_key,
                       float (&scores)[kBands][kBandScores]) {
  UNROLL
  for (int i = 0; i < kLaneRows; ++i)
    RowMask(p, mask, lane_row(first_row, i), tile_key)
        .apply<0, 2 * kBandScores>(scores[i / 2], i % 2);
}
