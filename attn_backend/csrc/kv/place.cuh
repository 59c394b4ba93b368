// Where a key's row lies in k, and its value's in v. Both are [page, token, head, column].
#pragma once
#include "params.cuh"

struct KeyPlace {
  int page, token;
};

// k or v, with strides in bytes.
struct KvTensor {
  const char* base;
  i64 page_stride, token_stride, head_stride;

  DEVICE const char* row(KeyPlace at, int kv_head) const {
    return base + u32(at.page) * page_stride + u32(at.token) * token_stride +
           u32(kv_head) * head_stride;
  }
};

DEVICE KvTensor key_tensor(const AttentionParams& p) {
  return {p.k, p.k_page_stride, p.k_token_stride, p.k_head_stride};
}

DEVICE KvTensor value_tensor(const AttentionParams& p) {
  return {p.v, p.v_page_stride, p.v_token_stride, p.v_head_stride};
}
