// Turns the unordered sums into q's gradient. A block takes one head of a tile of queries.
#include "kernels/sm90/backward/epilogue.cuh"
#include "kernels/sm90/backward/statistics.cuh"

extern "C" __global__ __launch_bounds__(256, 2) void attn_backend_sm90_backward_finish(
    const __grid_constant__ BackwardParams p) {
  ptx::check_shared_base();
  const int index = blockIdx.x / p.q_heads, head = blockIdx.x % p.q_heads, warp = warp_index();
  const float4* const quads = own_sums(p, (first_half(p, head, index) + warp / 4) * kPiecesAcross);
  float sums[kColumns / 2];
  UNROLL
  for (int i = 0; i < ceil_div(kHeadSize, 16) * 2; ++i) {
    const float4 quad = ptx::load(quads + i * kQuadStride);
    sums[4 * i] = quad.x, sums[4 * i + 1] = quad.y;
    sums[4 * i + 2] = quad.z, sums[4 * i + 3] = quad.w;
  }
  const HeldTile tile = describe_tile<kQueries>(p, index);
  store_gradient<kQueries, kHeadSize>(p, p.d_q, tile, head, warp,
                                      kSharedBase + warp * sm90::kOutputSlabBytes, sums,
                                      request_scale(p, tile.request));
}
