// The online softmax over one warp's tile of scores.
//
// Any reference logit gives the same result so long as the probabilities stay in range. So a row
// keeps its reference from tile to tile and searches for no maximum: `start_tile`, `exponentiate`,
// `keep_tile`. Only a tile that has `outgrown` the reference is done again, exactly, before that.
#pragma once
#include "common/scores.cuh"
#include "config.cuh"

// An FP8 cache is widened to fp16, the cheaper conversion, for the product with the probabilities.
using Probability = Either<same<Cache, bf16>, bf16, f16>;

// The reference of a row that has seen no key. It is finite, so that differences are never NaN.
constexpr float kNoLogit = -1e30f;

// A row's denominator is sum * 2^reference.
struct RowTotal {
  float reference, sum;
};

// A row's `kKeys` scores lie on `kLanes` lanes, `kLaneStride` apart. A lane has up to two rows.
template <int kKeys, int kHalves, class Weight = Probability, int kLanes = 4, int kLaneStride = 1>
class OnlineSoftmax {
  static constexpr float kLargestSum = 16384.0f;  // of a lane's tile; well inside fp16
  float tile_sum[kHalves];

 public:
  using Scores = float[2 * kKeys / kLanes];
  // The pair of scores i and i + 1 is at i / 2.
  using Probabilities = Either<same<Weight, float>, float2, u32>[kKeys / kLanes];

  float reference[kHalves];
  float sum[kHalves];  // of this lane's columns

  // A row that is not live may hold any query. Its reference cannot be outgrown, so that it never
  // changes how its neighbours round.
  DEVICE void reset(int half, bool live) {
    reference[half] = live ? kNoLogit : infinity();
    sum[half] = 0;
  }

  // Raises a reference to the row's maximum over the first keys, and returns by what factor all
  // that the row has summed must shrink.
  template <int kFirstKeys>
  DEVICE float raise(const Scores& scores, int half, float scale) {
    float top[2] = {scores[score_index(half, 0)], scores[score_index(half, 1)]};
    UNROLL
    for (int i = 2; i < kFirstKeys / kLanes; ++i)
      top[i % 2] = fmaxf(top[i % 2], scores[score_index(half, i)]);
    float row_max = fmaxf(top[0], top[1]);
    UNROLL
    for (int apart = kLaneStride; apart < kLanes * kLaneStride; apart *= 2)
      row_max = fmaxf(row_max, __shfl_xor_sync(kAllLanes, row_max, apart));
    const float before = reference[half];
    reference[half] = fmaxf(before, __fmul_rn(row_max, scale));
    return ptx::exp2(before - reference[half]);
  }

  DEVICE void start_tile() {
    UNROLL
    for (int half = 0; half < kHalves; ++half) tile_sum[half] = -0.0f;
  }

  template <int kFirstKey = 0, int kEndKey = kKeys>
  DEVICE void exponentiate(const Scores& scores, float scale, Probabilities& out) {
    UNROLL
    for (int i = kFirstKey / kLanes; i < kEndKey / kLanes; i += 2) {
      UNROLL
      for (int half = 0; half < kHalves; ++half) {
        const int at = score_index(half, i);
        const float first = ptx::exp2(fmaf(scores[at], scale, -reference[half]));
        const float second = ptx::exp2(fmaf(scores[at + 1], scale, -reference[half]));
        if constexpr (same<Weight, float>)
          out[at / 2] = {first, second};
        else
          out[at / 2] = ptx::pack<Weight>(first, second);
        tile_sum[half] = tile_sum[half] + first + second;
      }
    }
  }

  // It depends on all of the warp's rows, so batch invariance always takes the exact way.
  DEVICE bool outgrown() const {
    return kBatchInvariant ||
           __any_sync(kAllLanes, fmaxf(tile_sum[0], tile_sum[kHalves - 1]) > kLargestSum);
  }

  DEVICE void keep_tile() {
    UNROLL
    for (int half = 0; half < kHalves; ++half) sum[half] += tile_sum[half];
  }

  // `rescale(half, factor)` is to shrink the row's weighted sum of values.
  template <class Rescale>
  DEVICE void follow_maximum(const Scores& scores, float scale, Rescale rescale) {
    UNROLL
    for (int half = 0; half < kHalves; ++half) {
      const float factor = raise<kKeys>(scores, half, scale);
      sum[half] = __fmul_rn(sum[half], factor);
      rescale(half, factor);
    }
  }

  template <class Rescale>
  DEVICE void exponentiate_exactly(const Scores& scores, float scale, Probabilities& out,
                                   Rescale rescale) {
    follow_maximum(scores, scale, rescale);
    start_tile();
    exponentiate(scores, scale, out);
  }

  DEVICE RowTotal total(int half) const {
    float row_sum = sum[half];
    UNROLL
    for (int apart = kLaneStride; apart < kLanes * kLaneStride; apart *= 2)
      row_sum += __shfl_xor_sync(kAllLanes, row_sum, apart);
    return {reference[half], row_sum};
  }
};
