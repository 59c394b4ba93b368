// Keys in pages. The origin is a row of the block table.
#pragma once
#include "kv/place.cuh"
#include "ptx/memory.cuh"

struct PagedKeys {
  DEVICE static KeyPlace locate(const AttentionParams& p, int origin, int key) {
    return {ptx::load(entry(p, origin, key)), key - column(p, key) * p.page_size};
  }

  DEVICE static void prefetch(const AttentionParams& p, int origin, int key) {
    ptx::prefetch_to_l2(entry(p, origin, key));
  }

 private:
  DEVICE static int column(const AttentionParams& p, int key) {
    return u32(key) / u32(p.page_size);
  }

  DEVICE static const int* entry(const AttentionParams& p, int origin, int key) {
    return p.block_table + i64(origin) * p.table_stride + column(p, key);
  }
};
