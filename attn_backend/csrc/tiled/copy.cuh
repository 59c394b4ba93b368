// The copy policies: one warp brings rows from global memory into a tile, and widens FP8.
//
// From sm_80 on the rows travel by cp.async, and the tile must be free at `start`. Before that they
// wait in registers, and the tile need only be free at `land`.
#pragma once
#include "tiled/layout.cuh"

namespace tiled {

struct SourceRow {
  const char* address;
  bool wanted;  // or else it becomes zeros, without being read
};

template <class From, class To, int kRows, int kColumns>
class RowCopy {
  static constexpr bool kWidens = same<From, e4m3>;
  static constexpr int kChunks = kColumns * sizeof(From) / 16,
                       kLandedChunkBytes = kWidens ? 32 : 16;
  // Eight lanes write 128 bytes without a bank conflict. A pass stays within a group of keys.
  static constexpr int kRowLanes =
      most(least(1 << ceil_log2(kChunks), 128 / kLandedChunkBytes), 32 / least(kRows, kGroupKeys));
  static constexpr int kPassRows = 32 / kRowLanes, kPasses = kRows / kPassRows;
  static constexpr int kRounds = ceil_div(kChunks, kRowLanes);

  struct Lane {
    u32 index = lane_index(), row = index / kRowLanes, chunk = index % kRowLanes;

    DEVICE bool in_row(int round) const {
      return (round + 1) * kRowLanes <= kChunks || chunk < kChunks - round * kRowLanes;
    }

    DEVICE u32 place(u32 tile, int pass, int round) const {
      const u32 first = tile + row * pitch_of(kColumns) + chunk * kLandedChunkBytes;
      return first +
             (pass * kPassRows * pitch_of(kColumns) + round * kRowLanes * kLandedChunkBytes);
    }
  };

  uint4 staged[kPasses][kRounds];

 public:
  // `source(first, offset)` gives row first + offset, and all lanes pass the same `first`.
  template <class Source>
  DEVICE void start(u32 tile, Source source) {
    const Lane lane;
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const SourceRow row = source(pass * kPassRows, lane.row);
      UNROLL
      for (int round = 0; round < kRounds; ++round) {
        const char* from = row.address + lane.chunk * 16 + round * kRowLanes * 16;
        if constexpr (!kCopiesAsync)
          staged[pass][round] = ptx::load_or_zero(row.wanted && lane.in_row(round), from);
        else if (lane.in_row(round))
          ptx::copy_async_or_zero(lane.place(tile, pass, round), from, row.wanted);
      }
    }
    if constexpr (kCopiesAsync) ptx::commit_copies();
  }

  // Other lanes see the rows after a barrier. An asynchronous FP8 chunk lands at the start of the
  // space that it will fill, so the lane that fetched it can widen it with no barrier before.
  DEVICE void land(u32 tile) const {
    if constexpr (kCopiesAsync) ptx::wait_for_copies<0>();
    if constexpr (kWidens || !kCopiesAsync) store(tile);
  }

 private:
  DEVICE void store(u32 tile) const {
    const Lane lane;
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      UNROLL
      for (int round = 0; round < kRounds; ++round) {
        if (!lane.in_row(round)) continue;
        uint4* const to = &ptx::shared_at<uint4>(lane.place(tile, pass, round));
        const uint4 chunk = kCopiesAsync ? to[0] : staged[pass][round];
        if constexpr (kWidens)
          to[0] = widen(chunk.x, chunk.y), to[1] = widen(chunk.z, chunk.w);
        else
          to[0] = chunk;
      }
    }
  }

  DEVICE static uint4 widen(u32 first, u32 second) {
    const uint2 low = ptx::widen<To>(first), high = ptx::widen<To>(second);
    return {low.x, low.y, high.x, high.y};
  }
};

}  // namespace tiled
