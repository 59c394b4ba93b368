// The cache write, fused into a step of decodes: a warp stores the new tokens that it is about to
// read, so it waits for no other.
//
// A request that starts in this step may also hold a page that another's new tokens are filling.
// The planner lists such *contended* tokens, and every warp stores those before it reads anything.
// All store the same bytes, so their order does not matter.
#pragma once
#include "kv/format.cuh"
#include "kv/place.cuh"
#include "ptx/memory.cuh"

// A whole warp stores one KV head of `count` consecutive tokens.
DEVICE void write_new_tokens(const AttentionParams& p, int first_token, int count, u32 kv_head) {
  constexpr u32 kKeyChunks = kHeadSize / 8, kChunks = kKeyChunks + kValueSize / 8;
  NO_UNROLL
  for (int i = lane_index(); i < count * int(kChunks); i += 32) {
    const u32 token = first_token + i / kChunks;
    const bool is_key = i % kChunks < kKeyChunks;
    const u32 chunk = i % kChunks - (is_key ? 0 : kKeyChunks);
    const char* from = is_key
                           ? p.new_k + token * p.new_k_token_stride + kv_head * p.new_k_head_stride
                           : p.new_v + token * p.new_v_token_stride + kv_head * p.new_v_head_stride;
    const uint4 data = ptx::load(reinterpret_cast<const uint4*>(from) + chunk);
    const float* descales = is_key ? p.k_descale : p.v_descale;
    const int stride = is_key ? p.k_descale_head_stride : p.v_descale_head_stride;
    const float descale =
        CacheFormat::kQuantised && descales ? ptx::load(descales + kv_head * stride) : 1.0f;
    const i64 slot = ptx::load(p.slots + token);
    if (slot < 0) continue;
    const KeyPlace at = {int(u32(slot) / u32(p.page_size)), int(u32(slot) % u32(p.page_size))};
    char* const row = const_cast<char*>(is_key ? key_tensor(p).row(at, kv_head)
                                               : value_tensor(p).row(at, kv_head));
    if (CacheFormat::kQuantised && p.new_tokens_are_bf16)
      store_quantised<bf16, Cache>(row, chunk, data, descale);
    else
      store_quantised<f16, Cache>(row, chunk, data, descale);
  }
  __syncwarp();
}

// Reads only the plan.
DEVICE int count_contended_tokens(const AttentionParams& p) {
  return kWritesCache && p.slots ? ptx::load(p.contended_tokens) : 0;
}

DEVICE void write_contended_tokens(const AttentionParams& p, int count) {
  NO_UNROLL
  for (u32 i = 0; i < count * p.kv_heads; ++i)
    write_new_tokens(p, ptx::load(p.contended_tokens + 1 + i / p.kv_heads), 1, i % p.kv_heads);
}
