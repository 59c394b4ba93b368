// Stream-K: lays work tiles end to end by cost, and cuts that list into equal ranges, one for each
// block. A cut inside a tile splits its keys between two blocks.
#pragma once
#include "schedule/planner/params.cuh"
#include "schedule/planner/scan.cuh"

struct StreamK {
  const WorkTile* tiles;
  const i64* starts;  // [count + 1], in cost
  int count;
  int tile_keys;     // of one warp's step
  int longest;       // the cost of the costliest tile
  int step_cost;     // of a full step
  int tile_cost;     // of starting and finishing a work item
  int merge_cost;    // of splitting a tile at all
  int split_cost;    // of merging each of its splits
  float least_fill;  // fraction of the blocks that must stay busy
  int max_splits;

  // Ranks outside [first_rank, first_rank + ranks) get an empty range.
  DEVICE void assign(const PlanParams& p, StreamKRange* ranges, int first_rank, int ranks) const {
    __shared__ Cut cuts[kPlanThreads];  // where each rank's range starts
    const int rank = threadIdx.x, place = rank - first_rank;
    cuts[rank] = {place < 0 ? 0 : count, 0};
    if (count > 0 && place >= 0 && place < ranks) {
      const double each = quota(ranks);
      cuts[rank] = cut_at(i64(place * each + 0.5), each);
    }
    __syncthreads();

    // This rank's KV split of the tile in which rank `other`'s range starts. A tile whose splits
    // start at rank r takes slots from 2 r on. The next split tile starts no sooner than on this
    // one's last rank, so their slots never overlap.
    auto split_at = [&](int other) {
      auto inside = [&](int r) { return cuts[r].tile == cuts[other].tile && cuts[r].step > 0; };
      int first = other, last = other;
      while (inside(first - 1)) --first;
      while (inside(last + 1)) ++last;
      return KvSplit{2 * (first - 1), last - first + 2, rank - (first - 1)};
    };
    auto item = [&](int index) {
      const Cut begin = cuts[rank], end = cuts[rank + 1];
      WorkItem item = WorkItem::whole(tiles[index]);
      KeyRange& keys = item.tile.keys;
      if (index == end.tile) {
        keys.steps = end.step;
        item.split = split_at(rank + 1);
      }
      if (index == begin.tile && begin.step > 0) {
        keys.first += begin.step * tile_keys << item.tile.team_shift;
        keys.steps -= begin.step;
        if (index != end.tile) item.split = split_at(rank);
      }
      return item;
    };
    if (rank < p.blocks) {
      const int first = cuts[rank].tile;
      const int items = cuts[rank + 1].tile - first + (cuts[rank + 1].step > 0);
      StreamKRange& range = ranges[rank * p.rank_stride % p.blocks];
      range.first_tile = first, range.items = items, range.rank = rank;
      range.first = items > 0 ? item(first) : WorkItem{};
      range.last = items > 1 ? item(first + items - 1) : WorkItem{};
    }
    __syncthreads();
  }

 private:
  struct alignas(8) Cut {
    int tile, step;
  };

  DEVICE bool worth_splitting(i64 cost) const {
    return max_splits > 1 && cost > tile_cost + 2 * merge_cost;
  }

  // The cost of one range.
  DEVICE double quota(int blocks) const {
    // Leaving a few blocks idle lets the cuts through equal tiles fall on their ends, or at the
    // same keys in each. The first saves merges, and the second lets blocks share what L2 holds.
    const double even =
        count >= blocks ? double(count) / ceil_div(count, blocks) : blocks / count * count;
    const bool alike = longest <= 1.25 * starts[count] / count;
    const double fair = starts[count] / (alike && even >= least_fill * blocks ? even : blocks);
    // One block merges all splits of a tile, so past this many they cost more than they save.
    const int splits =
        worth_splitting(longest) ? max(int(sqrtf(float(longest) / split_cost)), 2) : 1;
    // Cuts at any offset can make one split more than the length suggests.
    const int allowed = min(splits, max(max_splits - 1, 1));
    return fmax(fmax(fair, double(longest) / allowed), double(step_cost + 1));
  }

  // The cut at a position along the list, in cost. One near a tile's end moves to that end, which
  // saves a merge.
  DEVICE Cut cut_at(i64 position, double quota) const {
    if (position >= starts[count]) return {count, 0};
    const int tile = last_at_most(starts, count, position);
    const i64 before = position - starts[tile], after = starts[tile + 1] - position;
    const double slack = fmin(0.5 * merge_cost + 0.02 * quota, 0.4 * quota);
    const int steps = tiles[tile].keys.steps;
    int step = before < after ? 0 : steps;
    if (worth_splitting(before + after) && min(before, after) > slack)
      step = max(
          int(floor((before - 0.5 * tile_cost) * steps / (before + after - tile_cost) + 0.5)), 0);
    return step >= steps ? Cut{tile + 1, 0} : Cut{tile, step};
  }
};
