// The online softmax over one warp's tile of scores.
//
// Any reference logit gives the same result so long as the probabilities stay in range. So after
// its first tile a row keeps its reference and searches for no maximum. The sum that it needs
// anyway tells when a tile has outgrown the reference, and only then is the tile done again.
#pragma once
#include "common/mask.cuh"
#include "config.cuh"

// An FP8 cache is widened to fp16, the cheaper conversion, for the product with the probabilities.
using Probability = Either<same<Cache, bf16>, bf16, f16>;

// The reference of a row that has seen no key. It is finite, so that differences are never NaN.
constexpr float kNoLogit = -1e30f;

// A row's denominator is sum * 2^reference.
struct RowTotal {
  float reference, sum;
};

// 2^(score * scale - reference) on the multiply-add pipe, to 1e-4, for when the special-function
// unit is the bottleneck. -inf gives exactly 0, and the result saturates at 2^33.
struct PolynomialExp2 {
  static constexpr float kLowest = -127.0f, kRange = 160.0f;
  float slope, offset;

  DEVICE PolynomialExp2(float scale, float reference)
      : slope(scale * (1 / kRange)), offset((-kLowest - reference) * (1 / kRange)) {}

  DEVICE float operator()(float score) const {
    constexpr float kRounder = 12582912.0f + kLowest;  // adding 1.5 * 2^23 rounds to an integer
    const float position = ptx::fma_saturated(score, slope, offset);
    const float whole = fmaf(position, kRange, kRounder);
    const float x = fmaf(position, kRange, kRounder - whole);
    const float power = fmaf(fmaf(fmaf(0.05500895f, x, 0.24221101f), x, 0.69328293f), x, 1.0f);
    return __uint_as_float(__float_as_uint(power) + (__float_as_uint(whole) << 23));
  }
};

// One pair of scores in `kPolynomialPeriod` goes to the polynomial; 0 sends none.
template <int kKeys, int kHalves, int kPolynomialPeriod = 0> struct OnlineSoftmax {
  using Scores = float[kKeys / 2];
  using Probabilities = u32[kKeys / 4];  // the pair of scores i and i + 1 is at i / 2

  float reference[kHalves];
  float sum[kHalves];  // of this lane's columns

  // A row that is not live may hold any query. Its reference cannot be outgrown, so that
  // it never changes how its neighbours round.
  DEVICE void reset(int half, bool live) {
    reference[half] = live ? kNoLogit : infinity();
    sum[half] = 0;
  }

  // Raises the references to the tile's maxima. `rescale(half, factor)` is to follow suit.
  template <class Rescale>
  DEVICE void update_exactly(const Scores& scores, float scale, Probabilities& out, Rescale rescale) {
    UNROLL for (int half = 0; half < kHalves; ++half) {
      float top[2] = {scores[score_index(half, 0)], scores[score_index(half, 1)]};
      UNROLL for (int i = 2; i < kKeys / 4; ++i) top[i % 2] = fmaxf(top[i % 2], scores[score_index(half, i)]);
      float row_max = fmaxf(top[0], top[1]);
      row_max = fmaxf(row_max, __shfl_xor_sync(kAllLanes, row_max, 1));
      row_max = fmaxf(row_max, __shfl_xor_sync(kAllLanes, row_max, 2));
      const float raised = fmaxf(reference[half], __fmul_rn(row_max, scale));
      const float factor = ptx::exp2(reference[half] - raised);
      reference[half] = raised;
      sum[half] = __fmul_rn(sum[half], factor);
      rescale(half, factor);
    }
    float tile_sum[kHalves];
    exponentiate(scores, scale, out, tile_sum);
    UNROLL for (int half = 0; half < kHalves; ++half) sum[half] += tile_sum[half];
  }

  template <class Rescale>
  DEVICE void update(const Scores& scores, float scale, Probabilities& out, Rescale rescale, bool first_tile = false) {
    // Whether a warp retries depends on all of its rows, which batch invariance forbids.
    if (!kBatchInvariant && !first_tile) {
      constexpr float kLargestSum = 16384.0f;  // well inside fp16
      float tile_sum[kHalves];
      exponentiate(scores, scale, out, tile_sum);
      const bool outgrown = fmaxf(tile_sum[0], tile_sum[kHalves - 1]) > kLargestSum;
      if (__builtin_expect(!__any_sync(kAllLanes, outgrown), true)) {
        UNROLL for (int half = 0; half < kHalves; ++half) sum[half] += tile_sum[half];
        return;
      }
    }
    update_exactly(scores, scale, out, rescale);
  }

  DEVICE RowTotal total(int half) const {
    float row_sum = sum[half] + __shfl_xor_sync(kAllLanes, sum[half], 1);
    row_sum += __shfl_xor_sync(kAllLanes, row_sum, 2);
    return {reference[half], row_sum};
  }

 private:
  DEVICE void exponentiate(const Scores& scores, float scale, Probabilities& out,
                           float (&tile_sum)[kHalves]) const {
    UNROLL for (int i = 0; i < kKeys / 4; i += 2) {
      UNROLL for (int half = 0; half < kHalves; ++half) {
        const int at = score_index(half, i);
        const bool by_polynomial = kPolynomialPeriod > 0 && (at / 2 + 1) % most(kPolynomialPeriod, 1) == 0;
        auto power = [&](float score) {
          return by_polynomial ? PolynomialExp2(scale, reference[half])(score)
                               : ptx::exp2(fmaf(score, scale, -reference[half]));
        };
        const float first = power(scores[at]), second = power(scores[at + 1]);
        tile_sum[half] = (i == 0 ? first : tile_sum[half] + first) + second;
        out[at / 2] = ptx::pack<Probability>(first, second);
      }
    }
  }
};
