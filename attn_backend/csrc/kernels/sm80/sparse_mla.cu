// Sparse MLA from sm_80 on: each query attends to the latent rows that it lists.
//
// A work tile is up to 32 heads of one query, in bands of sixteen with four warps each. A row of
// 576 is too much for one warp, so in Q K^T each warp takes a quarter of the columns, and the four
// add up their products through shared memory. Each then does the same softmax, and P V for a
// quarter of V. So q stays in registers.
//
// All warps load. Shared memory has two tiles of keys, and each warp's partial scores.
#include "kernels/sm80/sparse_mla/mainloop.cuh"
#include "schedule/stream_k.cuh"

extern "C" __global__ __launch_bounds__(32 * sparse::kWarps, 1) void attn_backend_sm80_sparse_mla(
    const __grid_constant__ AttentionParams p) {
  ptx::check_shared_base();
  const StreamKReader range = {p.decode_ranges + blockIdx.x, p.decode_tiles};
  const int items = uniform(range.items());
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  NO_UNROLL
  for (int index = 0; index < items; ++index)
    sparse::attend(p, range.item(index), warp_index(), index == items - 1);
}
