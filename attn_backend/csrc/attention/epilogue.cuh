// The epilogue of the kernels that use mma. It combines a team's warps through shared memory, eight
// rows in a pass, and stores the output or a partial result.
#pragma once
#include "kv/format.cuh"
#include "pipeline/barriers.cuh"
#include "schedule/merge.cuh"
#include "schedule/team.cuh"

// Shared memory starts with RowTotal[warp][8], and then a word for each possible team.
constexpr int epilogue_bytes(int warps) { return warps * (8 * sizeof(RowTotal) + 2 * sizeof(u32)); }

// A team at the end of a work item. If the tile is split, the team is also its merger.
//
// `Area` says that each of `kWarps` warps has `kRows` rows, and leaves eight of them as floats at
// `at(stage, row, column)`, `kWarpBytes` after the warp before. Teams have a KV head each, or with
// `kTeamsShareHead` the successive rows of one.
template <class Area>
class TeamEpilogue {
  const AttentionParams& p;
  const WorkItem& item;
  const Team team;
  const int kv_head, row_in_pass;

  float descale, first_sink;
  int first_part;

 public:
  static constexpr int kLeastRowShift = 2;
  const int merger_id, passes, row_shift, thread_in_row;

  // Built ahead of the main loop, which hides the latency of its loads.
  DEVICE TeamEpilogue(const AttentionParams& p, const WorkItem& item, Team team)
      : p(p),
        item(item),
        team(team),
        kv_head(item.tile.rows.kv_head + (Area::kTeamsShareHead ? 0 : team.index)),
        row_in_pass((team.member * 32 + lane_index()) / 4 >> team.shift),
        merger_id(team.index),
        passes(least(ceil_div(rows_from_first(), 8), Area::kRows / 8)),
        row_shift(2 + team.shift),
        thread_in_row(lane_index() & ((1 << row_shift) - 1)) {
    first_part = first_part_of(p, item.tile.rows);
    descale = partials().are_parts() ? 1.0f : value_scale(p, item.tile.rows.request, kv_head);
    first_sink = sink_logit(p, row(0).head);
  }

  // `spill(pass, total_of)` must leave eight rows' outputs in `stage`, and set `total_of(row)`.
  template <class Spill>
  DEVICE void run(u32 stage, bool can_wait, Spill spill) const {
    NO_UNROLL
    for (int pass = 0; pass < passes; ++pass) {
      const float whole_sink = is_whole() ? sink(pass) : -infinity();
      spill(pass, [&](int row) -> RowTotal& { return total_of(team.member, row); });
      sync();
      // A rotation shuffles, so it needs the lanes without a row too.
      if (ValueFormat::kRotated || row(pass).exists)
        combine(pass, stage - team.member * Area::kWarpBytes, whole_sink);
      sync();
    }
    if (!is_whole()) partials().arrive_and_merge(*this, can_wait);
  }

  DEVICE Row row(int pass) const {
    return {p, item.tile.rows, kv_head, first_row() + pass * 8 + row_in_pass};
  }
  DEVICE int slot_row(int pass) const { return team.index * Area::kRows + pass * 8 + row_in_pass; }
  DEVICE float sink(int pass) const {
    // A GQA group that divides eight puts the same heads in every eight rows.
    const bool same_heads = pass == 0 || (p.group_size <= 8 && __popc(p.group_size) == 1);
    return same_heads ? first_sink : sink_logit(p, row(pass).head);
  }

  template <class Function>
  DEVICE u32 broadcast(Function function) const {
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
    const int rows = item.tile.rows.tokens * p.group_size;
    return Area::kTeamsShareHead ? max(rows - first_row(), 0) : rows;
  }
  DEVICE PartialResults partials() const { return {p, item.split, 0, first_part}; }
  DEVICE bool is_whole() const { return item.split.is_whole() && !partials().are_parts(); }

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
      ptx::barrier_sync(Area::kTeamsHaveBarriers ? barrier() : kFirstTeamBarrier,
                        Area::kTeamsHaveBarriers ? 32 << team.shift : 32 * Area::kWarps);
  }

  template <int kTeamWarps = 1>
  DEVICE void combine(int pass, u32 first_stage, float sink) const {
    if constexpr (kTeamWarps < Area::kWarps) {
      if (1 << team.shift != kTeamWarps) return combine<2 * kTeamWarps>(pass, first_stage, sink);
    }
    RowTotal totals[kTeamWarps], total = {kNoLogit, 0};
    float weights[kTeamWarps];
    UNROLL
    for (int i = 0; i < kTeamWarps; ++i) {
      totals[i] = total_of(i, row_in_pass);
      total.reference = fmaxf(total.reference, totals[i].reference);
    }
    UNROLL
    for (int i = 0; i < kTeamWarps; ++i) {
      weights[i] = kTeamWarps == 1 ? 1.0f : ptx::exp2(totals[i].reference - total.reference);
      total.sum += weights[i] * totals[i].sum;
    }
    const Row own = row(pass);

    constexpr int kLanes = 4 * kTeamWarps, kChunks = kValueSize / 4;
    auto for_each_chunk = [&](auto function) {
      UNROLL
      for (int first = 0; first < kChunks; first += kLanes) {
        if (kChunks % kLanes && first + thread_in_row >= kChunks) break;
        function(first / kLanes, first + thread_in_row);
      }
    };
    auto team_sum = [&](int chunk) {
      const u32 at = Area::at(first_stage, row_in_pass, chunk * 4);
      float4 sum = {};
      UNROLL
      for (int i = 0; i < kTeamWarps; ++i)
        add_weighted(sum, weights[i], ptx::shared_at<float4>(at + i * Area::kWarpBytes));
      return sum;
    };

    // Undo the cache's rotation. It is linear, so this holds for partial results too, and the
    // merges need not know of it.
    float rotated[ceil_div(kChunks, kLanes) * 4] = {};
    if constexpr (ValueFormat::kRotated) {
      for_each_chunk([&](int i, int chunk) {
        const float4 sum = team_sum(chunk);
        float* const four = rotated + 4 * i;
        four[0] = sum.x, four[1] = sum.y, four[2] = sum.z, four[3] = sum.w;
      });
      Rotation<kValueSize, 4, kLanes>::back(rotated);
      if (!own.exists) return;
    }
    auto store = [&](auto* to, float factor) {
      for_each_chunk([&](int i, int chunk) {
        const float* const four = rotated + 4 * i;
        own.store(
            to, chunk,
            ValueFormat::kRotated ? float4{four[0], four[1], four[2], four[3]} : team_sum(chunk),
            factor);
      });
    };
    if (is_whole()) {
      const Normaliser normaliser = own.normaliser(total, sink);
      store(own.output(p), normaliser.factor * descale);
      if (thread_in_row == 0) own.store_lse(p, normaliser);
    } else {
      store(partials().output(slot_row(pass), own), descale);
      if (thread_in_row == 0) partials().store_total(slot_row(pass), own, total);
    }
  }
};
