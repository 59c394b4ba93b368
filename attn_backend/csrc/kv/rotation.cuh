// The rotation of a compact cache's rows: signs, then a Hadamard transform, in blocks of the
// largest power of two that divides the row. Kernels rotate q the same way and the output back,
// which is far less work than rotating the cache back.
#pragma once
#include "ptx/math.cuh"
#include "ptx/memory.cuh"

// The first 256 bits of `ROTATION_SIGNS` in kv.py.
constexpr bool is_negated(int column) {
  return (column < 64    ? 0x7f7fca4e9a8ca6f2
          : column < 128 ? 0x9480abc759bbc293
          : column < 192 ? 0x54503bbeb55b747e
                         : 0x05dfbc5fcdf467b7) >>
             column % 64 &
         1;
}

template <int kSize>
struct RotationScale {
  static constexpr int kBlock = kSize & -kSize;
  // The transform is not normalised, so applying it twice multiplies a row by kBlock. Kernels
  // divide a stored row by about the root of that, and q and the output by the rest, so that all
  // stay in fp16's range.
  static constexpr float kOfRows = 1.0f / (1 << (ceil_log2(kBlock) + 1) / 2);
  static constexpr float kRest = 1.0f / (kBlock * kOfRows);
};

// A row is spread over `kLanes` neighbouring lanes, `kLaneColumns` consecutive columns to each,
// round after round. Places past the row's end may hold anything. All lanes of the warp take part.
template <int kSize, int kLaneColumns, int kLanes>
class Rotation {
  static constexpr int kBlock = RotationScale<kSize>::kBlock, kRoundColumns = kLaneColumns * kLanes;

 public:
  static constexpr int kCount = ceil_div(kSize, kRoundColumns) * kLaneColumns;
  using Values = float[kCount];

  DEVICE static int column(int i) { return first_lanes_column(i) + lane() * kLaneColumns; }

  DEVICE static void for_cache(Values& values) {
    apply_signs(values, 1.0f);
    transform(values);
  }

  DEVICE static void for_query(Values& values) {
    apply_signs(values, RotationScale<kSize>::kRest);
    transform(values);
  }

  DEVICE static void back(Values& values) {
    transform(values);
    apply_signs(values, RotationScale<kSize>::kRest);
  }

 private:
  DEVICE static int lane() { return lane_index() % kLanes; }
  static constexpr int first_lanes_column(int i) {
    return i / kLaneColumns * kRoundColumns + i % kLaneColumns;
  }

  template <int kIndex = 0>
  DEVICE static void apply_signs(Values& values, float factor) {
    constexpr u32 kNegated = negated_lanes(kIndex);
    values[kIndex] *= kNegated & 1u << lane() ? -factor : factor;
    if constexpr (kIndex + 1 < kCount) apply_signs<kIndex + 1>(values, factor);
  }

  static constexpr u32 negated_lanes(int i) {
    u32 lanes = 0;
    for (int lane = 0; lane < kLanes; ++lane)
      lanes |= u32(is_negated((first_lanes_column(i) + lane * kLaneColumns) % kBlock)) << lane;
    return lanes;
  }

  // The butterflies of the fast Hadamard transform, from the columns that are `kApart` upwards.
  template <int kApart = 1>
  DEVICE static void transform(Values& values) {
    if constexpr (kApart >= kLaneColumns && kApart < kRoundColumns) {
      const float sign = lane() & kApart / kLaneColumns ? -1.0f : 1.0f;
      UNROLL
      for (int i = 0; i < kCount; ++i)
        values[i] =
            fmaf(values[i], sign, __shfl_xor_sync(kAllLanes, values[i], kApart / kLaneColumns));
    } else {
      constexpr int kStep = kApart < kLaneColumns ? kApart : kApart / kLanes;
      UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (i & kStep) continue;
        const float low = values[i], high = values[i + kStep];
        values[i] = low + high, values[i + kStep] = low - high;
      }
    }
    if constexpr (2 * kApart < kBlock) transform<2 * kApart>(values);
  }
};

// A warp rotates `kRows` queries in shared memory. `at(row, chunk)` finds eight columns of one.
template <class T, int kSize, int kRows, class At>
DEVICE void rotate_queries(At at) {
  using Quads = Rotation<kSize, 8, 4>;
  NO_UNROLL
  for (int first = 0; first < kRows; first += 8) {
    auto exists = [&](int i) { return kSize % 32 == 0 || Quads::column(i) < kSize; };
    auto chunk = [&](int i) -> uint4& {
      return ptx::shared_at<uint4>(at(first + lane_index() / 4, Quads::column(i) / 8));
    };
    typename Quads::Values values;
    UNROLL
    for (int i = 0; i < Quads::kCount; i += 8)
      ptx::unpack<T>(exists(i) ? chunk(i) : uint4{}, values + i);
    Quads::for_query(values);
    UNROLL
    for (int i = 0; i < Quads::kCount; i += 8)
      if (exists(i)) chunk(i) = ptx::pack<T>(values + i);
  }
}
