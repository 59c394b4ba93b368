// The output of a warp that holds sixteen rows, laid out like scores.
#pragma once
#include "schedule/merge.cuh"

// Stores the lane's part of one of its two rows, straight from registers.
template <int kColumns, class T>
DEVICE void store_half(T* row, const float* sums, int half, float factor) {
  UNROLL
  for (int i = 0; i < kColumns / 4; i += 2) {
    const float2 pair = {sums[score_index(half, i)] * factor,
                         sums[score_index(half, i + 1)] * factor};
    const int at = i * 2 + lane_index() % 4;
    if constexpr (same<T, float>)
      reinterpret_cast<float2*>(row)[at] = pair;
    else if constexpr (same<T, e4m3>)
      reinterpret_cast<u16*>(row)[at] = ptx::pack_e4m3(pair.x, pair.y);
    else
      reinterpret_cast<u32*>(row)[at] = ptx::pack<T>(pair.x, pair.y);
  }
}

// The warp as the merger of those rows; see `arrive_and_merge`. `sink_of` takes a row's index in
// the tile.
template <class SinkOf>
struct MergingWarp {
  static constexpr int row_shift = 3, kLeastRowShift = row_shift;
  const AttentionParams& p;
  const QueryRows& rows;
  int first_row, merger_id;
  SinkOf sink_of;
  int most_rows = 16;
  int thread_in_row = lane_index() % 8;
  int passes =
      min(ceil_div(max(uniform(rows.tokens) * p.group_size - first_row, 0), 4), most_rows / 4);

  DEVICE int slot_row(int pass) const { return first_row + pass * 4 + lane_index() / 8; }
  DEVICE Row row(int pass) const { return {p, rows, rows.kv_head, slot_row(pass)}; }
  DEVICE float sink(int pass) const { return sink_of(slot_row(pass)); }

  template <class Function>
  DEVICE u32 broadcast(Function function) const {
    __syncwarp();
    const u32 result = function();
    __syncwarp();
    return result;
  }
};
