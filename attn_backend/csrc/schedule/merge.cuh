// The split-KV merge. Each split leaves its rows' unnormalised outputs and softmax totals in its
// slot. Slots are summed in order, so the result is the same whichever block does it.
//
// A *merger* is a warp or a team, and sums `kOwnColumns` of its rows. Where several divide a row's
// columns, each stores the same totals.
//
// The merge falls to the split that finishes last. One SM reads slowly, so a split whose block has
// nothing else to do offers to take a slice, and waits a few microseconds for the others to finish.
// If they do not, it withdraws its offer and leaves. No block's progress depends on another.
#pragma once
#include "attention/row.cuh"
#include "ptx/sync.cuh"

// `kChunks` chunks of four columns of one row, summed over partial results with the online
// softmax's rescaling.
template <int kChunks>
struct RowSum {
  RowTotal total = {kNoLogit, 0};
  float4 chunks[kChunks] = {};

  // Each of `totals` is a RowTotal: x is the reference, and y the sum.
  template <int kBatch>
  DEVICE void add(const float2 (&totals)[kBatch], const float4 (&outputs)[kBatch][kChunks]) {
    float top = total.reference;
    UNROLL
    for (float2 other : totals) top = fmaxf(top, other.x);
    const float rescale = ptx::exp2(total.reference - top);
    total = {top, total.sum * rescale};
    UNROLL
    for (float4& s : chunks) s = {s.x * rescale, s.y * rescale, s.z * rescale, s.w * rescale};
    UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const float weight = ptx::exp2(totals[i].x - top);
      total.sum = fmaf(weight, totals[i].y, total.sum);
      UNROLL
      for (int c = 0; c < kChunks; ++c) add_weighted(chunks[c], weight, outputs[i][c]);
    }
  }
};

// The part of a tile's first token, or kNoPart if its rows share no prefix.
DEVICE int first_part_of(const AttentionParams& p, const QueryRows& rows) {
  if (!kShares || ptx::load(&p.sharing->tokens) == 0) return kNoPart;
  return rows.request == kGathered ? rows.first_token : ptx::load(p.first_own_part + rows.request);
}

struct PartialResults {
  const AttentionParams& p;
  KvSplit split;
  int first_column = 0;
  int first_part = kNoPart;
  int first_offerer = 0;  // the split that offers to merge the first slice

  // Whether the rows share a prefix. Such rows are merged by schedule/prefix_merge.cuh, which also
  // applies V's descale. Others are stored with the descale, and merged by `arrive_and_merge`.
  DEVICE bool are_parts() const { return kShares && first_part != kNoPart; }

  // Where this split leaves `row`, which is number `slot_row` in a slot.
  DEVICE float* output(int slot_row, const Row& row) const { return output(place(slot_row, row)); }

  DEVICE void store_total(int slot_row, const Row& row, RowTotal total) const {
    p.partial_totals[place(slot_row, row)] = total;
    if (are_parts() && split.index == 0)
      p.part_splits[part_row(row)] = {first_place(slot_row), split.count};
  }

  // A set of threads calls this once its partial results are written. `merger` describes the set:
  // - `merger_id` tells it from the other sets in its block;
  // - it covers its rows in `passes`, with 2^`row_shift` threads to a row;
  // - `row`, `slot_row` and `sink` give this thread's row in a pass, of whatever request, and it is
  //   number `thread_in_row` there;
  // - `broadcast(f)` runs f in one warp, after all have written, and gives all the result.
  // `can_wait` says that the block has nothing to do afterwards.
  template <class Merger>
  DEVICE void arrive_and_merge(const Merger& merger, bool can_wait) const {
    if (merger.passes == 0 || are_parts()) return;
    // A task keeps about sixteen loads in flight: the fewer the splits, the more columns it covers.
    constexpr int kChunkShift = ceil_log2(kRowChunks);
    const int thread_shift = max(kChunkShift - merger.row_shift, 0);
    const int width_shift = min(thread_shift, max(__clz(split.count - 1) - 28, 0));
    const int task_shift = thread_shift - width_shift, tasks = merger.passes << task_shift;
    const int slices = min(min(tasks, split.count), 32 - kCountBits);

    NO_UNROLL
    for (u32 taken = merger.broadcast([&] { return arrive(merger.merger_id, slices, can_wait); });
         taken; taken &= taken - 1) {
      NO_UNROLL
      for (int task = __ffs(taken) - 1; task < tasks; task += slices) {
        const int pass = task >> task_shift;
        const int chunk = ((task - (pass << task_shift)) << (width_shift + merger.row_shift)) +
                          merger.thread_in_row;
        const Task work = {merger.row(pass), merger.slot_row(pass), chunk, 1 << merger.row_shift,
                           merger.sink(pass)};
        if (width_shift == 0)
          merge<1>(work);
        else if (width_shift == 1)
          merge<2>(work);
        else if (width_shift == 2)
          merge<4>(work);
        else if constexpr (kChunkShift - Merger::kLeastRowShift >= 3)
          merge<8>(work);
      }
    }
    __syncwarp();
  }

