// Stores new keys and values in their slots, quantised if its format says so. One block per token.
#include "config.cuh"
#include "kv/format.cuh"
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"

// Strides of the descales are in elements, and the others in bytes.
struct WriteParams {
  const i64* slots;
  const char* k;
  const char* v;
  char* k_cache;
  char* v_cache;
  const float* k_descale;
  const float* v_descale;
  i64 k_token_stride;
  i64 k_head_stride;
  i64 v_token_stride;
  i64 v_head_stride;
  i64 k_cache_page_stride;
  i64 k_cache_token_stride;
  i64 k_cache_head_stride;
  i64 v_cache_page_stride;
  i64 v_cache_token_stride;
  i64 v_cache_head_stride;
  int k_descale_stride;
  int v_descale_stride;
  int page_size;
  int kv_heads;
  int k_chunks;  // of eight elements, per head
  int v_chunks;
};

extern "C" __global__ void attn_backend_write_cache(const WriteParams p) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const u32 token = blockIdx.x, head_chunks = p.k_chunks + p.v_chunks;
  const i64 slot = ptx::load(p.slots + token);
  for (u32 i = threadIdx.x; i < p.kv_heads * head_chunks; i += blockDim.x) {
    const u32 head = i / head_chunks;
    const bool is_key = i % head_chunks < p.k_chunks;
    const u32 chunk = i % head_chunks - (is_key ? 0 : p.k_chunks);

    // These loads do not wait for the slot.
    const char* from = is_key ? p.k + token * p.k_token_stride + head * p.k_head_stride
                              : p.v + token * p.v_token_stride + head * p.v_head_stride;
    const uint4 data = ptx::load(reinterpret_cast<const uint4*>(from) + chunk);
    const float* descales = is_key ? p.k_descale : p.v_descale;
    const float descale =
        descales ? ptx::load(descales + head * (is_key ? p.k_descale_stride : p.v_descale_stride))
                 : 1.0f;
    if (slot < 0) return;

    const i64 page = slot / p.page_size, offset = slot % p.page_size;
    char* to = is_key ? p.k_cache + page * p.k_cache_page_stride + offset * p.k_cache_token_stride +
                            head * p.k_cache_head_stride
                      : p.v_cache + page * p.v_cache_page_stride + offset * p.v_cache_token_stride +
                            head * p.v_cache_head_stride;
    store_quantised<Source, Cache>(to, chunk, data, descale);
  }
}
