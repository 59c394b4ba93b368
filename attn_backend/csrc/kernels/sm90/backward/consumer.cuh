// A consumer warpgroup: 64 rows of each held tile.
//
// Its scores have the held tokens for rows, so they feed the next products from registers. With
// keys held they are the transpose of the forward pass's.
#pragma once
#include "kernels/sm90/backward/epilogue.cuh"
#include "kernels/sm90/backward/layout.cuh"
#include "kernels/sm90/backward/query_sums.cuh"
#include "kernels/sm90/mma.cuh"
#include "pipeline/barriers.cuh"

namespace sm90::backward {

using Scores = float[1][kStep / 2];

// Those of the queries that a lane's scores belong to: its two rows, or else their columns.
class Statistics {
  u32 address;
  float of_rows[3][2];

 public:
  bool renormalised;

  DEVICE void read(u32 stage, int warp) {
    address = statistics_of(stage);
    const RowStatistics* const halves = &ptx::shared_at<RowStatistics>(address);
    if constexpr (kHoldsKeys) {
      const u32 flag = halves[lane_index() / 4 % (kStep / 64)].renormalised[lane_index() % 4];
      renormalised = __any_sync(kAllLanes, flag);
    } else {
      const RowStatistics& own = halves[warp / 4];
      renormalised = uniform(own.renormalised[warp % 4]);
      UNROLL
      for (int i = 0; i < 6; ++i)
        of_rows[i / 2][i % 2] =
            own.values[i / 2][RowStatistics::place(lane_row(warp % 4 * 16, i % 2))];
    }
  }

  // Calls `use(i, statistic)` for each of the lane's scores.
  template <Statistic kWhich, class Use>
  DEVICE void for_each(Use use) const {
    UNROLL
    for (int column = 0; column < kStep; column += 16) {
      float4 four = {};
      if constexpr (kHoldsKeys)
        four = ptx::shared_at<float4>(address + column / 64 * sizeof(RowStatistics) +
                                      4 * (kWhich * 64 + column % 64) + lane_index() % 4 * 16);
      const float of_columns[] = {four.x, four.y, four.z, four.w};
      UNROLL
      for (int i = 0; i < 8; ++i)
        use(column / 2 + i,
            kHoldsKeys ? of_columns[i / 4 * 2 + i % 2] : of_rows[kWhich][i / 2 % 2]);
    }
  }
};

class Consumer {
  static constexpr int kHeadWidth = ceil_div(kHeadSize, 16) * 16;
  static constexpr int kValueWidth = ceil_div(kValueSize, 16) * 16;

  // With unordered sums the warpgroups keep each other a step apart at most, and ping-pong on top
  // of that costs about 7%.
  static constexpr bool kPingPong = !kSumsQueries;

  const BackwardParams& p;
  const int warp, warpgroup;
  const PingPong<2> ping_pong;
  HeldRing held;
  PassingRing passing;
  QuerySums query_sums;

 public:
  DEVICE Consumer(const BackwardParams& p, int warp)
      : p(p), warp(warp), warpgroup(warp / 4), ping_pong{warpgroup}, query_sums(p, warp) {}

  DEVICE void run() {
    if (kPingPong) ping_pong.start();
    for (WorkRing ring; ring.wait_for_work(); ring.release()) differentiate(ring.assignment());
  }

