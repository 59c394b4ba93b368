// The copy policies: one warp brings rows from global memory into a tile, and dequantises them.
//
// `start` issues the loads, and `land` completes them. From sm_80 on they are cp.async, and the
// tile must be free at `start`. On older cards the rows wait in registers, and the tile need only
// be free at `land`.
#pragma once
#include "kernels/generic/layout.cuh"

namespace generic {

struct SourceRow {
  const char* address;
  bool wanted;  // or else it becomes zeros, without being read
};

// A lane's part in copying rows of `kChunks` chunks, each of which fills `kLandedBytes` of a tile.
template <int kRows, int kColumns, int kChunks, int kLandedBytes>
struct CopyLane {
  // Eight lanes write 128 bytes without a bank conflict. A pass stays within a run of keys.
  static constexpr int kRowLanes =
      most(least(1 << ceil_log2(kChunks), 128 / kLandedBytes), 32 / least(kRows, kRunKeys));
  static constexpr int kPassRows = 32 / kRowLanes, kPasses = kRows / kPassRows;
  static constexpr int kRounds = ceil_div(kChunks, kRowLanes);

  u32 index = lane_index(), row = index / kRowLanes, chunk = index % kRowLanes;

  DEVICE bool in_row(int round) const {
    return (round + 1) * kRowLanes <= kChunks || chunk < kChunks - round * kRowLanes;
  }

  DEVICE u32 place(u32 tile, int pass, int round) const {
    const u32 first = tile + row * pitch_of(kColumns) + chunk * kLandedBytes;
    return first + (pass * kPassRows * pitch_of(kColumns) + round * kRowLanes * kLandedBytes);
  }
};

template <class From, class To, int kRows, int kColumns>
class RowCopy {
  static constexpr bool kDequantises = !same<From, To>;
  using Lane = CopyLane<kRows, kColumns, kColumns * sizeof(From) / 16, kDequantises ? 32 : 16>;
  static constexpr int kPasses = Lane::kPasses, kRounds = Lane::kRounds;

  uint4 staged[kPasses][kRounds];

 public:
  // `source(first, offset)` gives row first + offset, and all lanes pass the same `first`.
  template <class Source>
  DEVICE void start(u32 tile, Source source) {
    const Lane lane;
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const SourceRow row = source(pass * Lane::kPassRows, lane.row);
      UNROLL
      for (int round = 0; round < kRounds; ++round) {
        const char* from = row.address + lane.chunk * 16 + round * Lane::kRowLanes * 16;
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

// The same for a compact cache, whose rows travel by words. A lane takes chunks of eight codes, and
// its own copy of the row's scale. They land at the start of the space that they will fill.
template <class From, class To, int kRows, int kColumns>
class ScaledRowCopy {
  using Row = ScaledRow<From, kColumns>;
  static constexpr int kWords = Row::kChunkWords;
  using Lane = CopyLane<kRows, kColumns, Row::kChunks, 16>;

  u32 codes[Lane::kPasses][Lane::kRounds][kWords], scales[Lane::kPasses];

 public:
  template <class Source>
  DEVICE void start(u32 tile, Source source) {
    const Lane lane;
    UNROLL
    for (int pass = 0; pass < Lane::kPasses; ++pass) {
      const SourceRow row = source(pass * Lane::kPassRows, lane.row);
      auto copy = [&](u32& staged, int round, int word, const char* from) {
        if constexpr (!kCopiesAsync)
          staged = ptx::load_word_or_zero(row.wanted && lane.in_row(round), from);
        else if (lane.in_row(round))
          ptx::copy_word_async_or_zero(lane.place(tile, pass, round) + 4 * word, from, row.wanted);
      };
      copy(scales[pass], 0, kWords, row.address + Row::kCodeBytes);
      const char* const first = row.address + lane.chunk * 4 * kWords;
      UNROLL
      for (int round = 0; round < Lane::kRounds; ++round) {
        UNROLL
        for (int word = 0; word < kWords; ++word)
          copy(codes[pass][round][word], round, word,
               first + 4 * (round * Lane::kRowLanes * kWords + word));
      }
    }
    if constexpr (kCopiesAsync) ptx::commit_copies();
  }

  DEVICE void land(u32 tile) const {
    if constexpr (kCopiesAsync) ptx::wait_for_copies<0>();
    const Lane lane;
    UNROLL
    for (int pass = 0; pass < Lane::kPasses; ++pass) {
      u32 scale = scales[pass];
      UNROLL
      for (int round = 0; round < Lane::kRounds; ++round) {
        if (!lane.in_row(round)) continue;
        uint4& to = ptx::shared_at<uint4>(lane.place(tile, pass, round));
        const uint4 chunk = kCopiesAsync ? to : uint4{};
        const u32 landed[] = {chunk.x, chunk.y, chunk.z};
        if (kCopiesAsync && round == 0) scale = landed[kWords];
        to = typename Row::Dequantiser(scale).template chunk<To>(kCopiesAsync ? landed
                                                                              : codes[pass][round]);
      }
    }
  }
};

template <class From, class To, int kRows, int kColumns>
using CacheCopy =
    Either<kCompact, ScaledRowCopy<From, To, kRows, kColumns>, RowCopy<From, To, kRows, kColumns>>;

}  // namespace generic
