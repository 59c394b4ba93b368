// The cache write, fused into the decode path: a warp stores the new tokens that it is about to
// read, so it waits for no other.
//
// A request that starts in this batch may also hold a page that another's new tokens are filling.
// The planner lists such *contended* tokens, and every warp stores those before it reads anything.
// All store the same bytes, so their order does not matter.
#pragma once
#include "kv/format.cuh"
#include "kv/place.cuh"
#include "ptx/memory.cuh"

DEVICE const char* new_row(const AttentionParams& p, bool is_key, u32 token, u32 kv_head) {
  return is_key ? p.new_k + token * p.new_k_token_stride + kv_head * p.new_k_head_stride
                : p.new_v + token * p.new_v_token_stride + kv_head * p.new_v_head_stride;
}

DEVICE char* cached_row(const AttentionParams& p, bool is_key, u32 slot, u32 kv_head) {
  const KeyPlace at = {int(slot / u32(p.page_size)), int(slot % u32(p.page_size))};
  return const_cast<char*>(is_key ? key_tensor(p).row(at, kv_head)
                                  : value_tensor(p).row(at, kv_head));
}

template <class Keys, class Values>
DEVICE void write_scaled_rows(const AttentionParams& p, int first_token, int count, u32 kv_head) {
  using KeyRow = ScaledRow<Keys, kHeadSize>;
  using ValueRow = ScaledRow<Values, kValueSize>;
  static_assert(KeyRow::kLanes == ValueRow::kLanes);
  NO_UNROLL
  for (int first = 0; first < count; first += KeyRow::kWarpRows) {
    const int index = first + lane_index() / KeyRow::kLanes;
    const u32 token = first_token + min(index, count - 1);
    const uint4 key = KeyRow::load_new(new_row(p, true, token, kv_head), true);
    const uint4 value = ValueRow::load_new(new_row(p, false, token, kv_head), true);
    const i64 slot = ptx::load(p.slots + token);
    auto store = [&](auto row, bool is_key, uint4 chunk) {
      float values[8];
      p.new_tokens_are_bf16 ? ptx::unpack<bf16>(chunk, values) : ptx::unpack<f16>(chunk, values);
      row.store(cached_row(p, is_key, slot, kv_head), index < count && slot >= 0, values);
    };
    store(KeyRow{}, true, key);
    store(ValueRow{}, false, value);
  }
}

template <class T>
DEVICE void write_rows(const AttentionParams& p, int first_token, int count, u32 kv_head) {
  constexpr u32 kKeyChunks = kHeadSize / 8, kChunks = kKeyChunks + kValueSize / 8;
  NO_UNROLL
  for (int i = lane_index(); i < count * int(kChunks); i += 32) {
    const u32 token = first_token + i / kChunks;
    const bool is_key = i % kChunks < kKeyChunks;
    const u32 chunk = i % kChunks - (is_key ? 0 : kKeyChunks);
    const char* from = new_row(p, is_key, token, kv_head);
    const uint4 data = ptx::load(reinterpret_cast<const uint4*>(from) + chunk);
    const float* descales = is_key ? p.k_descale : p.v_descale;
    const int stride = is_key ? p.k_descale_head_stride : p.v_descale_head_stride;
    const float descale =
        CacheFormat::kQuantised && descales ? ptx::load(descales + kv_head * stride) : 1.0f;
    const i64 slot = ptx::load(p.slots + token);
    if (slot < 0) continue;
    char* const row = cached_row(p, is_key, slot, kv_head);
    if (CacheFormat::kQuantised && p.new_tokens_are_bf16)
      store_quantised<bf16, T>(row, chunk, data, descale);
    else
      store_quantised<f16, T>(row, chunk, data, descale);
  }
}

// A whole warp stores one KV head of `count` consecutive tokens.
template <class Keys = Cache>
DEVICE void write_new_tokens(const AttentionParams& p, int first_token, int count, u32 kv_head) {
  if constexpr (Format<Keys>::kScaled)
    write_scaled_rows<Keys, ValueCache>(p, first_token, count, kv_head);
  else
    write_rows<Keys>(p, first_token, count, kv_head);
  __syncwarp();
}

// Reads only the plan.
DEVICE int count_contended_tokens(const AttentionParams& p) {
  return kWritesCache && p.slots ? ptx::load(p.contended_tokens) : 0;
}
