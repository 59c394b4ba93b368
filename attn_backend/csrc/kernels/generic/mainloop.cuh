// The algorithm, for one warp and one work item on either path.
#pragma once
#include "kernels/generic/loader.cuh"
#include "kernels/generic/matrix.cuh"

namespace generic {

// A warp's rows: their softmax, and their output so far.
template <class Path>
class Rows {
  using Matrix = MatrixFor<Path::kRows, Path::kKeys, typename Path::KeyOperand>;
  using Softmax = typename Matrix::Softmax;
  using Scores = typename Softmax::Scores;
  static constexpr int kBands = Matrix::kBands;
  static constexpr bool kGathers = kShares && Path::kTeamsShareHead;

  const AttentionParams& p;
  const WorkTile& work;
  const int first_row;
  LogitScale<kGathers ? 2 * kBands : 1> scale;
  float slopes[kBands][2];
  Softmax softmax;
  typename Softmax::Weights weights;
  float sums[kBands][2 * Matrix::kLaneColumns] = {};

 public:
  DEVICE Rows(const AttentionParams& p, const WorkTile& work, int kv_head, int first_row)
      : p(p), work(work), first_row(first_row) {
    if constexpr (!kGathers) scale = {p, work.rows.request, kv_head};
    for_each_row([&](int band, int half) {
      Row row(p, work.rows, kv_head, first_row + Matrix::row(band, half));
      if constexpr (kGathers)
        scale.set(p, 2 * band + half, softmax_scale(p, row.gather(p).request, kv_head));
      softmax.reset(2 * band + half, row.live);
      if constexpr (kAlibi) slopes[band][half] = alibi_slope(p, work.rows.request, row.head);
    });
  }

  // Q K^T and the softmax step. Scores and weights do not fit in registers together, so a retry
  // computes Q K^T again. A tile `on_edge` must be `exact`, since only that way applies the mask.
  DEVICE void weigh(u32 queries, u32 keys, int key, bool on_edge, bool exact) {
    const auto factor = kAlibi ? decltype(scale.after_cap){{1.0f}} : scale.after_cap;
    Scores scores;
    softmax.update(
        scores, factor, exact, weights, [&](int row, float shrink) { rescale(row, shrink); },
        [&] {
          score(queries, keys, key, scores);
          softmax.weigh(scores, factor, weights);
        },
        [&] {
          score(queries, keys, key, scores);
          if (on_edge) apply_mask(scores, key);
        });
  }

  // The weights go unread, but only this shows the compiler that their registers were free.
  DEVICE void skip() {
    UNROLL
    for (auto& band : weights) {
      UNROLL
      for (auto& pair : band) pair = {};
    }
  }

  DEVICE void mma_pv(u32 values) { Matrix::mma_pv(values, weights, sums); }

  DEVICE void finish(const TeamEpilogue<Path>& epilogue, u32 area, bool can_wait) const {
    RowTotal totals[kBands][2];
    for_each_row([&](int band, int half) { totals[band][half] = softmax.total(2 * band + half); });
    __syncwarp();
    epilogue.run(area, can_wait, [&](int pass, auto total_of) {
      for_each_row([&](int band, int half) {
        const int row = Matrix::row(band, half) - pass * 8;
        if (u32(row) >= 8) return;
        if (Matrix::leads_row()) total_of(row) = totals[band][half];
        UNROLL
        for (int i = 0; i < Matrix::kLaneColumns; i += 2) {
          if (Matrix::column(i) < kValueSize)
            ptx::shared_at<float2>(Path::at(area, row, Matrix::column(i))) = {
                sums[band][score_index(half, i)], sums[band][score_index(half, i + 1)]};
        }
      });
    });
  }

 private:
  template <class Function>
  DEVICE static void for_each_row(Function function) {
    UNROLL
    for (int i = 0; i < 2 * kBands; ++i) function(i / 2, i % 2);
  }

  DEVICE int token(int band, int half) const {
    return token_of_row(p, first_row + Matrix::row(band, half));
  }

