// Streams a piece's K and V tiles in turn: each travels while the other is multiplied.
#pragma once
#include "common/paging.cuh"
#include "tiled/copy.cuh"

namespace tiled {

template <class Path>
class Stream {
  // A warp copies consecutive keys of each tile, in runs that never cross a page.
  static constexpr int kOwnKeys = Path::kKeys / (Path::kTeamsShareHead ? Path::kWarps : 1);
  static constexpr int kRunKeys = least(kOwnKeys, kGroupKeys), kRuns = kOwnKeys / kRunKeys;
  static_assert(Path::kSlots == 2 || !kCopiesAsync);

  const AttentionParams& p;
  const Unit& unit;
  const int warp, kv_head, key_stride;
  Span wanted;
  int key;  // the first of this warp's in the tile that started last

  // One trip to the block table serves many tiles: each lane holds the place of one run.
  KeyPlace places;
  int runs_used;

  RowCopy<Cache, Operand, kOwnKeys, kHeadSize> key_copy;
  RowCopy<Cache, Operand, kOwnKeys, kValueSize> value_copy;

 public:
  DEVICE Stream(const AttentionParams& p, const Unit& unit, int warp, int kv_head, int first_key,
                int key_stride)
      : p(p),
        unit(unit),
        warp(warp),
        kv_head(kv_head),
        key_stride(key_stride),
        key(first_key + own_row()) {
    wanted = Mask(unit, p.window_left, p.window_right).seen_by_any(0, unit.live_tokens - 1);
    wanted.end = max(min(wanted.end, unit.first_key + unit.steps * key_stride), wanted.begin);
    look_up();
    start_keys();
  }

  // Waits for the next tile of keys, which stays until `values`.
  DEVICE u32 keys() {
    if (Path::kSlots == 1) Path::sync();
    key_copy.land(own_keys());
    Path::sync();
    value_copy.start(own_values(), source(p.v, p.v_page_stride, p.v_token_stride, p.v_head_stride));
    return Path::keys(warp);
  }

  // Waits for their values, which stay until `keys`.
  DEVICE u32 values(bool last) {
    if (Path::kSlots == 1) Path::sync();
    value_copy.land(own_values());
    Path::sync();
    key += key_stride;
    runs_used += kRuns;
    if (runs_used == 32) look_up();
    // Past the end, a copy into registers reads nothing. Skipping it would keep the old ones alive.
    if (!kCopiesAsync || !last) start_keys();
    return Path::values(warp);
  }

 private:
  DEVICE int own_row() const { return Path::kTeamsShareHead ? warp * kOwnKeys : 0; }
  DEVICE u32 own_keys() const { return Path::keys(warp) + own_row() * kKeyPitch; }
  DEVICE u32 own_values() const { return Path::values(warp) + own_row() * kValuePitch; }

  DEVICE void look_up() {
    const int first = key + lane_index() / kRuns * key_stride + lane_index() % kRuns * kRunKeys;
    places =
        wanted.meets(first, kRunKeys) ? locate(p, unit.request, unit.key_base, first) : KeyPlace{};
    runs_used = 0;
  }

  DEVICE void start_keys() {
    key_copy.start(own_keys(), source(p.k, p.k_page_stride, p.k_token_stride, p.k_head_stride));
  }

  struct Source {
    const char* runs[kRuns];
    i64 token_stride;
    u32 from_begin, width;

    DEVICE SourceRow operator()(int first, int offset) const {
      return {runs[first / kRunKeys] + u32(offset) * token_stride + first % kRunKeys * token_stride,
              from_begin + offset + first < width};
    }
  };

  DEVICE Source source(const char* base, i64 page_stride, i64 token_stride, i64 head_stride) const {
    Source rows = {{}, token_stride, u32(key - wanted.begin), u32(wanted.end - wanted.begin)};
    UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const u32 page = __shfl_sync(kAllLanes, places.page, runs_used + run);
      const u32 token = __shfl_sync(kAllLanes, places.token, runs_used + run);
      rows.runs[run] =
          base + page * page_stride + token * token_stride + u32(kv_head) * head_stride;
    }
    return rows;
  }
};

}  // namespace tiled