 private:
  DEVICE void differentiate(const Assignment& work) {
    float d_held[kHeadWidth / 2] = {}, d_values[kValueWidth / 2] = {};
    const Span unmasked = seen_by_all(work.tile);
    const LogitScale<> scale = work.scale;
    Statistics statistics;
    held.wait_full();
    if (!kHoldsKeys) statistics.read(held.stage, warp);

    work.for_each_step(p, [&](int token, int head, bool is_last) {
      Scores scores, d_weights;
      Packed weights, d_logits;
      passing.wait_full();
      if (kPingPong) ping_pong.wait();
      issue_scores<kHeadSize>(scores, 0);
      issue_scores<kValueSize>(d_weights, 1);
      if (kPingPong) ping_pong.pass();
      if (kHoldsKeys) statistics.read(passing.stage, warp);

      ptx::wgmma_wait<1>();
      ptx::pin(scores[0]);
      scale.cap(scores);
      if (!unmasked.covers(token, kStep)) apply_mask(work.tile, token, scores);
      if (!kSoftcap) weigh(statistics, scale, scores);
      ptx::pin(scores[0]);

      // The branch also keeps ptxas from moving the wait above the exponentials.
      if (is_last) {
        ptx::wgmma_wait();
        if (!kSumsQueries) held.release();
      }
      ptx::wgmma_wait();
      ptx::pin(d_weights[0]);
      statistics.for_each<kDelta>([&](int i, float delta) {
        d_weights[0][i] -= delta;
        if (kSoftcap) d_weights[0][i] *= __saturatef(fmaf(-scores[0][i], scores[0][i], 1.0f));
      });
      if (kSoftcap) {  // Its derivative needed the capped scores until now.
        ptx::pin(d_weights[0]);
        weigh(statistics, scale, scores);
      }
      UNROLL
      for (int i = 0; i < kStep / 2; i += 2) {
        const float *const weight = scores[0] + i, *const centred = d_weights[0] + i;
        weights[i / 2] = ptx::pack<bf16>(weight[0], weight[1]);
        d_logits[i / 2] = ptx::pack<bf16>(weight[0] * centred[0], weight[1] * centred[1]);
      }

      Piece d_query;
      if constexpr (kSumsQueries) query_sums.exchange(d_logits);
      ptx::wgmma_fence();
      if constexpr (kSumsQueries) query_sums.issue(d_query, held.data());
      if (kHoldsKeys) issue_gradient<kValueWidth>(d_values, weights, 1);
      issue_gradient<kHeadWidth>(d_held, d_logits, 0);
      ptx::wgmma_commit();
      if constexpr (kSumsQueries) {
        ptx::wgmma_wait<1>();
        query_sums.add(d_query);
        query_sums.defer(first_half(p, head, uniform(work.first_query_tile)) + token / 64);
      }
      ptx::wgmma_wait();
      passing.release();
      ptx::pin(d_held);
      if (kHoldsKeys) ptx::pin(d_values);
    });

    if constexpr (kSumsQueries) query_sums.finish(held);
    const u32 slab = kOutputSlabs + warp * kOutputSlabBytes;
    store_gradient<kHeld, kHeadSize>(p, kHoldsKeys ? p.d_k : p.d_q, work.tile, work.head, warp,
                                     slab, d_held, work.softmax_scale);
    if (kHoldsKeys)
      store_gradient<kHeld, kValueSize>(p, p.d_v, work.tile, work.head, warp, slab, d_values, 1);
  }

  // Of this warp's rows.
  DEVICE Span seen_by_all(const HeldTile& tile) const {
    const Mask mask = mask_of<kHeld>(p, tile.live_passing, tile.diagonal);
    const Span seen = mask.seen_by_all(warp * 16, warp * 16 + 15);
    return {uniform(seen.begin), uniform(tile.live.covers(warp * 16, 16) ? seen.end : 0)};
  }

  DEVICE void apply_mask(const HeldTile& tile, int token, Scores& scores) const {
    const Mask mask = mask_of<kHeld>(p, tile.live_passing, tile.diagonal);
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row(warp * 16, half);
      RowMask(tile.live.holds(row) ? mask.visible(row) : Span{}, token)
          .apply<0, kStep>(scores[0], half);
    }
  }

  // Turns scores into weights.
  DEVICE static void weigh(const Statistics& statistics, LogitScale<> scale, Scores& scores) {
    if (statistics.renormalised)
      statistics.for_each<kReference>([&](int i, float reference) { scores[0][i] -= reference; });
    statistics.for_each<kOffset>([&](int i, float offset) {
      scores[0][i] = ptx::exp2(fmaf(scores[0][i], scale.after_cap[0], -offset));
    });
  }

  // The stages' first tiles give q . k, and their second d_out . v.
  template <int kSize>
  DEVICE void issue_scores(Scores& scores, int tile) const {
    issue_dot_products<bf16, kSize, kStep, Held, Passing>(
        scores[0], held.data() + tile * Held::kBytes + warpgroup * 64 * Held::kWidth,
        passing.data() + tile * Passing::kBytes);
  }

  template <int kWidth>
  DEVICE void issue_gradient(float* sums, const Packed& factors, int tile) const {
    const auto rows = ptx::MatrixDescriptor<128, Passing::kSlabBytes>::at(passing.data() +
                                                                          tile * Passing::kBytes);
    UNROLL
    for (int token = 0; token < kStep; token += 16)
      ptx::Wgmma<kWidth>::template transposed<bf16>(sums, factors + token / 4, rows + token * 128,
                                                    true);
  }
};

}  // namespace sm90::backward
