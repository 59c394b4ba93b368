// Key sources: which rows of k and v hold a work tile's keys. The dense loaders ask here. Sparse
// MLA has no runs, and uses sources/indexed.cuh directly.
//
// A source has `locate(p, origin, key)`, which gives the place of a key and of the rest of its run,
// and `prefetch(p, origin, key)`, which brings what `locate` will read into L2. A launch picks its
// source at run time, since a lookup is rare beside the copies that it serves.
#pragma once
#include "kv/sources/contiguous.cuh"
#include "kv/sources/paged.cuh"

// In the order of `KEY_SOURCES` in kernels/cuda/arguments.py.
template <class Function>
DEVICE auto with_key_source(const AttentionParams& p, Function function) {
  return p.key_source == 0 ? function(ContiguousKeys{}) : function(PagedKeys{});
}

// Finds the runs of keys that a work tile needs, and reads nothing about any other.
struct KeyLookup {
  Span wanted;
  int origin;

  // The place of the `count` keys from `key` on, or `absent` if none of them is wanted.
  DEVICE KeyPlace find(const AttentionParams& p, int key, int count, KeyPlace absent = {}) const {
    if (!wanted.meets(key, count)) return absent;
    return with_key_source(p, [&](auto source) { return source.locate(p, origin, key); });
  }
};

DEVICE void prefetch_lookups(const AttentionParams& p, const KeyRange& keys) {
  if (keys.first >= keys.valid.end) return;
  with_key_source(p, [&](auto source) {
    source.prefetch(p, keys.origin, keys.first);
    source.prefetch(p, keys.origin, keys.valid.end - 1);
  });
}
