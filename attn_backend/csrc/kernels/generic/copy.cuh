// The copy policies: one warp brings rows from global memory into a tile, and dequantises them.
//
// From sm_80 on the rows travel by cp.async, and the tile must be free at `start`. Before that they
// wait in registers, and the tile need only be free at `land`.
#pragma once
#include "kernels/generic/layout.cuh"

namespace generic {

struct SourceRow {
  const char* address;
  bool wanted;  // or else it becomes zeros, without being read
};

template <class From, class To, int kRows, int kColumns>
class RowCopy {
  static constexpr bool kDequantises = Format<From>::kQuantised;
  static constexpr int kChunks = kColumns * sizeof(From) / 16,
                       kLandedChunkBytes = kDequantises ? 32 : 16;
  // Eight lanes write 128 bytes without a bank conflict. A pass stays within a run of keys.
  static constexpr int kRowLanes =
      most(least(1 << ceil_log2(kChunks), 128 / kLandedChunkBytes), 32 / least(kRows, kRunKeys));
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

  // Other lanes see the rows after a barrier. An asynchronous quantised chunk lands at the start of
  // the space that it will fill, so the lane that fetched it can convert it with no barrier before.
  DEVICE void land(u32 tile) const {
    if constexpr (kCopiesAsync) ptx::wait_for_copies<0>();
    if constexpr (kDequantises || !kCopiesAsync) store(tile);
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
        const Dequantised<From, To> converted(kCopiesAsync ? to[0] : staged[pass][round]);
        to[0] = converted.chunk(0);
        if constexpr (kDequantises) to[1] = converted.chunk(1);
      }
    }
  }
};

}  // namespace generic
