// Reads a block's share of the plan.
#pragma once
#include "common/work.cuh"
#include "ptx/memory.cuh"

DEVICE Piece piece_of(const Share* share, const Unit* line, int index, int tile_keys) {
  Unit unit = ptx::load(index == 0 ? &share->first : line + ptx::load(&share->first_unit) + index);
  const auto [first_unit, units, first_step, end_step] =
      ptx::load(reinterpret_cast<const int4*>(&share->first_unit));
  const auto [seat, head_first_seat, head_pieces, tail_pieces] =
      ptx::load(reinterpret_cast<const int4*>(&share->seat));
  const int begin = index == 0 ? first_step : 0;
  const int end = index == units - 1 ? end_step : unit.steps;
  const Split split = begin > 0 ? Split{head_first_seat, head_pieces, seat - head_first_seat}
                                : Split{seat, end < unit.steps ? tail_pieces : 1, 0};
  unit.first_key += begin * tile_keys << unit.team_shift;
  unit.steps = end - begin;
  return {unit, split};
}
