// Gathers a work item's tiles by cp.async, double-buffered. `start` issues a tile's copies, and
// `land` waits for them and dequantises.
#pragma once
#include "kernels/sm80/sparse_mla/layout.cuh"
#include "kv/padding.cuh"
#include "kv/sources/indexed.cuh"

namespace sparse {

// Eight lanes copy a row. A quantised chunk lands at the start of the space that it will fill, with
// its scale behind it, so the lane that fetched it can convert it with no barrier before.
template <class T>
class Loader {
  static constexpr bool kQuantised = Format<T>::kQuantised, kHasRope = same<T, DsMla>;
  static constexpr int kPasses = kKeys / (4 * kWarps), kLandedBytes = kQuantised ? 32 : 16;
  static constexpr int kChunks = (kHasRope ? kValueSize : kHeadSize) * 2 / kLandedBytes;

  const AttentionParams& p;
  const KeyRange& keys;
  const int warp;
  u32 slot;  // of this lane's key in the next tile

 public:
  DEVICE Loader(const AttentionParams& p, const KeyRange& keys, int warp)
      : p(p), keys(keys), warp(warp) {
    look_up(0);
  }

  // Returns a bit for each of the tile's keys that exists.
  DEVICE u32 start(int step) {
    const u32 present = __ballot_sync(kAllLanes, IndexedKeys::exists(p, slot));
    const char* const own_row = IndexedKeys::row(p, slot);
    look_up(step + 1);
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const char* const from = from_lane(own_row, row(pass));
      const bool wanted = present >> row(pass) & 1;
      for_each_chunk(step, pass, [&](int round, u32 to) {
        ptx::copy_async_or_zero(to, from + round * 128 + lane_chunk() * 16, wanted);
        if constexpr (kHasRope)
          ptx::copy_word_async_or_zero(to + 16, from + Format<T>::kCodeBytes + round * 4, wanted);
      });
      if constexpr (kHasRope)
        ptx::copy_async_or_zero(
            tile_of(step) + row(pass) * kPitch + 2 * kValueSize + lane_chunk() * 16,
            from + Format<T>::kRopeByte + lane_chunk() * 16, wanted);
    }
    ptx::commit_copies();
    return present;
  }

  // Other lanes see the tile after a barrier.
  DEVICE void land(int step) const {
    ptx::wait_for_copies<0>();
    if constexpr (kQuantised) {
      UNROLL
      for (int pass = 0; pass < kPasses; ++pass)
        for_each_chunk(step, pass, [&](int, u32 at) {
          uint4* const to = &ptx::shared_at<uint4>(at);
          const float scale = kHasRope ? ptx::shared_at<float>(at + 16) : 1.0f;
          dequantise_latent<T, Operand>(to[0], scale, to[0], to[1]);
        });
    }
  }

 private:
  DEVICE static int lane_chunk() { return lane_index() % 8; }
  DEVICE int row(int pass) const { return (pass * kWarps + warp) * 4 + lane_index() / 8; }

  DEVICE void look_up(int step) {
    slot = IndexedKeys::slot(p, keys,
                             step < keys.steps ? keys.first + step * kKeys + lane_index() : -1);
  }

  template <class Function>
  DEVICE void for_each_chunk(int step, int pass, Function function) const {
    const u32 first = tile_of(step) + row(pass) * kPitch + lane_chunk() * kLandedBytes;
    UNROLL
    for (int round = 0; round < ceil_div(kChunks, 8); ++round)
      if (row_has(kChunks, 8 * round, 8, lane_chunk()))
        function(round, first + round * 8 * kLandedBytes);
  }
};

}  // namespace sparse
