// The last phase of a launch that shares prefixes: it sums each token's parts into its output.
//
// A gathered tile's rows belong to many requests, and its KV splits end at about the same time. So
// the whole grid merges, in slices taken from an atomic counter, after a grid-wide barrier. That
// barrier would deadlock if a block still waited for an SM. So a block waits there only if every
// block has started. Otherwise it exits, and the others take more slices. The last to arrive always
// stays.
#pragma once
#include "pipeline/barriers.cuh"
#include "schedule/merge.cuh"

DEVICE SharingPlan read_sharing_plan(const AttentionParams& p) {
  return kShares ? ptx::load(p.sharing) : SharingPlan{};
}

// Counts this block as started. One warp of each block calls it, ahead of the block's work.
DEVICE void announce_block(const AttentionParams& p, const SharingPlan& sharing) {
  if (!kShares || uniform(sharing.tokens) == 0) return;
  ptx::wait_for_previous_kernel();
  if (lane_index() == 0) ptx::add(&p.prefix_merge->blocks, 1);
  __syncwarp();
}

// `kWarps` warps of each block run it. Warp 0 claims slices, and the others merge them.
template <int kWarps, int kBarrier>
class PrefixMerge {
  static constexpr int kSliceTasks = 32 * (kWarps - 1), kRowChunks = kValueSize / 4;
  static constexpr int kNoSlice = 0x7fffffff;

  const AttentionParams& p;
  const int warp, rows;
  int& claimed;  // in shared memory

 public:
  DEVICE PrefixMerge(const AttentionParams& p, int warp, int tokens, u32 spare_word)
      : p(p), warp(warp), rows(tokens * p.q_heads), claimed(ptx::shared_at<int>(spare_word)) {}

  // A task is some chunks of one row. Where rows are few they have many splits, and more and
  // smaller tasks keep more of those in flight.
  DEVICE void run() const {
    if (rows * kRowChunks <= 2 * gridDim.x * kSliceTasks)
      run<1>();
    else
      run<4>();
  }

 private:
  DEVICE static void sync() { ptx::barrier_sync(kBarrier, 32 * kWarps); }

  template <int kChunks>
  DEVICE void run() const {
    constexpr int kRowTasks = ceil_div(kRowChunks, kChunks);
    const int slices = ceil_div(rows * kRowTasks, kSliceTasks);
    sync();
    int next = warp == 0 ? arrive(slices) : 0;
    NO_UNROLL
    for (;;) {
      if (warp == 0 && lane_index() == 0) claimed = next;
      sync();
      const int slice = uniform(claimed);
      if (slice >= slices) break;
      if (warp == 0) {
        next = claim();
      } else {
        const u32 task = slice * kSliceTasks + (warp - 1) * 32 + lane_index();
        merge<kChunks, kRowTasks>(task / kRowTasks, task % kRowTasks);
      }
      sync();
    }
    if (warp == 0) depart();
  }

  // The grid-wide barrier. Returns the block's first slice, or kNoSlice if it must not wait. All
  // lanes follow one path, since a loop in one lane would cost the kernel its uniform registers.
  DEVICE int arrive(int slices) const {
    u32* const blocks = &p.prefix_merge->blocks;
    const bool acts = lane_index() == 0;
    u32 state = uniform(acts ? ptx::fetch_add(blocks, 1 << 16) : 0) + (1 << 16);
    if (state % (1 << 16) < gridDim.x) return kNoSlice;
    const int slice = claim();
    NO_UNROLL
    while (slice < slices && state >> 16 < gridDim.x)
      state = uniform(acts ? ptx::load_acquire(blocks) : 0);
    return slice;
  }

  DEVICE int claim() const {
    return uniform(lane_index() == 0 ? ptx::increment(&p.prefix_merge->next_slice, kNoSlice) : 0);
  }

  DEVICE void depart() const {
    if (lane_index() == 0 && ptx::fetch_add(&p.prefix_merge->departures, 1) == gridDim.x - 1)
      *p.prefix_merge = {};
  }

