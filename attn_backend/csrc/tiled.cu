// The entry of the ampere, turing, volta and pascal families: one algorithm over a matrix policy
// (tiled/matrix.cuh) and a copy policy (tiled/copy.cuh).
//
// All warps are alike. On the decode path each streams keys of its own, and on the prefill path
// they share the keys and have rows of their own. A block does its decode share first, and then
// joins in on the prefill. tiled/layout.cuh maps the shared memory.
#include "common/queue.cuh"
#include "tiled/attend.cuh"

namespace tiled {

// The main loop has no registers to spare for a piece, so each warp keeps a copy in shared memory.
DEVICE void set_piece(int warp, const Piece& piece) {
  __syncwarp();
  if (lane_index() == 0) piece_at(warp) = piece;
  __syncwarp();
}

DEVICE void run_decode_share(const AttentionParams& p, int warp) {
  const Share* share = p.decode_shares + blockIdx.x;
  const int pieces = ptx::load(&share->units);
  NO_UNROLL
  for (int index = 0; index < pieces; ++index) {
    set_piece(warp, piece_of(share, p.decode_units, index, kDecodeKeys));
    attend<Decode>(p, piece_at(warp), warp, !kPrefills && index == pieces - 1);
  }
}

template <class Path>
struct PrefillTaker {
  const AttentionParams& p;
  int warp;

  DEVICE int draw_ticket(int tickets) const {
    if (warp == 0) {
      const int drawn = next_ticket(p, tickets);
      if (lane_index() == 0) ticket() = drawn;
    }
    __syncthreads();
    return ticket();
  }

  DEVICE void accept(const Piece& piece) const { set_piece(warp, piece); }
  DEVICE void complete(bool last) const { attend<Path>(p, piece_at(warp), warp, last); }
};

template <class Path>
DEVICE void run_prefill(const AttentionParams& p, int warp) {
  if constexpr (Path::kRows > 0) {
    __syncthreads();  // The two paths use the same memory.
    PrefillTaker<Path> taker = {p, warp};
    take_prefill_pieces(p, taker);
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
