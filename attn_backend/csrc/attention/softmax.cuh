// The online softmax over one warp's tiles of scores, with lazy rescaling. In FlashAttention's
// terms, scores are S, weights are P, and the reference takes the place of the running maximum.
//
// A weight is 2^(logit - reference), and any reference gives the same result so long as the weights
// stay in range. So a row keeps its reference from tile to tile, and searches for no maximum. The
// sum of a tile's weights, which it needs anyway, shows when they have outgrown the range. Only
// then is the tile retried with a higher reference, and what the row has summed so far is rescaled.
//
// A whole warp retries, but only the rows that outgrew change. So no row's bits depend on
// another's.
#pragma once
#include "attention/scores.cuh"

// The reference of a row that has seen no key. It is finite, so that differences are never NaN.
constexpr float kNoLogit = -3.40282347e38f;

// A row's denominator is sum * 2^reference.
struct alignas(8) RowTotal {
  float reference, sum;
};

// A lane has `kRows` rows, in bands of two. A row's `kKeys` scores lie on `kLanes` lanes,
// `kLaneStride` apart. Weights are rounded to `Weight` for the product with V.
template <int kKeys, int kRows, class Weight, int kLanes = 4, int kLaneStride = 1>
class OnlineSoftmax {
  static constexpr int kBands = ceil_div(kRows, 2), kHalves = least(kRows, 2);

  // A new reference gives the largest logit a weight of 2^kTopExponent, and a lane's weights of one
  // tile may then sum to kLargestSum. fp16 has little range, so this is a trade: a higher exponent
  // keeps small weights from underflowing, and a lower one leaves headroom, of which long tiles
  // need more. bf16 and float32 have range enough for both.
  static constexpr float kTopExponent =
      same<Weight, f16> ? most(least(16 - 2 * ceil_log2(kKeys / kLanes), 12), 6) : -30;
  static constexpr float kLargestSum = same<Weight, f16> ? 65000.0f : 1e9f;
  static constexpr float kLargestExponent = same<Weight, f16> ? 15.99f : 30;  // just past that sum

  // Beyond this, neighbouring floats differ by more than 1. A fused multiply-add would then leave
  // the largest logit far from the reference, which is rounded, so such rows round their logits
  // too.
  static constexpr float kHugeReference = 1 << 24;

  float reference[kRows];
  float sum[kRows], tile_sum[kRows];  // of this lane's keys
  float sum_limit;                    // negative while a row is huge, so that every tile is retried

 public:
  using Scores = float[kBands][2 * kKeys / kLanes];
  // The pair for scores i and i + 1 is at i / 2.
  using Weights = Either<same<Weight, float>, float2, u32>[kBands][kKeys / kLanes];

  // A row that is not live may hold any query. Its reference is +inf, so it never causes a retry.
  DEVICE void reset(int row, bool live) {
    reference[row] = live ? kNoLogit : infinity();
    sum[row] = 0;
    sum_limit = kLargestSum;
  }

  // One step: `try_tile`, a retry if that fails, and `keep_tile`. Logits are `scores` times
  // `scale`, in base 2. `exact` skips the try and searches for the maximum, as the classic online
  // softmax does and a row's first tile needs. `rescale(row, factor)` must multiply the row's
  // output so far.
  template <class Scale, class Rescale>
  DEVICE void update(Scores& scores, Scale scale, bool exact, Weights& weights, Rescale rescale) {
    update(scores, scale, exact, weights, rescale, [&] { weigh(scores, scale, weights); }, [] {});
  }

  // The same for a caller with its own way to `weigh_tile`, which must `weigh` every visible key.
  // Before a retry, `restore` is to leave all of `scores` in place and masked.
  template <class Scale, class Rescale, class WeighTile, class Restore>
  DEVICE void update(Scores& scores, Scale scale, bool exact, Weights& weights, Rescale rescale,
                     WeighTile weigh_tile, Restore restore) {
    u32 rows = ~0u;
    if (!exact) {
      exact = !try_tile(weigh_tile);
      if (exact) rows = outgrown_rows();
    }
    if (exact) {
      restore();
      raise_rows(scores, scale, rescale, [&](int row, float) { return rows >> row & 1; });
      weigh_again(scores, scale, weights);
    }
    keep_tile();
  }

  // Whether the tile fits the present references.
  template <class WeighTile>
  DEVICE bool try_tile(WeighTile weigh_tile) {
    start_tile();
    weigh_tile();
    float largest = tile_sum[0];
    UNROLL
    for (int row = 1; row < kRows; ++row) largest = fmaxf(largest, tile_sum[row]);
    return !__any_sync(kAllLanes, largest > sum_limit);
  }

  // Starts a retry from the tile's maxima, without a try. It raises only rows that a try would have
  // failed, so a row's bits are the same either way. Returns whether it raised any in the warp.
  template <class Scale, class Rescale>
  DEVICE bool raise_by_maximum(const Scores& scores, Scale scale, Rescale rescale) {
    bool raised = false;
    raise_rows(scores, scale, rescale, [&](int row, float top) {
      const bool outgrown =
          (fmaf(top, scale[row], -reference[row]) > kLargestExponent) | is_huge(row);
      return raised |= outgrown, outgrown;
    });
    return __any_sync(kAllLanes, raised);
  }

