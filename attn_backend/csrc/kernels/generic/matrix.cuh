// The matrix policies. Each multiplies a warp's `kRows` queries with a tile of `kKeys` keys, and
// the weights with the values, and says where the results lie:
// - a lane has `kBands` bands of two rows. `row(band, half)` is its `Softmax`'s row
//   2 * band + half;
// - its i-th score of a row is for key `lane_key() + key_offset(i)`;
// - its i-th sum of a row is for `column(i)`, which may lie past the head's end;
// - of the lanes that have a row, one `leads_row()`.
// Both scores and sums are indexed by `score_index`.
#pragma once
#include "kernels/generic/matrix_fma.cuh"
#include "kernels/generic/matrix_mma.cuh"
#include "kernels/generic/matrix_quads.cuh"

namespace generic {

template <int kRows, int kKeys, class KeyOperand>
using MatrixFor = Either<(kIsa >= 75), WarpMma<kRows, kKeys, KeyOperand>,
                         Either<(kIsa >= 70), QuadMma<kRows, kKeys>, PlainFma<kRows, kKeys>>>;

}  // namespace generic
