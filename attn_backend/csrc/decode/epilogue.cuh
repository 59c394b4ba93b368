// Combines a team's warps through shared memory, eight rows at a time, and stores the result.
#pragma once
#include "common/merge.cuh"
#include "decode/products.cuh"

namespace decode {

constexpr int kTeamBarriers = 8;  // named barriers 1 to 7

template <int kTeamWarps> class Epilogue {
  static constexpr int kRowThreads = 4 * kTeamWarps;

  const AttentionParams& p;
  const Piece& piece;
  const int warp, team, kv_head;
  const int thread;  // in the team

 public:
  DEVICE Epilogue(const AttentionParams& p, const Piece& piece, int warp)
      : p(p), piece(piece), warp(warp), team(warp / kTeamWarps), kv_head(piece.unit.kv_head + team),
        thread(warp % kTeamWarps * 32 + lane_index()) {}

  // All warps have run the same number of steps, so `stage` is free in each one's ring.
  DEVICE void run(const Softmax (&softmax)[kRowTiles], const Sums& sums, u32 stage) const {
    const Partials partials{p, piece.split};
    const bool whole = piece.split.pieces == 1;
    const int blocks = ceil_div(piece.unit.tokens * p.group_size, 8);
    const float descale = value_scale(p, piece.unit.request, kv_head);

    NO_UNROLL for (int block = 0; block < least(blocks, kRowBlocks); ++block) {
      const Row row = row_in(block);
      const float sink = whole ? sink_logit(p, row.head) : -infinity();
      UNROLL for (int b = 0; b < kRowBlocks; ++b) {
        if (b != block) continue;
        const RowTotal total = softmax[b / 2].total(b % 2);
        if (lane_index() % 4 == 0) total_of(warp, lane_index() / 4) = total;
        sums.spill(b, stage);
      }
      sync();
      if (row.exists) {
        float weights[kTeamWarps];
        const Normaliser normaliser = row.normaliser(combine_totals(weights), sink);
        
        if (whole) {
          store(row, row.output(p), stage, weights, normaliser.factor * descale);
          if (thread % kRowThreads == 0) row.store_lse(p, normaliser);
        } else {
          store(row, partials.values(piece.split.index, partial_row(block)), stage, weights, normaliser.factor);
          if (thread % kRowThreads == 0) *partials.lse(piece.split.index, partial_row(block)) = normaliser.lse;
        }
      }
      sync();
    }

    if (whole || !any(thread == 0 && partials.arrive_is_last(team))) return;
    NO_UNROLL for (int block = 0; block < least(blocks, kRowBlocks); ++block) {
      const Row row = row_in(block);
      partials.merge<kRowThreads, kMergeLoads>(row, partial_row(block), thread % kRowThreads, sink_logit(p, row.head), descale);
    }
  }

 private:
  DEVICE Row row_in(int block) const { return {p, piece.unit, kv_head, block * 8 + thread / kRowThreads}; }
  DEVICE int partial_row(int block) const { return team * kDecodeRows + block * 8 + thread / kRowThreads; }

  DEVICE static RowTotal& total_of(int warp, int row) {
    return ptx::shared_at<RowTotal>(kTotals + (warp * 8 + row) * sizeof(RowTotal));
  }

  // Teams of different sizes can be at their barriers together, so each possible team has its own.
  DEVICE int barrier() const { return kDecodeWarps / kTeamWarps + team; }

  DEVICE void sync() const {
    if constexpr (kTeamWarps == 1) __syncwarp();
    else ptx::barrier_sync(barrier(), 32 * kTeamWarps);
  }

  DEVICE bool any(bool vote) const {
    if constexpr (kTeamWarps > 1) return ptx::barrier_any(barrier(), 32 * kTeamWarps, vote);
    __syncwarp();
    return __any_sync(kAllLanes, vote);
  }

  DEVICE RowTotal combine_totals(float (&weights)[kTeamWarps]) const {
    RowTotal parts[kTeamWarps], total = {kNoLogit, 0};
    UNROLL for (int i = 0; i < kTeamWarps; ++i) {
      parts[i] = total_of(team * kTeamWarps + i, thread / kRowThreads);
      total.reference = fmaxf(total.reference, parts[i].reference);
    }
    UNROLL for (int i = 0; i < kTeamWarps; ++i) {
      weights[i] = kTeamWarps == 1 ? 1.0f : ptx::exp2(parts[i].reference - total.reference);
      total.sum += weights[i] * parts[i].sum;
    }
    return total;
  }

  template <class T>
  DEVICE void store(const Row& row, T* to, u32 stage, const float (&weights)[kTeamWarps], float factor) const {
    const u32 first_stage = stage - warp % kTeamWarps * kRingBytes;
    UNROLL for (int first = 0; first < kHeadSize / 4; first += kRowThreads) {
      const int chunk = first + thread % kRowThreads;
      if (kRowThreads > kHeadSize / 4 && chunk >= kHeadSize / 4) break;
      const u32 at = Sums::spilled_at(first_stage, thread / kRowThreads, chunk * 4);
      float4 sum = {};
      UNROLL for (int i = 0; i < kTeamWarps; ++i) add_weighted(sum, weights[i], ptx::shared_at<float4>(at + i * kRingBytes));
      row.store(to, chunk, sum, factor);
    }
  }
};

template <int kTeamWarps = 1>
DEVICE void finish(const AttentionParams& p, const Piece& piece, int warp, const Softmax (&softmax)[kRowTiles],
                   const Sums& sums, u32 stage) {
  if constexpr (kTeamWarps < kDecodeWarps) {
    if (1 << piece.unit.team_shift != kTeamWarps) return finish<2 * kTeamWarps>(p, piece, warp, softmax, sums, stage);
  }
  Epilogue<kTeamWarps>(p, piece, warp).run(softmax, sums, stage);
}

}  // namespace decode
