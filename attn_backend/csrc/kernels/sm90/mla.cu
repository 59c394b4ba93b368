// The MLA kernel: attention with values of 512 columns. Every request takes the prefill path, in
// work tiles of 64 rows. In the latent cache V is the leading 512 of K's 576 columns, and one load
// serves both products. Ordinary heads of 512 run here too, and so does sparse MLA, in which each
// query lists its own keys.
//
// One warpgroup cannot hold 64 x 512 outputs. So warpgroup 1 turns Q K^T into weights, and
// warpgroups 2 and 3 each multiply those by half of V, while the next tile's weights are under way.
// Warpgroup 0 has a warp each to schedule, load Q, load K and load any separate V. With indexed
// keys its last two gather K. Shared memory has the work ring, a tile of Q, two or three of K and
// V, and one of weights. See mla/layout.cuh.
//
// Where q and a dense latent cache are both e4m3, Q K^T runs on the FP8 tensor cores, straight from
// what TMA loaded. The weights stay 16-bit, so the PV warpgroups dequantise V meanwhile.
#include "kernels/sm90/mla/gatherer.cuh"
#include "kernels/sm90/mla/loader.cuh"
#include "kernels/sm90/mla/pv.cuh"
#include "kernels/sm90/mla/qk.cuh"
#include "kernels/sm90/scheduler.cuh"
#include "schedule/prefix_merge.cuh"

extern "C" __global__ __launch_bounds__(512, 1) void attn_backend_sm90_mla(
    const __grid_constant__ TensorMaps maps, const __grid_constant__ AttentionParams p) {
  using namespace sm90::mla;
  ptx::check_shared_base();
  const int warp = warp_index();
  const SharingPlan sharing = read_sharing_plan(p);
  const PrefillPlan plan = read_prefill_plan(p);
  if (threadIdx.x == 0) {
    init_barriers();
    ptx::fence_async_proxy();
  }
  __syncthreads();

  if (warp < 4) {
    ptx::shrink_registers<40>();
    if (warp == 0) announce_block(p, sharing), sm90::Scheduler(p).run(plan);
    if (warp == 1) run_query_loader(p, maps.q);
    if (warp >= 2 && kIndexed) run_gatherer(p, warp - 2);
    if (warp == 2 && !kIndexed) run_tile_loader<KeyRing>(p, maps.k);
    if (warp == 3 && !kLatent) run_tile_loader<ValueRing>(p, maps.v);
  } else if (warp < 8) {
    ptx::grow_registers<152>();
    QkWarpgroup(p, warp - 4).run();
  } else {
    ptx::grow_registers<160>();
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    PvWarpgroup(p, warp - 8).run();
    merge_prefixes<8, kPrefixMergeBarrier>(p, sharing, warp - 8, sm90::kSpareWord);
  }
}
