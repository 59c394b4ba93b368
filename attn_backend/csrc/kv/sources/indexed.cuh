// Keys in the slots that a query lists. The origin is the query's row of the lists, which take the
// block table's place. Each key has a place of its own, so this source has no runs.
//
// The lists may come from the previous kernel, so they must not be read before it has ended.
#pragma once
#include "kv/place.cuh"
#include "ptx/memory.cuh"

struct IndexedKeys {
  // The slot that the query lists for `key`, or -1. Loaders ask a tile ahead, to hide the load.
  DEVICE static u32 slot(const AttentionParams& p, const KeyRange& keys, int key) {
    const int* const entry = p.block_table + i64(keys.origin) * p.table_stride + key;
    return keys.valid.holds(key) ? ptx::load(entry) : -1;
  }

  DEVICE static bool exists(const AttentionParams& p, u32 slot) {
    return slot < u32(p.cache_slots);
  }

  // A slot's row in the latent cache, which has one head. An absent key gets slot 0's address.
  DEVICE static const char* row(const AttentionParams& p, u32 slot) {
    const u32 known = exists(p, slot) ? slot : 0;
    return key_tensor(p).row({int(known / u32(p.page_size)), int(known % u32(p.page_size))}, 0);
  }
};
