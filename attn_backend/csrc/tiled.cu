// The entry of the ampere, turing, volta and pascal families: one algorithm over a matrix policy
// (tiled/matrix.cuh) and a copy policy (tiled/copy.cuh).
//
// All warps are alike. On the decode path each streams keys of its own, and on the prefill path
// they share the keys and have rows of their own. A block does its decode share first, and then
// joins in on the prefill. tiled/layout.cuh maps the shared memory.
#define RECOMPUTE_LANE_ADDRESSES
#include "tiled/attend.cuh"

namespace tiled {

DEVICE void run_decode_share(const AttentionParams& p, int warp) {
  const Share* share = p.decode_shares + blockIdx.x;
  const int pieces = uniform(ptx::load(&share->units));
  NO_UNROLL
  for (int index = 0; index < pieces; ++index) {
    task_of(warp).open<Decode>(p, piece_of(share, p.decode_units, index, kDecodeKeys), warp);
    attend<Decode>(p, warp, !kPrefills && index == pieces - 1);
  }
}

template <class Path>
struct PrefillTaker {
  const AttentionParams& p;
  int warp;

  DEVICE int draw_ticket(int tickets) const {
    if (warp == 0) {
      const int drawn = next_ticket(p, tickets);
      if (lane_index() == 0) records().ticket = drawn;
    }
    __syncthreads();
    return uniform(records().ticket);
  }

  DEVICE void accept(const Piece& piece) const { task_of(warp).open<Path>(p, piece, afresh(warp)); }
  DEVICE void complete(bool last) const { attend<Path>(p, afresh(warp), last); }
};

template <class Path>
DEVICE void run_prefill(const AttentionParams& p, int warp) {
  if constexpr (Path::kRows > 0) {
    if (threadIdx.x == 0) records().seat = prefill_seat(p);
    __syncthreads();  // Also, the two paths use the same memory.
    PrefillTaker<Path> taker = {p, warp};
    take_prefill_pieces(p, records().seat, taker);
  }
}

}  // namespace tiled

extern "C" __global__ __launch_bounds__(32 * kWarps,
                                        1) void attn_backend_tiled(const AttentionParams p) {
  ptx::check_shared_base();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int warp = warp_index();
  if (!kBatchInvariant && warp < kDecodeWarps) tiled::run_decode_share(p, warp);
  tiled::run_prefill<tiled::Prefill>(p, warp);
}
