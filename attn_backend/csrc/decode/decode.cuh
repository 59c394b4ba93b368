// The decode path: a copy with a little arithmetic.
//
// Every warp is on its own until a unit ends. It copies its tiles with cp.async and multiplies
// them with mma, so the main loop has no barrier. A unit gives the warps one KV head each, which
// reads whole pages and needs no combining, or puts several on one head when heads are too few.
#pragma once
#include "common/epilogue.cuh"
#include "decode/loader.cuh"
#include "decode/products.cuh"

namespace decode {

// `ends_block` says that the block has nothing to do afterwards.
DEVICE void run_share(const AttentionParams& p, int warp, bool ends_block) {
  const Share* share = p.decode_shares + blockIdx.x;
  const int pieces = ptx::load(&share->units);
  Piece piece = piece_of(share, p.decode_units, 0, kDecodeKeys);
  Loader loader(p, share, warp, pieces);
  if (pieces > 0) {
    loader.open(piece.unit);
    loader.prefetch();
  }
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (pieces == 0) return;

  const u32 ring = ring_of(warp);
  u32 free_stage = ring;
  auto next = [&](u32 stage) {
    return stage + kStageBytes == ring + kRingBytes ? ring : stage + kStageBytes;
  };
  NO_UNROLL
  for (int i = 0; i < kDecodeStages - 1; ++i) {
    loader.load_next(free_stage);
    free_stage += kStageBytes;
  }
  loader.preview_later_pieces();
  __syncwarp();

  for (int index = 0;;) {
    const Unit& unit = piece.unit;
    const Team team(unit.team_shift, warp);
    const Mask mask(unit, p.window_left, p.window_right);
    const Span clear = mask.seen_by_all(0, unit.tokens - 1);

    Queries queries;
    Softmax softmax;
    Sums sums;
    UNROLL
    for (int block = 0; block < kRowBlocks; ++block) {
      const Row row(p, unit, unit.kv_head + team.index, block * 8 + lane_index() / 4);
      queries.load(block, row.query(p), row.live);
      softmax.reset(block, row.live);
    }
    const Epilogue<SpillArea> epilogue(p, piece, team);
    const LogitScale scale(p, unit.request, unit.kv_head + team.index);
    queries.convert_to_operand();

    int key = team.top_key(unit, kDecodeKeys);
    NO_UNROLL
    for (int step = 0; step < unit.steps; ++step, key += team.key_stride(kDecodeKeys)) {
      loader.load_next(free_stage);
      const u32 stage = next(free_stage);
      ptx::wait_for_copies<kDecodeStages - 1>();
      __syncwarp();

      Softmax::Scores scores = {};
      Softmax::Weights weights;
      queries.times_keys(stage, scores);
      UNROLL
      for (auto& tile : scores) scale.cap(tile);
      if (!clear.covers(key, kDecodeKeys)) {
        UNROLL
        for (int block = 0; block < kRowBlocks; ++block)
          ShownScores(mask.visible(token_of_row(p, block * 8 + lane_index() / 4)), key)
              .hide_rest<0, kDecodeKeys>(scores[block / 2], block % 2);
      }
      softmax.update(scores, scale.after_cap, step == 0, weights,
                     [&](int block, float factor) { sums.rescale(block, factor); });
      sums.add_values(stage, weights);
      __syncwarp();
      free_stage = stage;
    }

    const bool last = ++index == pieces;
    // All warps have run the same number of steps, so the same stage is free in each one's ring.
    epilogue.run(free_stage, last && ends_block, [&](int group, auto total_of) {
      UNROLL
      for (int block = 0; block < kRowBlocks; ++block) {
        if (block != group) continue;
        const RowTotal total = softmax.total(block);
        if (lane_index() % 4 == 0) total_of(lane_index() / 4) = total;
        sums.spill(block, free_stage);
      }
    });
    if (last) return;
    piece = piece_of(share, p.decode_units, index, kDecodeKeys);
  }
}

}  // namespace decode