  // Parts and their splits are summed in a fixed order, so the result is the same whoever does it.
  template <int kChunks, int kRowTasks>
  DEVICE void merge(u32 index, int first_chunk) const {
    constexpr int kParts = 1 + kMostSharedNodes;
    const bool exists = index < rows;
    const int own_part = exists ? index / p.q_heads : 0, head = index % p.q_heads;
    const PartOwner owner = ptx::load(p.part_owners + own_part);
    const TokenParts token = ptx::load(p.token_parts + own_part);
    const float sink = sink_logit(p, head);

    int first_rows[kParts];
    PartSplits splits[kParts];
    UNROLL
    for (int i = 0; i < kParts; ++i) {
      const bool present = exists && token.parts[i] != kNoPart;
      const int row = token.parts[i] * p.q_heads + head;
      first_rows[i] = present ? p.first_part_row + row : kNoPart;
      const float2 bits =
          ptx::load_from_l2_or(present, reinterpret_cast<const float2*>(p.part_splits + row), {});
      splits[i] = {__float_as_int(bits.x), max(__float_as_int(bits.y) - 1, 0)};
    }
    RowSum<kChunks> sum;
    add<kParts, kRowTasks>(sum, first_chunk, [&](int i) { return first_rows[i]; });
    const float descale = value_scale(p, owner.request, head / p.group_size);

    // The later splits of all parts, as one list.
    auto later_row = [&](int place) {
      int row = kNoPart;
      UNROLL
      for (const PartSplits& part : splits) {
        row = u32(place) < part.count ? part.first_row + (place + 1) * kSlotRows : row;
        place -= part.count;
      }
      return row;
    };
    constexpr int kBatch = 16 / kChunks;
    NO_UNROLL
    for (int first = 0; __any_sync(kAllLanes, later_row(first) != kNoPart); first += kBatch)
      add<kBatch, kRowTasks>(sum, first_chunk, [&](int i) { return later_row(first + i); });

    const Row row(owner, head);
    const Normaliser normaliser(sum.total, sink);
    UNROLL
    for (int c = 0; c < kChunks; ++c) {
      const int chunk = first_chunk + c * kRowTasks;
      if (exists && chunk < kRowChunks)
        row.store(row.output(p), chunk, sum.chunks[c], normaliser.factor * descale);
    }
    if (exists && first_chunk == 0) row.store_lse(p, normaliser);
  }

  // Adds the scratch rows `row_of(0)` to `row_of(kBatch - 1)`, but for those that are kNoPart.
  template <int kBatch, int kRowTasks, int kChunks, class RowOf>
  DEVICE void add(RowSum<kChunks>& sum, int first_chunk, RowOf row_of) const {
    float2 totals[kBatch];
    float4 outputs[kBatch][kChunks];
    UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int row = row_of(i);
      const auto* chunks = reinterpret_cast<const float4*>(p.partial_outputs) + row * kRowChunks;
      totals[i] = ptx::load_from_l2_or(
          row != kNoPart, reinterpret_cast<const float2*>(p.partial_totals + row), {kNoLogit, 0});
      UNROLL
      for (int c = 0; c < kChunks; ++c) {
        const int chunk = first_chunk + c * kRowTasks;
        outputs[i][c] =
            ptx::load_from_l2_or(row != kNoPart && chunk < kRowChunks, chunks + chunk, {});
      }
    }
    sum.add(totals, outputs);
  }
};

// The warps call this once they have stored all their parts. `spare_word` is in shared memory.
template <int kWarps, int kBarrier>
DEVICE void merge_prefixes(const AttentionParams& p, const SharingPlan& sharing, int warp,
                           u32 spare_word) {
  if constexpr (kShares) {
    if (const int tokens = uniform(sharing.tokens); tokens > 0)
      PrefixMerge<kWarps, kBarrier>(p, warp, tokens, spare_word).run();
  }
}
