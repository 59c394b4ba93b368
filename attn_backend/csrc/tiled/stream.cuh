// Streams a piece's K and V tiles in turn: each travels while the other is multiplied.
#pragma once
#include "tiled/copy.cuh"

namespace tiled {

template <class Path>
class Stream {
  // A warp copies consecutive keys of each tile, in runs that never cross a page.
  static constexpr int kOwnKeys = Path::kKeys / (Path::kTeamsShareHead ? Path::kWarps : 1);
  static constexpr int kRunKeys = least(kOwnKeys, kGroupKeys), kRuns = kOwnKeys / kRunKeys;
  static constexpr int kStepsPerLookup = 32 / kRuns;
  static_assert(Path::kSlots == 2 || !kCopiesAsync);

  const AttentionParams& p;
  const int warp;
  Task& task;
  RowCopy<Cache, Operand, kOwnKeys, kHeadSize> key_copy;
  RowCopy<Cache, Operand, kOwnKeys, kValueSize> value_copy;

 public:
  DEVICE Stream(const AttentionParams& p, int warp) : p(p), warp(warp), task(task_of(warp)) {
    start_keys(0);
  }

  // Waits for a step's keys, which stay until `values`.
  DEVICE u32 keys(int step) {
    if (Path::kSlots == 1) Path::sync();
    key_copy.land(own_keys());
    Path::sync();
    value_copy.start(own_values(),
                     source(step, p.v, p.v_page_stride, p.v_token_stride, p.v_head_stride));
    return Path::keys(warp);
  }

  // Waits for its values, which stay until `keys`.
  DEVICE u32 values(int step, bool last) {
    if (Path::kSlots == 1) Path::sync();
    value_copy.land(own_values());
    Path::sync();
    // Past the end, a copy into registers reads nothing. Skipping it would keep the old ones alive.
    if (!kCopiesAsync || !last) start_keys(step + 1);
    return Path::values(warp);
  }

 private:
  DEVICE int own_row() const { return Path::kTeamsShareHead ? warp * kOwnKeys : 0; }
  DEVICE u32 own_keys() const { return Path::keys(warp) + own_row() * kKeyPitch; }
  DEVICE u32 own_values() const { return Path::values(warp) + own_row() * kValuePitch; }

  DEVICE void start_keys(int step) {
    if (u32(step) % kStepsPerLookup == 0) look_up(step);
    key_copy.start(own_keys(),
                   source(step, p.k, p.k_page_stride, p.k_token_stride, p.k_head_stride));
  }

  // One trip to the block table serves many steps, a run to a lane.
  DEVICE void look_up(int step) {
    const Unit& unit = task.piece.unit;
    const int lane = lane_index();
    const int first = task.key(step + lane / kRuns) + own_row() + lane % kRuns * kRunKeys;
    task.places[lane] = task.wanted.meets(first, kRunKeys)
                            ? locate(p, unit.request, unit.key_base, first)
                            : KeyPlace{};
    __syncwarp();
  }

  struct Source {
    const char* runs[kRuns];
    i64 token_stride;
    u32 from_begin, width;

    DEVICE SourceRow operator()(int first, u32 offset) const {
      return {runs[first / kRunKeys] + offset * token_stride + first % kRunKeys * token_stride,
              from_begin + offset + first < width};
    }
  };

  DEVICE Source source(int step, const char* base, i64 page_stride, i64 token_stride,
                       i64 head_stride) const {
    const Span wanted = task.wanted;
    Source rows = {{},
                   token_stride,
                   u32(task.key(step) + own_row() - wanted.begin),
                   u32(wanted.end - wanted.begin)};
    UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const KeyPlace at = task.places[u32(step) % kStepsPerLookup * kRuns + run];
      rows.runs[run] = base + u32(at.page) * page_stride + u32(at.token) * token_stride +
                       u32(task.kv_head) * head_stride;
    }
    return rows;
  }
};

}  // namespace tiled
