// The gradients of a held tile: of 128 queries, or of 128 keys and their values. Each block owns
// what it writes, so the two variants together give the same bits on every run, at seven matrix
// products for each pair of tiles.
//
// With `kSumsQueries` the keys' variant does without the other, at five products: it also adds each
// step's share of q's gradient to global memory, in whatever order the blocks come
// (query_sums.cuh).
//
// The kernel is persistent. Warpgroup 0 schedules and loads, and the other two consume.
// layout.cuh maps the shared memory.
#include "kernels/sm90/backward/consumer.cuh"
#include "kernels/sm90/backward/loader.cuh"

extern "C" __global__ __launch_bounds__(384, 1) void attn_backend_sm90_backward_gradients(
    const __grid_constant__ BackwardMaps maps, const __grid_constant__ BackwardParams p) {
  using namespace sm90::backward;
  ptx::check_shared_base();
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    init_barriers();
    ptx::fence_async_proxy();
  }
  __syncthreads();

  if (warp < 4) {
    ptx::shrink_registers<40>();
    if (warp == 0)
      run_scheduler(p, maps);
    else if (warp <= kPassingStages)
      run_passing_loader(p, maps, warp - 1);
  } else {
    ptx::grow_registers<232>();
    Consumer(p, warp - 4).run();
  }
}
