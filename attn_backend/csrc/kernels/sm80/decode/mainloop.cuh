// The decode path, which is bound by memory.
//
// Every warp is on its own until a work item ends. It copies its tiles with cp.async and multiplies
// them with mma, so the main loop has no barrier. A work tile gives the warps one KV head each,
// which reads whole pages and needs no combining, or a team of them to one head when heads are few.
#pragma once
#include "attention/epilogue.cuh"
#include "kernels/sm80/decode/loader.cuh"
#include "kernels/sm80/decode/mma.cuh"
#include "kernels/sm80/decode/mma_compact.cuh"
#include "kernels/sm80/decode/writer.cuh"

namespace decode {

// What a block reads of the plan before it starts. None of these loads waits for another.
struct Opening {
  int items, contended_tokens;
  WorkItem item;

  Opening() = default;

  DEVICE explicit Opening(const AttentionParams& p)
      : items(range_of(p).items()),
        contended_tokens(count_contended_tokens(p)),
        item(range_of(p).item(0)) {}
};

// Runs the block's stream-K range. `ends_block` says that the block has nothing to do afterwards.
DEVICE void run_range(const AttentionParams& p, const Opening& opening, int warp, bool ends_block) {
  const int items = opening.items;
  WorkItem item = opening.item;
  Loader loader(p, warp, items);
  if (items > 0) {
    loader.open(item.tile);
    loader.prefetch_first_tiles();
  }
  Writer writer(p, warp, items, opening.contended_tokens);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (items == 0) return;

  const u32 ring = ring_of(warp);
  u32 free_stage = ring;
  auto next = [&](u32 stage) {
    return stage + kStageBytes == ring + kRingBytes ? ring : stage + kStageBytes;
  };
  // Fill all but one stage of the ring. An item's new tokens must be stored before it is loaded.
  // The new tokens of later items are stored while the first tiles are on their way.
  NO_UNROLL
  for (int i = 0;; ++i) {
    const bool ring_is_full = i == kDecodeStages - 1;
    writer.write_items(ring_is_full ? items : loader.items_reached());
    if (ring_is_full) break;
    loader.load_next(free_stage);
    free_stage += kStageBytes;
  }
  loader.prefetch_later_items();
  __syncwarp();

  for (int index = 0;;) {
    const WorkTile& work = item.tile;
    const Team team(work.team_shift, warp);
    const int kv_head = work.rows.kv_head + team.index;
    const Mask mask(p, work);
    const Span unmasked = mask.seen_by_all(0, work.rows.tokens - 1), seen = mask.seen_by_any();

    Either<kCompact, CompactQueries<Cache>, Queries<Cache>> queries;
    Softmax softmax;
    Either<kCompact, CompactAccumulator<ValueCache>, Accumulator<Cache>> output;
    UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      const Row row(p, work.rows, kv_head, lane_row(0, i));
      queries.load(i, row.query(p), row.live);
      softmax.reset(i, row.live);
    }
    const TeamEpilogue<SpillArea> epilogue(p, item, team);
    const LogitScale<> scale(p, work.rows.request, kv_head);
    queries.convert_to_operand();

    int key = team.top_key(work.keys, kDecodeKeys);
    NO_UNROLL
    for (int step = 0; step < work.keys.steps; ++step, key += team.key_stride(kDecodeKeys)) {
      loader.load_next(free_stage);
      const u32 stage = next(free_stage);
      ptx::wait_for_copies<kDecodeStages - 1>();
      __syncwarp();

      Softmax::Scores scores = {};
      Softmax::Weights weights;
      queries.mma_qk(stage, scores);
      scale.cap(scores);
      if (!unmasked.covers(key, kDecodeKeys)) apply_mask<kLaneRows>(p, mask, 0, key, scores);
      softmax.update(scores, scale.after_cap, step == 0, weights,
                     [&](int row, float factor) { output.rescale(row, factor); });
      output.mma_pv(stage, {seen.begin - key, seen.end - key}, weights);
      __syncwarp();
      free_stage = stage;
    }

    const bool last = ++index == items;
    // All warps have run the same number of steps, so the same stage is free in each one's ring.
    epilogue.run(free_stage, last && ends_block, [&](int pass, auto total_of) {
      UNROLL
      for (int i = 0; i < kLaneRows; ++i) {
        if (i != pass) continue;
        const RowTotal total = softmax.total(i);
        if (lane_index() % 4 == 0) total_of(lane_index() / 4) = total;
        output.spill(i, free_stage);
      }
    });
    if (last) return;
    item = range_of(p).item(index);
  }
}

}  // namespace decode
