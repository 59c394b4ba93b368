// The decode kernel, for steps in which every request has few queries: the decode path alone.
#include "kernels/sm80/decode/mainloop.cuh"

extern "C" __global__ __launch_bounds__(32 * kDecodeWarps, 1) void attn_backend_sm80_decode(
    const __grid_constant__ AttentionParams p) {
  ptx::check_shared_base();
  decode::run_range(p, decode::Opening(p), warp_index(), true);
}
