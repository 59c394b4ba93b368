// The decode kernel, for batches in which every request has few queries. The grid is persistent,
// and each block runs one stream-K range.
//
// All warps are alike: each loads and multiplies its own K and V tiles, and they meet only in the
// epilogue. Shared memory has the epilogue's row totals, and then a ring of tiles for each warp.
// decode/mainloop.cuh has the algorithm, and decode/layout.cuh the addresses.
#include "kernels/sm80/decode/mainloop.cuh"

extern "C" __global__ __launch_bounds__(32 * kDecodeWarps, 1) void attn_backend_sm80_decode(
    const __grid_constant__ AttentionParams p) {
  ptx::check_shared_base();
  decode::run_range(p, decode::Opening(p), warp_index(), true);
}
