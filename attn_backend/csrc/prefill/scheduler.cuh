// The warp that feeds a block its prefill pieces: its share of the cut units, then whole ones.
#pragma once
#include "prefill/layout.cuh"

namespace prefill {

class Scheduler {
  PieceRing pieces;
  u32 lap = 0;
  bool must_wait = false;

 public:
  DEVICE void run(const AttentionParams& p) {
    const Share* share = p.prefill_shares + blockIdx.x;
    const int shared_pieces = ptx::load(&share->units);
    const Queue queue = ptx::load(p.queue);
    NO_UNROLL for (int index = 0; index < shared_pieces; ++index)
      hand_over(piece_of(share, p.prefill_units, index, kPrefillKeys));

    auto hand_over_whole = [&](int index) {
      hand_over({ptx::load(p.prefill_units + queue.first_unit + index), {0, 1}});
    };

    const int blocks = gridDim.x - queue.first_block;
    int seat = int(blockIdx.x) - queue.first_block;
    if (seat >= 0) {
      NO_UNROLL for (int first = 0; first + seat < queue.dealt; first += blocks, seat = blocks - 1 - seat)
        hand_over_whole(first + seat);
    }

    // Every block draws one ticket too many, and the last of those resets the counter.
    const int tickets = queue.units - queue.dealt;
    if (tickets > 0) ptx::wait_for_previous_kernel();
    while (tickets > 0) {
      wait_until_needed();
      const int ticket = uniform(lane_index() == 0 ? ptx::increment(p.ticket, tickets + gridDim.x - 1) : 0);
      if (ticket >= tickets) break;
      hand_over_whole(queue.dealt + ticket);
    }
    hand_over({});
  }

 private:
  DEVICE void wait_until_needed() {
    if (must_wait) ptx::mbarrier_wait(kNearlyDone, lap), lap ^= 1;
    must_wait = false;
  }

  DEVICE void hand_over(const Piece& piece) {
    wait_until_needed();
    pieces.wait_empty();
    if (lane_index() == 0) ptx::shared_at<Piece>(pieces.data()) = piece;
    pieces.publish();
    must_wait = piece.unit.steps > kLeadSteps;
  }
};

}  // namespace prefill
