// The generic kernel, of the ampere, turing, volta and pascal families: one algorithm over a matrix
// policy (matrix.cuh) and a copy policy (copy.cuh).
//
// All warps are alike. On the decode path each streams keys of its own, and on the prefill path
// they share the keys and have rows of their own. A block does its decode range first, and then
// joins in on the prefill.
//
// Shared memory has the warps' work items, an area for each warp's Q and output, and tiles of K and
// V: each warp's own for decode, and the block's for prefill. See layout.cuh.
#define REMATERIALISE_LANE_ADDRESSES
#include "kernels/generic/mainloop.cuh"
#include "schedule/prefix_merge.cuh"

namespace generic {

DEVICE void run_decode_range(const AttentionParams& p, int warp) {
  const StreamKReader range = {p.decode_ranges + blockIdx.x, p.decode_tiles};
  const int items = uniform(range.items());
  NO_UNROLL
  for (int index = 0; index < items; ++index) {
    task_of(warp).open<Decode>(p, range.item(index), warp);
    attend<Decode>(p, warp, !kPrefills && index == items - 1);
  }
}

template <class Path>
struct PrefillWorker {
  const AttentionParams& p;
  int warp;

  DEVICE int next_tile(int tiles) const {
    if (warp == 0) {
      const int counted = count_next_tile(p, tiles);
      if (lane_index() == 0) records().next_tile = counted;
    }
    __syncthreads();
    return uniform(records().next_tile);
  }

  DEVICE void accept(const WorkItem& item) const {
    task_of(warp).open<Path>(p, item, rematerialise(warp));
  }
  DEVICE void complete(bool last) const { attend<Path>(p, rematerialise(warp), last); }
};

template <class Path>
DEVICE void run_prefill(const AttentionParams& p, int warp) {
  if constexpr (Path::kRows > 0) {
    if (threadIdx.x == 0) records().plan = read_prefill_plan(p);
    __syncthreads();  // Publishes the plan, and ends the decode path's use of the tiles.
    PrefillWorker<Path> worker = {p, warp};
    schedule_prefill(p, records().plan, worker);
  }
}

}  // namespace generic

extern "C" __global__ __launch_bounds__(32 * kWarps, 1) void attn_backend_generic_attention(
    const AttentionParams p) {
  ptx::check_shared_base();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int warp = warp_index();
  if (warp == 0) announce_block(p, read_sharing_plan(p));
  if (!kBatchInvariant && warp < kDecodeWarps) generic::run_decode_range(p, warp);
  generic::run_prefill<generic::Prefill>(p, warp);
  merge_prefixes<kWarps, 0>(p, read_sharing_plan(p), warp_index(), ptx::shared_base());
}
