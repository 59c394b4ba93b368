// The warp that feeds a block its prefill pieces.
#pragma once
#include "common/queue.cuh"
#include "prefill/pieces.cuh"

namespace prefill {

class Scheduler {
  const AttentionParams& p;
  PieceRing pieces;
  u32 lap = 0;
  bool must_wait = false;

 public:
  DEVICE explicit Scheduler(const AttentionParams& p) : p(p) {}

  DEVICE void run() { take_prefill_pieces(p, prefill_seat(p), *this); }

  DEVICE int draw_ticket(int tickets) {
    ptx::wait_for_previous_kernel();
    wait_until_needed();
    return next_ticket(p, tickets);
  }

  DEVICE void accept(const Piece& piece) {
    wait_until_needed();
    pieces.wait_empty();
    if (lane_index() == 0) assignment_at(pieces).piece = piece;
    arrive<kOneLane>(pieces.full());
    must_wait = piece.unit.steps > kLeadSteps;
  }

  DEVICE void complete(bool) {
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
    arrive<kEachLane>(completion_of(pieces));
    pieces.advance();
  }

 private:
  DEVICE void wait_until_needed() {
    if (must_wait) ptx::mbarrier_wait(kNearlyDone, lap), lap ^= 1;
    must_wait = false;
  }
};

}  // namespace prefill
