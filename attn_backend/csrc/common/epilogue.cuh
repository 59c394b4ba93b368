// Combines a team's warps through shared memory, eight rows at a time, and stores the result.
#pragma once
#include "common/merge.cuh"
#include "common/team.cuh"

constexpr int kTeamBarriers = 8;  // named barriers 1 to 7

// Shared memory starts with RowTotal[warp][8], and then a word for each possible team.
constexpr int epilogue_bytes(int warps) { return warps * (8 * sizeof(RowTotal) + 2 * sizeof(u32)); }

// A team at the end of a piece. It is also the crew that merges, if the piece is cut.
//
// `Area` says that each of `kWarps` warps has `kRows` rows, and leaves eight of them as floats at
// `at(stage, row, column)`, `kWarpBytes` after the warp before. Teams have a KV head each, or with
// `kTeamsShareHead` the successive rows of one.
template <class Area>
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
        kv_head(piece.unit.kv_head + (Area::kTeamsShareHead ? 0 : team.index)),
        row_in_group((team.member * 32 + lane_index()) / 4 >> team.shift),
        part(team.index),
        row_groups(least(ceil_div(rows_from_first(), 8), Area::kRows / 8)),
        row_shift(2 + team.shift),
        thread_in_row(lane_index() & ((1 << row_shift) - 1)) {
    descale = value_scale(p, piece.unit.request, kv_head);
    first_sink = sink_logit(p, row(0).head);
  }

  // `spill(group, total_of)` is to leave eight rows' sums in `stage`, and set `total_of(row)`.
  template <class Spill>
  DEVICE void run(u32 stage, bool has_time, Spill spill) const {
    NO_UNROLL
    for (int group = 0; group < row_groups; ++group) {
      const float whole_sink = is_whole() ? sink(group) : -infinity();
      spill(group, [&](int row) -> RowTotal& { return total_of(team.member, row); });
      sync();
      if (row(group).exists) combine(group, stage - team.member * Area::kWarpBytes, whole_sink);
      sync();
    }
    if (!is_whole()) Partials{p, piece.split}.finish(*this, has_time);
  }

  DEVICE Row row(int group) const {
    return {p, piece.unit, kv_head, first_row() + group * 8 + row_in_group};
  }
  DEVICE int partial_row(int group) const {
    return team.index * Area::kRows + group * 8 + row_in_group;
  }
  DEVICE float sink(int group) const {
    // A group that divides eight puts the same heads in every eight rows.
    const bool same_heads = group == 0 || (p.group_size <= 8 && __popc(p.group_size) == 1);
    return same_heads ? first_sink : sink_logit(p, row(group).head);
  }

  template <class Function>
  DEVICE u32 agree(Function function) const {
    u32& result = ptx::shared_at<u32>(ptx::shared_base() + Area::kWarps * 8 * sizeof(RowTotal) +
                                      barrier() * sizeof(u32));
    if (team.member == 0) {
      const u32 value = function();
      if (lane_index() == 0) result = value;
    }
    sync();
    return uniform(result);
  }

 private:
  DEVICE int first_row() const { return Area::kTeamsShareHead ? team.index * Area::kRows : 0; }
  DEVICE int rows_from_first() const {
    const int rows = piece.unit.tokens * p.group_size;
    return Area::kTeamsShareHead ? max(rows - first_row(), 0) : rows;
  }
  DEVICE bool is_whole() const { return piece.split.pieces == 1; }

  DEVICE RowTotal& total_of(int member, int row) const {
    return ptx::shared_at<RowTotal>(
        ptx::shared_base() + (((team.index << team.shift) + member) * 8 + row) * sizeof(RowTotal));
  }

  // Teams of different sizes can be at their barriers together, so each possible team has its own.
  DEVICE int barrier() const { return (Area::kWarps >> team.shift) + team.index; }

  DEVICE void sync() const {
    __syncwarp();
    // A barrier chosen at run time reserves all sixteen, which on some cards is a whole SM's.
    if (team.shift > 0)
      ptx::barrier_sync(Area::kTeamsHaveBarriers ? barrier() : 1,
                        Area::kTeamsHaveBarriers ? 32 << team.shift : 32 * Area::kWarps);
  }

  template <int kTeamWarps = 1>
  DEVICE void combine(int group, u32 first_stage, float sink) const {
    if constexpr (kTeamWarps < Area::kWarps) {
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

    auto store = [&](auto* to, float factor) {
      UNROLL
      for (int first = 0; first < kValueSize / 4; first += 4 * kTeamWarps) {
        const int chunk = first + thread_in_row;
        if (kValueSize / 4 % (4 * kTeamWarps) && chunk >= kValueSize / 4) break;
        const u32 at = Area::at(first_stage, row_in_group, chunk * 4);
        float4 sum = {};
        UNROLL
        for (int i = 0; i < kTeamWarps; ++i)
          add_weighted(sum, weights[i], ptx::shared_at<float4>(at + i * Area::kWarpBytes));
        own.store(to, chunk, sum, factor);
      }
    };
    if (is_whole()) {
      const Normaliser normaliser = own.normaliser(total, sink);
      store(own.output(p), normaliser.factor * descale);
      if (thread_in_row == 0) own.store_lse(p, normaliser);
    } else {
      const Partials partials{p, piece.split};
      store(partials.values(piece.split.index, partial_row(group)), descale);
      if (thread_in_row == 0) *partials.total(piece.split.index, partial_row(group)) = total;
    }
  }
};
