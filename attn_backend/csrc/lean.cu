// The entry for steps in which every request has few queries: the decode path alone.
#include "decode/decode.cuh"

extern "C" __global__ __launch_bounds__(32 * kDecodeWarps, 1) void attn_backend_lean(
    const __grid_constant__ AttentionParams p) {
  ptx::check_shared_base();
  decode::run_share(p, warp_index(), true);
}
