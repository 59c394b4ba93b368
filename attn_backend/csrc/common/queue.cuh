// The order in which a block takes prefill pieces: its share of the cut units, then whole ones.
#pragma once
#include "common/params.cuh"
#include "config.cuh"
#include "ptx/sync.cuh"

struct PrefillSeat {
  int shared_pieces;
  Queue queue;
  int seats, place;  // of the blocks that are dealt to
};

DEVICE PrefillSeat prefill_seat(const AttentionParams& p) {
  const Share* share = p.prefill_shares + blockIdx.x;
  const int shared_pieces = ptx::load(&share->units);
  const Queue queue = ptx::load(p.queue);
  return {shared_pieces, queue, int(gridDim.x) - queue.first_seat,
          ptx::load(&share->seat) - queue.first_seat};
}

// Every block draws one ticket too many, and the last of those resets the counter.
DEVICE int next_ticket(const AttentionParams& p, int tickets) {
  return uniform(lane_index() == 0 ? ptx::increment(p.ticket, tickets + gridDim.x - 1) : 0);
}

// `taker` gets each piece by `accept`, and then `complete`, which says if none can follow. After
// the last it accepts one that has no steps. Its `draw_ticket` calls `next_ticket` once per block.
template <class Taker>
DEVICE void take_prefill_pieces(const AttentionParams& p, const PrefillSeat& seat, Taker& taker) {
  const Share* share = p.prefill_shares + blockIdx.x;
  const auto& [shared_pieces, queue, seats, place] = seat;
  NO_UNROLL
  for (int count = 0;; ++count) {
    if (count < shared_pieces) {
      taker.accept(piece_of(share, p.prefill_units, count, kPrefillKeys));
    } else {
      int index = dealt_index(count - shared_pieces, place, seats);
      if (place < 0 || index >= queue.dealt) {
        const int tickets = queue.units - queue.dealt;
        index = queue.dealt + (tickets == 0 ? 0 : taker.draw_ticket(tickets));
      }
      if (index >= queue.units) return taker.accept({});
      taker.accept({ptx::load(p.prefill_units + queue.first_unit + index), {0, 1, 0}});
    }
    taker.complete(count + 1 >= shared_pieces && queue.units == 0);
  }
}
