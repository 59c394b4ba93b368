// The warp that feeds a block its prefill pieces: its share of the cut units, then whole ones.
#pragma once
#include "prefill/layout.cuh"

namespace prefill {

class Scheduler {
  const AttentionParams& p;
  PieceRing pieces;
  u32 lap = 0;
  bool must_wait = false;

 public:
  DEVICE explicit Scheduler(const AttentionParams& p) : p(p) {}

  DEVICE void run() {
    const Share* share = p.prefill_shares + blockIdx.x;
    const int shared_pieces = ptx::load(&share->units);
    const Queue queue = ptx::load(p.queue);
    const int seats = gridDim.x - queue.first_seat,
              place = ptx::load(&share->seat) - queue.first_seat;

    NO_UNROLL
    for (int count = 0;; ++count) {
      if (count < shared_pieces) {
        hand_over(piece_of(share, p.prefill_units, count, kPrefillKeys));
      } else {
        int index = dealt_index(count - shared_pieces, place, seats);
        if (place < 0 || index >= queue.dealt)
          index = queue.dealt + draw_ticket(queue.units - queue.dealt);
        if (index >= queue.units) return hand_over({});
        hand_over({ptx::load(p.prefill_units + queue.first_unit + index), {0, 1, 0}});
      }
      complete();
    }
  }

 private:
  DEVICE void wait_until_needed() {
    if (must_wait) ptx::mbarrier_wait(kNearlyDone, lap), lap ^= 1;
    must_wait = false;
  }

  // Every block draws one ticket too many, and the last of those resets the counter.
  DEVICE int draw_ticket(int tickets) {
    if (tickets == 0) return 0;
    ptx::wait_for_previous_kernel();
    wait_until_needed();
    return uniform(lane_index() == 0 ? ptx::increment(p.ticket, tickets + gridDim.x - 1) : 0);
  }

  DEVICE void hand_over(const Piece& piece) {
    wait_until_needed();
    pieces.wait_empty();
    if (lane_index() == 0) assignment_at(pieces).piece = piece;
    arrive_as_warp(pieces.full());
    must_wait = piece.unit.steps > kLeadSteps;
  }

  DEVICE void complete() {
    ptx::wait_for_previous_kernel();
    Assignment& assignment = assignment_at(pieces);
    const Unit& unit = assignment.piece.unit;
    const Row first(p, unit, unit.kv_head, 0);
    const LogitScale scale(p, unit.request, unit.kv_head);
    const float descale = value_scale(p, unit.request, unit.kv_head);
    NO_UNROLL
    for (int head = lane_index(); head < p.group_size; head += 32)
      assignment.sinks[head] = sink_logit(p, first.head + head);
    if (lane_index() == 0) {
      assignment.scale = scale;
      assignment.value_scale = descale;
      assignment.out = first.output(p);
    }
    arrive_as_warp(completion_of(pieces));
    pieces.advance();
  }
};

}  // namespace prefill
