// Finds a group of keys in any of the three layouts.
#pragma once
#include "common/params.cuh"

struct KeyPlace {
  int page, token;
};

DEVICE int table_column(const AttentionParams& p, int key) { return u32(key) / u32(p.page_size); }

DEVICE const int* table_entry(const AttentionParams& p, int request, int column) {
  return p.block_table + i64(request) * p.table_stride + column;
}

DEVICE KeyPlace locate(const AttentionParams& p, int request, int key_base, int key) {
  if (!p.block_table) return {p.padded_keys ? request : 0, key_base + key};
  const int column = table_column(p, key);
  return {ptx::load(table_entry(p, request, column)), key - column * p.page_size};
}
