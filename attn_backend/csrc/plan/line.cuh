// Lays units end to end by cost, and cuts that line into equal shares, one per block.
#pragma once
#include "plan/params.cuh"
#include "plan/scan.cuh"

struct Line {
  const Unit* units;
  const i64* starts;  // [count + 1], in cost
  int count;
  int longest;       // cost of a unit
  int step_cost;     // at most
  int unit_cost;     // of starting and finishing a piece
  int merge_cost;    // of cutting a unit at all
  int piece_cost;    // of merging each of its pieces
  float least_fill;  // share of the blocks that must stay busy
  int max_splits;

  DEVICE bool worth_cutting(i64 cost) const {
    return max_splits > 1 && cost > unit_cost + 2 * merge_cost;
  }

  DEVICE double quota(int blocks) const {
    // Leaving a few blocks idle lets the cuts through equal units fall on their ends, or at the
    // same keys in each. The first saves merges, and the second lets blocks share what L2 holds.
    const double even =
        count >= blocks ? double(count) / ceil_div(count, blocks) : blocks / count * count;
    const bool alike = longest <= 1.25 * starts[count] / count;
    const double fair = starts[count] / (alike && even >= least_fill * blocks ? even : blocks);
    // One block merges all pieces of a unit, so past this many they cost more than they save.
    const int pieces = worth_cutting(longest) ? max(int(sqrtf(float(longest) / piece_cost)), 2) : 1;
    // Cuts at any offset can make one piece more than the length suggests.
    const int allowed = min(pieces, max(max_splits - 1, 1));
    return fmax(fmax(fair, double(longest) / allowed), double(step_cost + 1));
  }

  // The unit and the step at `position`. A cut near a unit's end moves there.
  DEVICE int2 cut_at(i64 position, double quota) const {
    if (position >= starts[count]) return {count, 0};
    const int unit = last_at_most(starts, count, position);
    const i64 before = position - starts[unit], after = starts[unit + 1] - position;
    const double slack = fmin(0.5 * merge_cost + 0.02 * quota, 0.4 * quota);
    const int steps = units[unit].steps;
    int step = before < after ? 0 : steps;
    if (worth_cutting(before + after) && min(before, after) > slack)
      step = max(
          int(floor((before - 0.5 * unit_cost) * steps / (before + after - unit_cost) + 0.5)), 0);
    return step >= steps ? int2{unit + 1, 0} : int2{unit, step};
  }

  // Seats outside [first_seat, first_seat + seats) get an empty share.
  DEVICE void share_out(const PlanParams& p, Share* shares, int first_seat, int seats) const {
    __shared__ int2 cuts[kPlanThreads];
    const int seat = threadIdx.x, place = seat - first_seat;
    cuts[seat] = {place < 0 ? 0 : count, 0};
    if (count > 0 && place >= 0 && place < seats) {
      const double each = quota(seats);
      cuts[seat] = cut_at(i64(place * each + 0.5), each);
    }
    __syncthreads();

    auto split_at = [&](int cut) {
      auto inside = [&](int other) { return cuts[other].x == cuts[cut].x && cuts[other].y > 0; };
      int first = cut, last = cut;
      while (inside(first - 1)) --first;
      while (inside(last + 1)) ++last;
      return Split{first - 1, last - first + 2};
    };
    if (seat < p.blocks) {
      const int2 begin = cuts[seat], end = cuts[seat + 1];
      Share share = {};
      share.seat = seat;
      share.units = end.x - begin.x + (end.y > 0);
      if (share.units > 0) {
        share.first = units[begin.x];
        share.first_unit = begin.x;
        share.first_step = begin.y;
        share.end_step = end.y > 0 ? end.y : units[end.x - 1].steps;
        const Split head = begin.y > 0 ? split_at(seat) : Split{};
        share.head_first_seat = head.first_seat;
        share.head_pieces = head.pieces;
        if (end.y > 0) share.tail_pieces = split_at(seat + 1).pieces;
      }
      shares[seat * p.seat_stride % p.blocks] = share;
    }
    __syncthreads();
  }
};
