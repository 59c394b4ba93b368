// Which keys a query sees. Tile ranges, loads and masks all derive from `Mask::visible`.
#pragma once
#include "common/work.cuh"

struct Span {
  int begin, end;

  DEVICE bool holds(int key) const { return key >= begin && key < end; }
  DEVICE bool covers(int key, int count) const { return key >= begin && key + count <= end; }
  DEVICE bool meets(int key, int count) const { return max(key, begin) < min(key + count, end); }
};

struct Mask {
  Span keys;
  int diagonal;
  int left, right;  // an open side is a reach longer than any request

  DEVICE Mask(const Unit& unit, int left, int right)
      : keys{unit.key_begin, unit.key_end}, diagonal(unit.diagonal), left(left), right(right) {}

  // `token` counts from the unit's first.
  DEVICE Span visible(int token) const {
    return {max(keys.begin, diagonal + token - left), min(keys.end, diagonal + token + right + 1)};
  }

  DEVICE Span seen_by_any(int first_token, int last_token) const {
    return last_token < first_token ? Span{0, 0}
                                    : Span{visible(first_token).begin, visible(last_token).end};
  }

  DEVICE Span seen_by_all(int first_token, int last_token) const {
    return {visible(last_token).begin, visible(first_token).end};
  }
};
