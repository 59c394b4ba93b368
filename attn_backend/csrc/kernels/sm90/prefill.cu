// The prefill kernel, which serves any batch. It is persistent and warp-specialised, as in
// FlashAttention-3. Warpgroup 0 produces, and the others consume in ping-pong, 64 rows each. The
// producer's warps depend on the cache:
//
//              warp 0                  warp 1          warps 2 and 3
//   16-bit     schedules               loads Q         load K and V
//   FP8        schedules               loads Q, K, V   dequantise
//   compact    schedules, loads all    dequantises     dequantise
//
// Shared memory has the work ring and mbarriers, rings of Q, K and V tiles, rings of quantised
// tiles, and a slab for each consumer warp's output. See prefill/layout.cuh.
//
// Decode is bound by memory and prefill by the tensor cores, so the plan runs them side by side on
// different blocks. A decode block lends its consumer warps and its shared memory to the decode
// path first, and then joins in on whatever prefill is left.
#include "kernels/sm80/decode/mainloop.cuh"
#include "kernels/sm90/prefill/consumer.cuh"
#include "kernels/sm90/prefill/dequantiser.cuh"
#include "kernels/sm90/prefill/loader.cuh"
#include "kernels/sm90/scheduler.cuh"
#include "schedule/prefix_merge.cuh"

constexpr int kThreads = 128 * (kConsumerWarpgroups + 1);

DEVICE void produce(const AttentionParams& p, const TensorMaps& maps, const PrefillPlan& plan,
                    int warp) {
  using namespace sm90::prefill;
  if constexpr (kCompact) {
    if (warp > 0) return run_dequantiser(p, warp - 1);
    LoadingScheduler scheduler(p, maps);
    schedule_prefill(p, plan, scheduler);
  } else if (warp == 0) {
    sm90::Scheduler(p).run(plan);
  } else if constexpr (kDequantisesValues) {
    if (warp == 1)
      Loader<kQueries | kKeys | kValues>(p, maps).run();
    else
      run_dequantiser(p, warp - 2);
  } else {
    if (warp == 1)
      Loader<kQueries>(p, maps).run();
    else if (warp == 2)
      Loader<kKeys>(p, maps).run();
    else
      Loader<kValues>(p, maps).run();
  }
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void attn_backend_sm90_prefill(
    const __grid_constant__ TensorMaps maps, const __grid_constant__ AttentionParams p) {
  ptx::check_shared_base();
  const int warp = warp_index();
  // A plan for decodes takes this kernel only so as to share prefixes, and most batches have none.
  // Producers and consumers read the plan in their own branches, so that neither waits for the
  // other's loads or holds its values in registers.
  if (warp < 4) {
    ptx::shrink_registers<kProducerRegisters>();
    const SharingPlan sharing = read_sharing_plan(p);
    const PrefillPlan plan = read_prefill_plan(p);
    if (kShares && !uniform(sharing.has_prefill)) return;
    if (threadIdx.x == 0) {
      sm90::prefill::init_barriers();
      ptx::fence_async_proxy();
    }
    if (warp == 0) announce_block(p, sharing);
    ptx::barrier_sync(kPrefillStartBarrier, kThreads);
    produce(p, maps, plan, warp);
  } else {
    const auto opening = kDecodes ? decode::Opening(p) : decode::Opening{};
    const SharingPlan sharing = read_sharing_plan(p);
    ptx::grow_registers<kConsumerRegisters>();
    const bool prefills = !kShares || uniform(sharing.has_prefill);
    if (kDecodes && uniform(opening.items) > 0) {
      if (warp - 4 < kDecodeWarps) decode::run_range(p, opening, warp - 4, !prefills);
      if (!prefills) return;
      ptx::fence_async_proxy();  // TMA is about to overwrite the decode path's tiles.
    }
    if (prefills) ptx::barrier_sync(kPrefillStartBarrier, kThreads);
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    if (!prefills) return;
    sm90::prefill::Consumer(p, warp - 4).run();
    // Reading the plan again costs less than a register through the main loop.
    merge_prefixes<4 * kConsumerWarpgroups, kPrefixMergeBarrier>(p, read_sharing_plan(p), warp - 4,
                                                                 sm90::kSpareWord);
  }
}
