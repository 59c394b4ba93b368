// The producer warps: one schedules and loads the held tiles, and one serves each passing stage.
#pragma once
#include "kernels/sm90/backward/layout.cuh"
#include "ptx/tma.cuh"

// All are [request, token, head, column], in boxes of 64 tokens and 64 columns.
struct BackwardMaps {
  TensorMap of[2][2];  // by side: q and d_out, or k and v
};

namespace sm90::backward {

class Loader {
  const BackwardParams& p;
  const BackwardMaps& maps;
  const u32 landed;
  u32 phase = 0;

 public:
  DEVICE Loader(const BackwardParams& p, const BackwardMaps& maps, int warp)
      : p(p), maps(maps), landed(kLanded + 8 * warp) {}

  // Fills a stage with the request's tokens from `token` on. `live` counts from there.
  template <Side kSide, int kRows, class Ring>
  DEVICE void load(const Ring& ring, const Assignment& work, int token, int head, Span live) {
    using Rows = Tile<bf16, kRows, kColumns>;
    const bool is_whole = uniform(live.covers(0, kRows));
    const u32 barrier = is_whole ? ring.full() : landed;
    const int request = uniform(p.cu_seqlens_q ? 0 : work.tile.request);
    const int stored =
        token + uniform(kSide == kHeld ? work.tile.origin : work.tile.passing_origin);
    const i64 half = first_half(p, head, uniform(work.first_query_tile)) + token / 64;
    ring.wait_empty();
    if (ptx::elect_one()) {
      ptx::mbarrier_arrive_expecting(barrier,
                                     2 * Rows::kBytes + (kSide == kQueries) * kStageStatistics);
      if (kSide == kQueries)
        ptx::load_bytes(statistics_of(ring.stage), p.statistics + half, kStageStatistics, barrier);
      UNROLL
      for (int box = 0; box < 2 * Rows::kSlabs * kRows / 64; ++box) {
        const int row = box * 64 % kRows, slab = box * 64 / kRows;
        ptx::load_box(ring.data() + box * 64 * Rows::kWidth, maps.of[kSide][slab / Rows::kSlabs],
                      barrier, slab % Rows::kSlabs * 64, head, stored + row, request);
      }
    }
    if (is_whole) return;

    // A dead token may hold NaN, which a weight of zero would not hide.
    ptx::mbarrier_wait(landed, phase);
    phase ^= 1;
    NO_UNROLL
    for (int row = lane_index() / 8; row < kRows; row += 4) {
      UNROLL
      for (int slab = 0; slab < 2 * Rows::kSlabs; ++slab) {
        const u32 chunk = slab * Rows::kSlabBytes + row * Rows::kWidth + lane_index() % 8 * 16;
        if (!live.holds(row)) ptx::shared_at<uint4>(ring.data() + chunk) = {};
      }
    }
    ptx::fence_async_proxy();
    arrive<kOneLane>(ring.full());
  }
};

// The list goes back and forth over the blocks, and every other round walks its steps the other
// way. Under a causal mask all blocks are then at the same few tokens, which they share in L2.
DEVICE Assignment assign(const BackwardParams& p, int round) {
  const int heads = kHoldsKeys ? p.kv_heads : p.q_heads;
  const int item = assigned_tile(round, blockIdx.x, gridDim.x);
  Assignment work = {};
  if (item / heads >= (kHoldsKeys ? p.key_tiles : p.query_tiles)) return work;
  work.tile = ptx::load((kHoldsKeys ? p.key_list : p.query_list) + item / heads);
  work.head = item % heads;
  const bool descends = kHoldsKeys != (round % 2 && !p.batch_invariant);
  work.start = work.tile.first_passing + descends * (work.tile.steps - 1) * kStep;
  work.stride = descends ? -kStep : kStep;
  work.first_query_tile = first_tile<kQueries>(p, work.tile.request);
  work.softmax_scale = request_scale(p, work.tile.request);
  work.scale.set(p, 0, work.softmax_scale);
  return work;
}

DEVICE void run_scheduler(const BackwardParams& p, const BackwardMaps& maps) {
  const int items = kHoldsKeys ? p.key_tiles * p.kv_heads : p.query_tiles * p.q_heads;
  const int rounds = ceil_div<int>(items, gridDim.x);
  Loader loader(p, maps, 0);
  WorkRing ring;
  HeldRing held;
  NO_UNROLL
  for (int round = 0; round <= rounds; ++round) {
    const Assignment work = assign(p, round);
    if (round < rounds && uniform(work.tile.steps) == 0) continue;
    ring.wait_empty();
    if (lane_index() == 0) ring.assignment() = work;
    ring.publish();
    if (round == rounds) return;
    loader.load<kHeld, kHeldRows>(held, work, uniform(work.tile.first), uniform(work.head),
                                  work.tile.live);
    held.advance();
  }
}

DEVICE void run_passing_loader(const BackwardParams& p, const BackwardMaps& maps, u32 own_stage) {
  Loader loader(p, maps, 1 + own_stage);
  PassingRing passing;
  for (WorkRing ring; ring.wait_for_work(); ring.release()) {
    const Assignment& work = ring.assignment();
    work.for_each_step(p, [&](int token, int head, bool) {
      const Span live = work.tile.live_passing;
      if (passing.stage == own_stage)
        loader.load<kHoldsKeys ? kQueries : kKeys, kStep>(passing, work, token, head,
                                                          {live.begin - token, live.end - token});
      passing.advance();
    });
  }
}

}  // namespace sm90::backward
