// One warp's part of one piece. The main loop has no registers to spare, so this lives in shared
// memory and is read where it is needed.
#pragma once
#include "common/paging.cuh"
#include "common/row.cuh"
#include "common/team.cuh"

namespace tiled {

struct alignas(16) Task {
  Piece piece;
  Span seen, clear;  // by any of the warp's rows, and by all
  Span wanted;       // by any row of the piece
  int top_key, key_stride;
  int kv_head;
  alignas(16) KeyPlace places[32];  // of the keys that the warp copies next

  DEVICE int key(int step) const { return top_key + step * key_stride; }

  template <class Path>
  DEVICE void open(const AttentionParams& p, const Piece& next, int warp) {
    __syncwarp();
    if (lane_index() == 0) {
      const Unit& unit = next.unit;
      const Team team = Path::team(unit, warp);
      const Mask mask(unit, p.window_left, p.window_right);
      const int first_token = token_of_row(p, Path::first_row(warp));
      const int last_token =
          min(token_of_row(p, Path::first_row(warp) + Path::kRows - 1), unit.live_tokens - 1);
      piece = next;
      seen = mask.seen_by_any(first_token, last_token);
      clear = mask.seen_by_all(first_token, last_token);
      top_key = team.top_key(unit, Path::kKeys);
      key_stride = team.key_stride(Path::kKeys);
      kv_head = unit.kv_head + (Path::kTeamsShareHead ? 0 : team.index);
      const Span any = mask.seen_by_any(0, unit.live_tokens - 1);
      const int begin = max(any.begin, unit.first_key);
      wanted = {begin, max(any.end, begin)};
    }
    __syncwarp();
  }
};

}  // namespace tiled
