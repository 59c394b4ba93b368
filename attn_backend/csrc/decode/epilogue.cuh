// Combines a team's warps through shared memory, eight rows at a time, and stores the result.
#pragma once
#include "common/merge.cuh"
#include "decode/products.cuh"

namespace decode {

constexpr int kTeamBarriers = 8;  // named barriers 1 to 7

// A team at the end of a piece. It is also the crew that merges, if the piece is cut.
class Epilogue {
  const AttentionParams& p;
  const Piece& piece;
  const Team team;
  const int kv_head, row_in_group;

  float descale, first_sink;

 public:
  static constexpr int kLeastRowShift = 2;
  const int part, row_groups, row_shift, thread_in_row;

  // Built ahead of the main loop, which hides the latency of its loads.
  DEVICE Epilogue(const AttentionParams& p, const Piece& piece, Team team)
      : p(p),
        piece(piece),
        team(team),
        kv_head(piece.unit.kv_head + team.index),
        row_in_group((team.member * 32 + lane_index()) / 4 >> team.shift),
        part(team.index),
        row_groups(least(ceil_div(piece.unit.tokens * p.group_size, 8), kRowBlocks)),
        row_shift(2 + team.shift),
        thread_in_row(lane_index() & ((1 << row_shift) - 1)) {
    descale = value_scale(p, piece.unit.request, kv_head);
    first_sink = sink_logit(p, row(0).head);
  }

  // All warps have run the same number of steps, so `stage` is free in each one's ring.
  DEVICE void run(const Softmax (&softmax)[kRowTiles], const Sums& sums, u32 stage,
                  bool has_time) const {
    NO_UNROLL
    for (int group = 0; group < row_groups; ++group) {
      const float whole_sink = is_whole() ? sink(group) : -infinity();
      UNROLL
      for (int block = 0; block < kRowBlocks; ++block) {
        if (block != group) continue;
        const RowTotal total = softmax[block / 2].total(block % 2);
        if (lane_index() % 4 == 0) total_of(team.member, lane_index() / 4) = total;
        sums.spill(block, stage);
      }
      sync();
      if (row(group).exists) combine(group, stage - team.member * kRingBytes, whole_sink);
      sync();
    }
    if (!is_whole()) Partials{p, piece.split}.finish(*this, has_time, descale);
  }

  DEVICE Row row(int group) const { return {p, piece.unit, kv_head, group * 8 + row_in_group}; }
  DEVICE int partial_row(int group) const {
    return team.index * kDecodeRows + group * 8 + row_in_group;
  }
  DEVICE float sink(int group) const {
    // A group that divides eight puts the same heads in every eight rows.
    const bool same_heads = group == 0 || (p.group_size <= 8 && __popc(p.group_size) == 1);
    return same_heads ? first_sink : sink_logit(p, row(group).head);
  }

  template <class Function>
  DEVICE u32 agree(Function function) const {
    u32& result = ptx::shared_at<u32>(kVerdicts + barrier() * sizeof(u32));
    if (team.member == 0) {
      const u32 value = function();
      if (lane_index() == 0) result = value;
    }
    sync();
    return uniform(result);
  }

 private:
  DEVICE bool is_whole() const { return piece.split.pieces == 1; }

  DEVICE RowTotal& total_of(int member, int row) const {
    return ptx::shared_at<RowTotal>(kTotals + (((team.index << team.shift) + member) * 8 + row) *
                                                  sizeof(RowTotal));
  }

  // Teams of different sizes can be at their barriers together, so each possible team has its own.
  DEVICE int barrier() const { return (kDecodeWarps >> team.shift) + team.index; }

  DEVICE void sync() const {
    __syncwarp();
    if (team.shift > 0) ptx::barrier_sync(barrier(), 32 << team.shift);
  }

  template <int kTeamWarps = 1>
  DEVICE void combine(int group, u32 first_stage, float sink) const {
    if constexpr (kTeamWarps < kDecodeWarps) {
      if (1 << team.shift != kTeamWarps) return combine<2 * kTeamWarps>(group, first_stage, sink);
    }
    RowTotal parts[kTeamWarps], total = {kNoLogit, 0};
    float weights[kTeamWarps];
    UNROLL
    for (int i = 0; i < kTeamWarps; ++i) {
      parts[i] = total_of(i, row_in_group);
      total.reference = fmaxf(total.reference, parts[i].reference);
    }
    UNROLL
    for (int i = 0; i < kTeamWarps; ++i) {
      weights[i] = kTeamWarps == 1 ? 1.0f : ptx::exp2(parts[i].reference - total.reference);
      total.sum += weights[i] * parts[i].sum;
    }
    const Row own = row(group);
    const Normaliser normaliser = own.normaliser(total, sink);

    auto store = [&](auto* to, float factor) {
      UNROLL
      for (int first = 0; first < kHeadSize / 4; first += 4 * kTeamWarps) {
        const int chunk = first + thread_in_row;
        if (4 * kTeamWarps > kHeadSize / 4 && chunk >= kHeadSize / 4) break;
        const u32 at = Sums::spilled_at(first_stage, row_in_group, chunk * 4);
        float4 sum = {};
        UNROLL
        for (int i = 0; i < kTeamWarps; ++i)
          add_weighted(sum, weights[i], ptx::shared_at<float4>(at + i * kRingBytes));
        own.store(to, chunk, sum, factor);
      }
    };
    if (is_whole()) {
      store(own.output(p), normaliser.factor * descale);
      if (thread_in_row == 0) own.store_lse(p, normaliser);
    } else {
      const Partials partials{p, piece.split};
      store(partials.values(piece.split.index, partial_row(group)), normaliser.factor);
      if (thread_in_row == 0) *partials.lse(piece.split.index, partial_row(group)) = normaliser.lse;
    }
  }
};

}  // namespace decode