 private:
  static constexpr int kRowChunks = kOwnColumns / 4;
  static constexpr bool kFillsTasks = kRowChunks == 1 << ceil_log2(kRowChunks);
  static constexpr int kCountBits = 8;
  // How long an offer stands. MLA's splits finish further apart.
  static constexpr int kPolls = kValueSize < 512 ? 24 : 96;

  // Chunks of four columns of one row, from `chunk` on and `stride` apart.
  struct Task {
    Row row;
    int slot_row, chunk, stride;
    float sink;
  };

  DEVICE int part_row(const Row& row) const {
    return (first_part + row.token_in_tile) * p.q_heads + row.head;
  }
  DEVICE int first_place(int slot_row) const { return split.first_slot * kSlotRows + slot_row; }
  DEVICE int place(int slot_row, const Row& row) const {
    return are_parts() && split.index == 0 ? p.first_part_row + part_row(row)
                                           : split.slot() * kSlotRows + slot_row;
  }
  DEVICE float* output(int place) const {
    return p.partial_outputs + place * kValueSize + first_column;
  }

  // Returns a bit for each slice that is this split's to merge.
  DEVICE u32 arrive(int merger_id, int slices, bool can_wait) const {
    // The low `kCountBits` count arrivals, and each higher bit is an offer to merge one slice.
    // The last to arrive clears the count and each split its own offer, ready for the next launch.
    u32* const word = p.arrivals + split.first_slot * kArrivalsPerSlot + merger_id;
    auto count = [](u32 state) { return state % (1 << kCountBits); };
    const int slice = split.index - first_offerer + (split.index < first_offerer) * split.count;
    const u32 offer = can_wait && slices > 1 && slice < slices ? 1 << slice : 0;
    // All lanes follow one path. A loop in one lane would cost the whole kernel its uniform
    // registers.
    const bool acts = lane_index() == 0;
    u32 state = uniform(acts ? ptx::fetch_add(word, (offer << kCountBits) + 1) : 0);
    if (count(state) == split.count - 1) {
      if (acts) ptx::add(word, -((offer << kCountBits) + split.count));
      return ((1 << slices) - 1) & ~(state >> kCountBits);
    }
    if (offer == 0) return 0;

    // A count of zero means that the last to arrive has cleared it.
    auto all_arrived = [&] { return count(state) == 0 || count(state) == split.count; };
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
    constexpr int kBatch = 16 / kChunks;  // splits whose loads are in flight together
    const auto& [row, slot_row, chunk, stride, sink] = task;
    const bool wanted = row.exists && chunk < kRowChunks;
    auto in_row = [&](int c) { return kFillsTasks || task.chunk + c * task.stride < kRowChunks; };
    RowSum<kChunks> sum;
    // Few warps run this, so instructions cost as much as loads. Hence the constant offsets.
    const auto* next_total =
        reinterpret_cast<const float2*>(p.partial_totals + first_place(slot_row));
    const auto* next_output =
        reinterpret_cast<const float4*>(output(first_place(slot_row))) + chunk;
    constexpr int kSlotChunks = kSlotRows * kValueSize / 4;
    NO_UNROLL
    for (int left = split.count; left > 0; left -= kBatch) {
      const int count = wanted ? left : 0;
      float2 totals[kBatch];
      float4 outputs[kBatch][kChunks];
      UNROLL
      for (int i = 0; i < kBatch; ++i) {
        totals[i] = ptx::load_from_l2_or(i < count, next_total + i * kSlotRows, {kNoLogit, 0});
        UNROLL
        for (int c = 0; c < kChunks; ++c)
          outputs[i][c] = ptx::load_from_l2_or(i < count && in_row(c),
                                               next_output + c * stride + i * kSlotChunks, {});
      }
      next_total += kBatch * kSlotRows, next_output += kBatch * kSlotChunks;
      sum.add(totals, outputs);
    }
    if (!wanted) return;
    const Normaliser normaliser = row.normaliser(sum.total, sink);
    UNROLL
    for (int c = 0; c < kChunks; ++c)
      if (in_row(c))
        row.store(row.output(p) + first_column, chunk + c * stride, sum.chunks[c],
                  normaliser.factor);
    if (chunk == 0) row.store_lse(p, normaliser);
  }
};
