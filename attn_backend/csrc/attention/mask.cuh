// Which keys a query sees. Tile ranges, loads and masks all derive from `Mask::visible`.
#pragma once
#include "schedule/work.cuh"

class Mask {
  Span valid;
  int diagonal, live_tokens;
  int left, right;  // the window; a side with no bound is longer than any request

 public:
  // `p` is the parameters of the planner or of an attention kernel.
  template <class Params>
  DEVICE Mask(const Params& p, const WorkTile& work)
      : valid(work.keys.valid),
        diagonal(work.rows.diagonal),
        live_tokens(work.rows.live_tokens),
        left(p.window_left),
        right(p.window_right) {}

  DEVICE Mask(Span valid, int diagonal, int left, int right)
      : valid(valid), diagonal(diagonal), live_tokens(0), left(left), right(right) {}

  // `token` counts from the work tile's first. Neither end may move back as `token` grows.
  DEVICE Span visible(int token) const {
    return {max(valid.begin, diagonal + token - left),
            min(valid.end, diagonal + token + right + 1)};
  }

  DEVICE Span seen_by_any(int first_token, int last_token) const {
    return last_token < first_token ? Span{0, 0}
                                    : Span{visible(first_token).begin, visible(last_token).end};
  }

  DEVICE Span seen_by_any() const { return seen_by_any(0, live_tokens - 1); }

  DEVICE Span seen_by_all(int first_token, int last_token) const {
    return {visible(last_token).begin, visible(first_token).end};
  }
};
