// The softmax's first try at an edge tile, of which some rows do not see every key.
#pragma once
#include "attention/softmax.cuh"
#include "kernels/sm90/operands.cuh"

namespace sm90::prefill {

using Softmax = OnlineSoftmax<kPrefillKeys, 2, ValueOperand>;

// A warp's sixteen rows see most stretches of 32 keys either whole or not at all. The first kind
// needs no mask, and the second no exponentials.
class EdgeTile {
  RowMask masks[2];
  u32 seen, hidden;  // by any row, and from any, in the bits of `masks`

 public:
  DEVICE EdgeTile(const AttentionParams& p, const Mask& mask, int first_row, int key)
      : masks{{p, mask, lane_row(first_row, 0), key}, {p, mask, lane_row(first_row, 1), key}},
        seen(__reduce_or_sync(kAllLanes, masks[0].bits | masks[1].bits)),
        hidden(__reduce_or_sync(kAllLanes, ~(masks[0].bits & masks[1].bits))) {}

  // If `seeds`, the rows take their first references from the first 32 keys.
  template <int kFirst = 0, class Scale>
  DEVICE void weigh(Softmax& softmax, Softmax::Scores& scores, Scale scale, bool seeds,
                    Softmax::Weights& weights) const {
    constexpr int kEnd = least(kFirst + 32, kPrefillKeys);
    constexpr u32 kStretch = ((1u << (kEnd - kFirst) / 4) - 1) << kFirst / 4;
    if (seen & kStretch) {
      if (hidden & kStretch) {
        UNROLL
        for (int half = 0; half < 2; ++half) masks[half].apply<kFirst, kEnd>(scores[0], half);
      }
      if (kFirst == 0 && seeds) softmax.seed<kEnd>(scores, scale);
      softmax.weigh<kFirst, kEnd>(scores, scale, weights);
    } else {
      UNROLL
      for (int i = kFirst / 4; i < kEnd / 4; ++i) weights[0][i] = 0;
    }
    if constexpr (kEnd < kPrefillKeys) weigh<kEnd>(softmax, scores, scale, seeds, weights);
  }
};

}  // namespace sm90::prefill
