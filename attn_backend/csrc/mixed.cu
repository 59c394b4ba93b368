// The entry for any batch. Warpgroup 0 produces for the prefill path, and the others consume.
//
// Decode is bound by memory and prefill by the tensor cores, so the plan runs them side by side on
// different blocks. A decode block lends its consumer warps and its shared memory to the decode
// path first, and then joins in on whatever prefill is left.
#include "decode/decode.cuh"
#include "prefill/consumer.cuh"
#include "prefill/loader.cuh"
#include "prefill/scheduler.cuh"
#include "prefill/widener.cuh"

constexpr int kThreads = 128 * (kConsumerGroups + 1);
constexpr int kDecodeDoneBarrier = 15;
static_assert(kTeamBarriers <= prefill::kFirstTurnBarrier);

DEVICE void produce(const AttentionParams& p, const TensorMaps& maps, int warp) {
  using namespace prefill;
  if (warp == 0) return Scheduler(p).run();
  if constexpr (kWidenValues) {
    if (warp == 1)
      run_loader<true, true, true>(p, maps);
    else
      run_widener(warp - 2);
  } else {
    if (warp == 1)
      run_loader<true, false, false>(p, maps);
    else if (warp == 2)
      run_loader<false, true, false>(p, maps);
    else
      run_loader<false, false, true>(p, maps);
  }
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void attn_backend_mixed(
    const __grid_constant__ TensorMaps maps, const __grid_constant__ AttentionParams p) {
  ptx::check_shared_base();
  const int warp = warp_index();
  const bool decodes = kDecodes && uniform(ptx::load(&p.decode_shares[blockIdx.x].units)) > 0;
  if (threadIdx.x == 0) {
    prefill::init_barriers();
    ptx::fence_async_proxy();
  }
  __syncthreads();

  if (warp < 4) {
    ptx::shrink_registers<kProducerRegisters>();
    if (decodes) ptx::barrier_sync(kDecodeDoneBarrier, kThreads);
    produce(p, maps, warp);
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    if (decodes) {
      if (warp - 4 < kDecodeWarps) decode::run_share(p, warp - 4, false);
      ptx::fence_async_proxy();
      ptx::barrier_sync(kDecodeDoneBarrier, kThreads);
    }
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    prefill::Consumer(p, warp - 4).run();
  }
}
