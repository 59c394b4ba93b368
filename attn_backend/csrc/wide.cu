// Attention with values of 512 columns. Every request takes the prefill path, in units of 64 rows.
// In MLA's latent cache V is the leading 512 of K's 576 columns, and one load serves both products.
//
// One warpgroup cannot hold 64 x 512 sums. So warpgroup 1 turns Q K^T into weights, and warpgroups
// 2 and 3 each multiply those by half of V, while the next tile's weights are under way. Warpgroup
// 0 schedules and loads. wide/layout.cuh maps the shared memory.
#include "prefill/scheduler.cuh"
#include "wide/loader.cuh"
#include "wide/scorer.cuh"
#include "wide/summer.cuh"

extern "C" __global__ __launch_bounds__(512, 1) void attn_backend_wide(
    const __grid_constant__ TensorMaps maps, const __grid_constant__ AttentionParams p) {
  ptx::check_shared_base();
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    wide::init_barriers();
    ptx::fence_async_proxy();
  }
  __syncthreads();

  if (warp < 4) {
    ptx::shrink_registers<40>();
    if (warp == 0) prefill::Scheduler(p).run();
    if (warp == 1) wide::load_all_queries(p, maps.q);
    if (warp == 2) wide::load_all_tiles<wide::KeyRing>(p, maps.k);
    if (warp == 3 && !kLatent) wide::load_all_tiles<wide::ValueRing>(p, maps.v);
  } else if (warp < 8) {
    ptx::shrink_registers<104>();
    wide::Scorer(p, warp - 4).run();
  } else {
    ptx::grow_registers<184>();
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    wide::Summer(p, warp - 8).run();
  }
}
