// Merges the pieces of a cut unit. Each piece leaves its rows' sums and totals in global
// memory, and they are summed in order, so the result is the same whoever does it.
//
// The merge falls to whichever piece finishes last. One SM reads slowly, so a piece whose block has
// nothing else to do offers to take a slice, and stays a few microseconds for the others to finish.
// If they do not, it withdraws its offer and leaves. No block's progress depends on another.
#pragma once
#include "common/row.cuh"
#include "ptx/sync.cuh"

// The columns that one crew sums. Crews with the same rows each store the same LSEs.
constexpr int kOwnColumns = least(kValueSize, 256);

struct Partials {
  const AttentionParams& p;
  Split split;
  int first_column = 0;

  DEVICE RowTotal* total(int piece, int row) const { return p.partial_totals + index(piece, row); }
  DEVICE float* values(int piece, int row) const {
    return p.partial_rows + index(piece, row) * kValueSize + first_column;
  }

  // A set of threads calls this once its partial results are written. `crew` describes it:
  // - `part` tells it from the other sets in its block;
  // - its rows come in `row_groups` groups, with 2^`row_shift` threads to a row;
  // - `row`, `partial_row` and `sink` give this thread's row of a group, and it is number
  //   `thread_in_row` there;
  // - `agree(f)` runs f in one warp, after what all wrote, and gives all the result.
  template <class Crew>
  DEVICE void finish(const Crew& crew, bool has_time) const {
    if (crew.row_groups == 0) return;
    // A task keeps about sixteen loads in flight: the fewer the pieces, the more columns it covers.
    constexpr int kChunkShift = ceil_log2(kRowChunks);
    const int thread_shift = max(kChunkShift - crew.row_shift, 0);
    const int width_shift = min(thread_shift, max(__clz(split.pieces - 1) - 28, 0));
    const int task_shift = thread_shift - width_shift, tasks = crew.row_groups << task_shift;
    const int slices = min(min(tasks, split.pieces), 32 - kCountBits);

    NO_UNROLL
    for (u32 taken = crew.agree([&] { return arrive(crew.part, slices, has_time); }); taken;
         taken &= taken - 1) {
      NO_UNROLL
      for (int task = __ffs(taken) - 1; task < tasks; task += slices) {
        const int group = task >> task_shift;
        const int chunk =
            ((task - (group << task_shift)) << (width_shift + crew.row_shift)) + crew.thread_in_row;
        const Task work = {crew.row(group), crew.partial_row(group), chunk, 1 << crew.row_shift,
                           crew.sink(group)};
        if (width_shift == 0)
          merge<1>(work);
        else if (width_shift == 1)
          merge<2>(work);
        else if (width_shift == 2)
          merge<4>(work);
        else if constexpr (kChunkShift - Crew::kLeastRowShift >= 3)
          merge<8>(work);
      }
    }
    __syncwarp();
  }

 private:
  static constexpr int kRowChunks = kOwnColumns / 4;
  static constexpr bool kFillsTasks = kRowChunks == 1 << ceil_log2(kRowChunks);
  static constexpr int kCountBits = 8;
  static constexpr int kPolls = 24;

  // Chunks of four columns of one row, from `chunk` on and `stride` apart.
  struct Task {
    Row row;
    int partial_row, chunk, stride;
    float sink;
  };

  // Returns a bit for each slice that is this piece's to merge.
  DEVICE u32 arrive(int part, int slices, bool has_time) const {
    // The word holds the offers above a count of arrivals, and ends at zero for the next launch.
    u32* const word = p.arrivals + split.first_seat * kArrivalsPerBlock + part;
    auto count = [](u32 state) { return state % (1 << kCountBits); };
    const u32 offer = has_time && slices > 1 && split.index < slices ? 1 << split.index : 0;
    // All lanes follow one path. A loop in one lane would cost the whole kernel its uniform
    // registers.
    const bool acts = lane_index() == 0;
    u32 state = uniform(acts ? ptx::fetch_add(word, (offer << kCountBits) + 1) : 0);
    if (count(state) == split.pieces - 1) {
      if (acts) ptx::add(word, -((offer << kCountBits) + split.pieces));
      return ((1 << slices) - 1) & ~(state >> kCountBits);
    }
    if (offer == 0) return 0;

    auto all_arrived = [&] { return count(state) == 0 || count(state) == split.pieces; };
    NO_UNROLL
    for (int poll = 0; poll < kPolls; ++poll) {
      state = uniform(acts ? ptx::load_acquire(word) : 0);
      if (all_arrived()) {
        if (acts) ptx::add(word, -(offer << kCountBits));
        return offer;
      }
    }
    state = uniform(acts ? ptx::fetch_add(word, -(offer << kCountBits)) : 0);
    return all_arrived() ? offer : 0;
  }

  template <int kChunks>
  DEVICE void merge(const Task& task) const {
    constexpr int kBatch = 16 / kChunks;  // pieces whose loads are in flight together
    const auto& [row, partial_row, chunk, stride, sink] = task;
    const bool wanted = row.exists && chunk < kRowChunks;
    auto in_row = [&](int c) { return kFillsTasks || task.chunk + c * task.stride < kRowChunks; };
    RowTotal total = {kNoLogit, 0};
    float4 sums[kChunks] = {};
    // One warp runs this alone, so instructions count as much as loads: offsets are constants.
    const auto* first_total = reinterpret_cast<const float2*>(this->total(0, partial_row));
    const auto* first_part = reinterpret_cast<const float4*>(values(0, partial_row)) + chunk;
    constexpr int kPieceChunks = kPartialRows * kValueSize / 4;
    NO_UNROLL
    for (int left = split.pieces; left > 0; left -= kBatch) {
      const int count = wanted ? left : 0;
      float2 totals[kBatch];
      float4 parts[kBatch][kChunks];
      UNROLL
      for (int i = 0; i < kBatch; ++i) {
        totals[i] = ptx::load_from_l2_or(i < count, first_total + i * kPartialRows, {kNoLogit, 0});
        UNROLL
        for (int c = 0; c < kChunks; ++c)
          parts[i][c] = ptx::load_from_l2_or(i < count && in_row(c),
                                             first_part + c * stride + i * kPieceChunks, {});
      }
      first_total += kBatch * kPartialRows, first_part += kBatch * kPieceChunks;
      float top = total.reference;
      UNROLL
      for (float2 part : totals) top = fmaxf(top, part.x);
      const float kept = ptx::exp2(total.reference - top);
      total = {top, total.sum * kept};
      UNROLL
      for (float4& s : sums) s = {s.x * kept, s.y * kept, s.z * kept, s.w * kept};
      UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const float weight = ptx::exp2(totals[i].x - top);
        total.sum = fmaf(weight, totals[i].y, total.sum);
        UNROLL
        for (int c = 0; c < kChunks; ++c) add_weighted(sums[c], weight, parts[i][c]);
      }
    }
    if (!wanted) return;
    const Normaliser normaliser = row.normaliser(total, sink);
    UNROLL
    for (int c = 0; c < kChunks; ++c)
      if (in_row(c))
        row.store(row.output(p) + first_column, chunk + c * stride, sums[c], normaliser.factor);
    if (chunk == 0) row.store_lse(p, normaliser);
  }

  // The next cut unit starts no sooner than on this one's last seat, so two places a seat will do.
  DEVICE int index(int piece, int row) const {
    return (2 * split.first_seat + piece) * kPartialRows + row;
  }
};
