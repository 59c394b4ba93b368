// Stores a held tile's gradient.
#pragma once
#include "kernels/sm90/backward/tiles.cuh"
#include "kernels/sm90/slab.cuh"
#include "kv/padding.cuh"

// A warp stores sixteen rows of `sums` times `factor`. A token that is not live gets zeros.
template <Side kHeld, int kSize>
DEVICE void store_gradient(const BackwardParams& p, bf16* gradient, const HeldTile& tile, int head,
                           int warp, u32 slab, const float* sums, float factor) {
  const int heads = kHeld == kKeys ? p.kv_heads : p.q_heads;
  const int padded = kHeld == kKeys ? p.padded_keys : p.padded_queries;
  const i64 first_token = i64(tile.request) * padded + tile.origin + tile.first + warp * 16;
  const int own = lane_index() % 8 * 8, tokens = tile.tokens - warp * 16;
  const Span live = tile.live;
  bf16* const rows = gradient + (first_token * heads + head) * kSize + own;
  const float factors[] = {factor, factor};
  sm90::store_through_slab<bf16, kSize>(slab, sums, factors, [&](int row, int first, uint4 chunk) {
    ptx::store_if(row < tokens && row_has(kSize, first, 64, own),
                  rows + i64(row * heads) * kSize + first,
                  live.holds(warp * 16 + row) ? chunk : uint4{});
  });
}
