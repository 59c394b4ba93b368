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

// The block's token.
struct Token {
  const WriteParams& p;
  const u32 index = blockIdx.x;
  const i64 slot = ptx::load(p.slots + index);

  DEVICE const char* new_row(bool is_key, u32 head) const {
    return is_key ? p.k + index * p.k_token_stride + head * p.k_head_stride
                  : p.v + index * p.v_token_stride + head * p.v_head_stride;
  }

  DEVICE char* cached_row(bool is_key, u32 head) const {
    const i64 page = slot / p.page_size, offset = slot % p.page_size;
    return is_key ? p.k_cache + page * p.k_cache_page_stride + offset * p.k_cache_token_stride +
                        head * p.k_cache_head_stride
                  : p.v_cache + page * p.v_cache_page_stride + offset * p.v_cache_token_stride +
                        head * p.v_cache_head_stride;
  }
};

// For formats without a scale in each row. A thread takes eight elements at a time.
template <class T>
DEVICE void write_rows(const WriteParams& p, const Token& token) {
  const u32 head_chunks = p.k_chunks + p.v_chunks;
  for (u32 i = threadIdx.x; i < p.kv_heads * head_chunks; i += blockDim.x) {
    const u32 head = i / head_chunks;
    const bool is_key = i % head_chunks < p.k_chunks;
    const u32 chunk = i % head_chunks - (is_key ? 0 : p.k_chunks);

    // These come before the test of the slot, so that all three loads overlap.
    const uint4 data =
        ptx::load(reinterpret_cast<const uint4*>(token.new_row(is_key, head)) + chunk);
    const float* descales = is_key ? p.k_descale : p.v_descale;
    const float descale =
        descales ? ptx::load(descales + head * (is_key ? p.k_descale_stride : p.v_descale_stride))
                 : 1.0f;
    if (token.slot < 0) return;
    store_quantised<Source, T>(token.cached_row(is_key, head), chunk, data, descale);
  }
}

// Half of the warps take the keys, and half the values.
template <class Row>
DEVICE void write_scaled_rows(const WriteParams& p, const Token& token, bool is_key) {
  const int stride = blockDim.x / 64 * Row::kWarpRows;
  for (int first = warp_index() / 2 * Row::kWarpRows; first < p.kv_heads; first += stride) {
    const int head = first + lane_index() / Row::kLanes;
    float values[8];
    ptx::unpack<Source>(Row::load_new(token.new_row(is_key, head), head < p.kv_heads), values);
    Row::store(token.cached_row(is_key, head), head < p.kv_heads && token.slot >= 0, values);
  }
}

template <class Keys, class Values>
DEVICE void write(const WriteParams& p) {
  const Token token = {p};
  if constexpr (!Format<Keys>::kScaled)
    write_rows<Keys>(p, token);
  else if (warp_index() % 2 == 0)
    write_scaled_rows<ScaledRow<Keys, kHeadSize>>(p, token, true);
  else
    write_scaled_rows<ScaledRow<Values, kValueSize>>(p, token, false);
}

extern "C" __global__ void attn_backend_write_cache(const WriteParams p) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  write<Cache, ValueCache>(p);
}
