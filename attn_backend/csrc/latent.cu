// Attention on a latent cache (MLA), whose V is the leading 512 of K's 576 columns. A tile is
// loaded once for both products, and every request takes the prefill path, in units of 64 rows.
//
// One warpgroup cannot hold 64 x 512 sums. So warpgroup 1 turns Q K^T into weights, and warpgroups
// 2 and 3 each multiply those by half of V, while the next tile's weights are under way. Warpgroup
// 0 schedules and loads. latent/layout.cuh maps the shared memory.
#include "latent/loader.cuh"
#include "latent/scorer.cuh"
#include "latent/summer.cuh"
#include "prefill/scheduler.cuh"

extern "C" __global__ __launch_bounds__(512, 1) void attn_backend_latent(
    const __grid_constant__ TensorMaps maps, const __grid_constant__ AttentionParams p) {
  ptx::check_shared_base();
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    latent::init_barriers();
    ptx::fence_async_proxy();
  }
  __syncthreads();

  if (warp < 4) {
    ptx::shrink_registers<40>();
    if (warp == 0) prefill::Scheduler(p).run();
    if (warp == 1) latent::load_all_queries(p, maps.q);
    if (warp == 2) latent::load_all_keys(p, maps.k);
  } else if (warp < 8) {
    ptx::shrink_registers<104>();
    latent::Scorer(p, warp - 4).run();
  } else {
    ptx::grow_registers<184>();
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    latent::Summer(p, warp - 8).run();
  }
}