  // Turns scores into logits.
  DEVICE void add_alibi(Scores& scores, int key) const {
    for_each_row([&](int band, int half) {
      const float ahead = work.rows.diagonal + token(band, half) - key - Matrix::lane_key();
      UNROLL
      for (int i = 0; i < Matrix::kLaneKeys; ++i) {
        float& score = scores[band][score_index(half, i)];
        score = fmaf(score, scale.after_cap[0],
                     -slopes[band][half] * fabsf(ahead - Matrix::key_offset(i)));
      }
    });
  }

  DEVICE void apply_mask(Scores& scores, int key) const {
    const Mask mask(p, work);
    for_each_row([&](int band, int half) {
      const Span visible = mask.visible(token(band, half));
      const int own_key = key + Matrix::lane_key();
      const Span shown = {visible.begin - own_key, visible.end - own_key};
      UNROLL
      for (int i = 0; i < Matrix::kLaneKeys; ++i) {
        float& score = scores[band][score_index(half, i)];
        score = shown.holds(Matrix::key_offset(i)) ? score : -infinity();
      }
    });
  }

  DEVICE void score(u32 queries, u32 keys, int key, Scores& scores) const {
    UNROLL
    for (auto& band : scores) {
      UNROLL
      for (float& score : band) score = 0;
    }
    Matrix::mma_qk(queries, keys, scores);
    scale.cap(scores);
    if constexpr (kAlibi) add_alibi(scores, key);
  }

  DEVICE void rescale(int row, float factor) {
    UNROLL
    for (int i = 0; i < Matrix::kLaneColumns; ++i) sums[row / 2][score_index(row % 2, i)] *= factor;
  }
};

// `can_wait` says that the block has nothing to do afterwards.
template <class Path>
DEVICE void attend(const AttentionParams& p, int warp, bool can_wait) {
  const Task& task = task_of(warp);
  const WorkTile& work = task.item.tile;
  const u32 queries = Path::area(warp);

  RowCopy<Query, QueryOperand<typename Path::KeyOperand>, Path::kRows, kHeadSize> query_copy;
  query_copy.start(queries, [&](int first, int offset) {
    Row row(p, work.rows, task.kv_head, Path::first_row(warp) + first + offset);
    if constexpr (Path::kTeamsShareHead) row.gather(p);
    return SourceRow{row.query(p), row.live};
  });
  Loader<Path> loader(p, warp);
  Rows<Path> rows(p, work, task.kv_head, Path::first_row(warp));
  query_copy.land(queries);
  if constexpr (CacheFormat::kRotated) {
    __syncwarp();
    rotate_queries<Query, kHeadSize, Path::kRows>(
        [&](int row, int chunk) { return queries + row * kKeyPitch + chunk * 16; });
  }

  NO_UNROLL
  for (int step = 0;; ++step) {
    const u32 keys = loader.keys(step);
    const int key = task.key(step);
    // All lanes agree. The votes tell the compiler so.
    const bool in_view = __any_sync(kAllLanes, task.seen.meets(key, Path::kKeys));
    const bool on_edge = __any_sync(kAllLanes, !task.unmasked.covers(key, Path::kKeys));
    const bool first = __any_sync(kAllLanes, step == 0 || key + Path::kKeys >= task.seen.end);
    // ALiBi is always exact. Without a causal mask its logits rise up to the diagonal, and would
    // fail try after try.
    if (in_view)
      rows.weigh(queries, keys, key, on_edge, first || on_edge || kAlibi || kBatchInvariant);
    else
      rows.skip();
    const bool last = __any_sync(kAllLanes, step + 1 == work.keys.steps);
    const u32 values = loader.values(step, last);
    if (in_view) rows.mma_pv(values);
    if (last) break;
  }
  rows.finish(TeamEpilogue<Path>(p, task.item, Path::team(work, rematerialise(warp))), queries,
              can_wait);
}

}  // namespace generic
