// Finds a group of keys in any of the three layouts.
#pragma once
#include "common/params.cuh"

struct KeyPlace {
  int page, token;
};

DEVICE KeyPlace locate(const AttentionParams& p, int request, int key_base, int key) {
  if (!p.block_table) return {p.padded_keys ? request : 0, key_base + key};
  const int column = u32(key) / u32(p.page_size);
  return {ptx::load(p.block_table + i64(request) * p.table_stride + column), key - column * p.page_size};
}