  // Ends a retry, once the references are raised.
  template <class Scale>
  DEVICE void weigh_again(Scores& scores, Scale scale, Weights& weights) {
    if (__any_sync(kAllLanes, sum_limit < 0)) round_huge_logits(scores, scale);
    start_tile();
    exponentiate<0, kKeys>(scores, weights,
                           [&](int row) { return is_huge(row) ? 1.0f : scale[row]; });
  }

  DEVICE void keep_tile() {
    UNROLL
    for (int row = 0; row < kRows; ++row) sum[row] += tile_sum[row];
  }

  // Takes a first reference from only the tile's first `kEndKey` keys, so that a row's first tile
  // can be tried like any other.
  template <int kEndKey, class Scale>
  DEVICE void seed(const Scores& scores, Scale scale) {
    UNROLL
    for (int row = 0; row < kRows; ++row)
      raise<kEndKey>(scores, scale, row, [](int, float) { return true; });
  }

  // Computes the weights of some keys at the present references, and adds them to the tile's sums.
  template <int kFirstKey = 0, int kEndKey = kKeys, class Scale>
  DEVICE void weigh(const Scores& scores, Scale scale, Weights& weights) {
    exponentiate<kFirstKey, kEndKey>(scores, weights, [&](int row) { return scale[row]; });
  }

  DEVICE RowTotal total(int row) const {
    float row_sum = sum[row];
    UNROLL
    for (int apart = kLaneStride; apart < kLanes * kLaneStride; apart *= 2)
      row_sum += __shfl_xor_sync(kAllLanes, row_sum, apart);
    return {reference[row], row_sum};
  }

 private:
  // A bit for each row that this lane's keys outgrew in the last try.
  DEVICE u32 outgrown_rows() const {
    u32 rows = 0;
    UNROLL
    for (int row = 0; row < kRows; ++row)
      rows |= ((tile_sum[row] > kLargestSum) | is_huge(row)) << row;
    return rows;
  }

  template <class Scale, class Rescale, class Counts>
  DEVICE void raise_rows(const Scores& scores, Scale scale, Rescale rescale, Counts counts) {
    sum_limit = kLargestSum;
    UNROLL
    for (int row = 0; row < kRows; ++row) {
      const float factor = raise<kKeys>(scores, scale, row, counts);
      sum[row] = __fmul_rn(sum[row], factor);
      rescale(row, factor);
    }
  }

  DEVICE void start_tile() {
    UNROLL
    for (float& row_sum : tile_sum) row_sum = -0.0f;  // Unlike x + 0, x + -0 folds to x.
  }

  DEVICE bool is_huge(int row) const {
    return (fabsf(reference[row]) > kHugeReference) & (fabsf(reference[row]) < -kNoLogit);
  }

  template <class Scale>
  DEVICE void round_huge_logits(Scores& scores, Scale scale) const {
    UNROLL
    for (int row = 0; row < kRows; ++row) {
      UNROLL
      for (int i = 0; i < kKeys / kLanes; ++i) {
        float& score = scores[row / 2][score_index(row % 2, i)];
        score = __fmul_rn(score, is_huge(row) ? scale[row] : 1.0f);
      }
    }
  }

  // Raises a row's reference to suit its first `kEndKey` scores. A lane's scores count only if
  // `counts(row, their maximum)`. Returns the factor that rescales the row's earlier weights.
  template <int kEndKey, class Scale, class Counts>
  DEVICE float raise(const Scores& scores, Scale scale, int row, Counts counts) {
    auto score = [&](int i) { return scores[row / 2][score_index(row % 2, i)]; };
    float top[2] = {score(0), score(1)};
    UNROLL
    for (int i = 2; i < kEndKey / kLanes; ++i) top[i % 2] = fmaxf(top[i % 2], score(i));
    float row_max = fmaxf(top[0], top[1]);
    row_max += counts(row, row_max) ? -0.0f : -infinity();
    UNROLL
    for (int apart = kLaneStride; apart < kLanes * kLaneStride; apart *= 2)
      row_max = fmaxf(row_max, __shfl_xor_sync(kAllLanes, row_max, apart));
    const float before = reference[row];
    // Among huge logits, rounding to nearest could make the exponent 16, which fp16 lacks.
    const float logit = __fmul_rn(row_max, scale[row]);
    reference[row] =
        fmaxf(before, same<Weight, f16> ? __fadd_ru(logit, -kTopExponent) : logit - kTopExponent);
    sum_limit = is_huge(row) ? -1.0f : sum_limit;
    return ptx::exp2(before - reference[row]);
  }

  template <int kFirstKey, int kEndKey, class RowScale>
  DEVICE void exponentiate(const Scores& scores, Weights& weights, RowScale scale) {
    UNROLL
    for (int band = 0; band < kBands; ++band) {
      UNROLL
      for (int i = kFirstKey / kLanes; i < kEndKey / kLanes; i += 2) {
        UNROLL
        for (int half = 0; half < kHalves; ++half) {
          const int row = 2 * band + half, at = score_index(half, i);
          const float first = ptx::exp2(fmaf(scores[band][at], scale(row), -reference[row]));
          const float second = ptx::exp2(fmaf(scores[band][at + 1], scale(row), -reference[row]));
          if constexpr (same<Weight, float>)
            weights[band][at / 2] = {first, second};
          else
            weights[band][at / 2] = ptx::pack<Weight>(first, second);
          tile_sum[row] = tile_sum[row] + first + second;
        }
      }
    }
  }
};
