// Finds the shared prefixes in the block table, and makes query tiles of those that pay.
//
// A thread has one request, and the tree is descended in rounds. In each, the requests that have
// agreed so far and have the same next page form a cluster. Its longest request leads it. The
// others compare their pages with the leader's, every one, so any table gives a right plan. Then
// the cluster picks the lengths at which sharing gains most, and goes on from there.
#pragma once
#include "ptx/sync.cuh"
#include "schedule/planner/query_tiles.cuh"
#include "schedule/planner/scan.cuh"

// Running totals over the batch. All threads hold the same, except for the `own_` ones, which cover
// the nodes that this thread wrote.
struct SharingTotals {
  int query_tiles;
  int candidate_tokens = 0, tokens = 0, node_parts = 0;
  i64 own_gain = 0, own_saved_keys = 0;
};

class PrefixFinder {
  static constexpr int kRounds = 6, kNodesInCluster = 4, kBuckets = 2048;
  static constexpr int kThreadBits = ceil_log2(kPlanThreads), kNoLeader = -1;
  static constexpr int kComparisonsInFlight = 8;

  // Columns count pages. `leader` is kNoLeader once a request has left the search.
  struct alignas(16) Member {
    int leader, tokens;
    int compared;  // Columns before this one have been compared with the leader's,
    int match;     // and this is the first that is known to differ, or the request's limit.
  };

 public:
  struct Shared {
    Member members[kPlanThreads];
    u64 keys[kPlanThreads];
    int buckets[kBuckets];
    int per_thread[kPlanThreads];
    Span clusters[kPlanThreads];  // by leader, the threads among which its members lie
  };

 private:
  const PlanParams& p;
  Shared& shared;
  SharingTotals& totals;
  const int first_request, requests, thread = threadIdx.x;

  int tokens = 0, first_token = 0;
  int limit = 0;               // the pages that all of the request's queries see whole
  int begin = 0;               // the end of its last node
  int column = 0;              // the pages on which it agrees with the others of its `lineage`
  int lineage = 0, nodes = 0;  // the last round's leader, and how many nodes it has joined
  TokenParts first_parts = {{kNoPart, kNoPart, kNoPart, kNoPart}};

 public:
  // It takes the requests from `first_request` on, as many as there are threads.
  DEVICE PrefixFinder(const PlanParams& p, Shared& shared, SharingTotals& totals, int first_request)
      : p(p),
        shared(shared),
        totals(totals),
        first_request(first_request),
        requests(min(p.requests - first_request, kPlanThreads)) {}

  DEVICE void run() {
    read_request();
    NO_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int leader = find_leader();
      if (!__syncthreads_or(leader != kNoLeader && leader != thread)) break;
      const int match = compare_with_leader(leader);
      // A request that joins no node can next cluster with those that diverged from the same leader
      // at the same column.
      lineage = leader, column = leader == kNoLeader || leader == thread ? limit : match;
      bound_clusters(leader, match);
      NO_UNROLL
      for (int count = 0; count < kNodesInCluster && make_nodes();) ++count;
    }
    write_request();
  }

 private:
  DEVICE int request() const { return first_request + thread; }

  DEVICE int page(int of_thread, int at) const {
    return p.block_table[i64(first_request + of_thread) * p.table_stride + at];
  }

  // Only a request with few queries gains: many fill a tile on their own.
  DEVICE void read_request() {
    const int queries = thread < requests ? query_count(p, request()) : 0;
    if (queries > 0 && queries <= p.sharing_queries) {
      const WorkTile tile = describe_tile(p, request(), 0);
      const Span seen = Mask(p, tile).seen_by_all(0, queries - 1);
      if (tile.rows.live_tokens == queries && seen.begin == 0 && seen.end >= p.page_size)
        tokens = queries, first_token = tile.rows.first_token, limit = seen.end / p.page_size;
    }
    if (running_sum(tokens, totals.candidate_tokens) + tokens > p.sharing_tokens) limit = 0;
  }

  // Finds each cluster's longest request through a hash table, keyed by next page, column and
  // lineage. A cluster whose bucket another has won tries again with the next hash function.
  DEVICE int find_leader() const {
    bool searching = column < limit && nodes < p.sharing_nodes;
    const u64 key =
        searching ? u64(u32(page(thread, column))) << 32 | column << kThreadBits | lineage : 0;
    shared.keys[thread] = key;
    int leader = kNoLeader;
    NO_UNROLL
    for (u64 factor = 0x9e3779b97f4a7c15; __syncthreads_or(searching); factor *= factor + 2) {
      for (int i = thread; i < kBuckets; i += kPlanThreads) shared.buckets[i] = 0;
      __syncthreads();
      int& bucket = shared.buckets[key * factor >> (64 - ceil_log2(kBuckets))];
      if (searching) atomicMax(&bucket, limit << kThreadBits | thread);
      __syncthreads();
      if (searching && shared.keys[bucket % kPlanThreads] == key)
        leader = bucket % kPlanThreads, searching = false;
    }
    return leader;
  }

  // The first column in which the request differs from its leader, or else its limit. All threads
  // share the comparisons, a stretch of columns at a time, so that the loads are coalesced.
  DEVICE int compare_with_leader(int leader) const {
    Member& own = shared.members[thread];
    own = {leader, tokens, leader == kNoLeader || leader == thread ? limit : column + 1, limit};
    NO_UNROLL
    for (;;) {
      int count = 0;
      const bool unfinished = own.compared < own.match;
      const int place = running_sum<int>(unfinished, count);
      if (count == 0) return own.match;
      if (unfinished) shared.per_thread[place] = thread;
      __syncthreads();
      constexpr int kAtOnce = kComparisonsInFlight * kPlanThreads;
      const int shift = max(31 - __clz(kAtOnce / count), 5);
      NO_UNROLL
      for (int first = 0; first < count << shift; first += kAtOnce)
        compare_stretches(first, count, shift);
      __syncthreads();
      own.compared += 1 << shift;
    }
  }

  // Entry e is column e % 2^shift of the stretch of the unfinished request e / 2^shift.
  DEVICE void compare_stretches(int first_entry, int count, int shift) const {
    int members[kComparisonsInFlight], columns[kComparisonsInFlight];
    int ours[kComparisonsInFlight], theirs[kComparisonsInFlight];
    UNROLL
    for (int i = 0; i < kComparisonsInFlight; ++i) {
      const int entry = first_entry + i * kPlanThreads + thread;
      members[i] = shared.per_thread[min(entry >> shift, count - 1)];
      const Member& member = shared.members[members[i]];
      // A column past the limit repeats the last. So does one past a difference, to no effect.
      columns[i] = min(member.compared + (entry & ((1 << shift) - 1)), member.match - 1);
      ours[i] = page(members[i], columns[i]), theirs[i] = page(member.leader, columns[i]);
    }
    __syncthreads();
    UNROLL
    for (int i = 0; i < kComparisonsInFlight; ++i) {
      const u32 differing = __ballot_sync(kAllLanes, ours[i] != theirs[i]);
      if (lane_index() == __ffs(differing) - 1)
        atomicMin(&shared.members[members[i]].match, columns[i]);
    }
    __syncthreads();
  }

  // Records the range of threads that holds each cluster, which keeps `count_members` short, since
  // siblings tend to be neighbours. No node is longer than the longest match, so the leader takes
  // that as its own.
  DEVICE void bound_clusters(int leader, int match) const {
    shared.clusters[thread] = {thread, thread + 1};
    if (leader == thread) shared.members[thread].match = 0;
    __syncthreads();
    if (leader == kNoLeader || leader == thread) return;
    atomicMin(&shared.clusters[leader].begin, thread);
    atomicMax(&shared.clusters[leader].end, thread + 1);
    atomicMax(&shared.members[leader].match, match);
  }

  // The members of a cluster that match its leader up to some column.
  struct Census {
    int requests = 0, tokens = 0;
    int tokens_before = 0;  // of those on earlier threads
  };

  DEVICE Census count_members(int leader, int end) const {
    Census census;
    const Span threads = shared.clusters[leader];
    UNROLL_FOUR_TIMES
    for (int other = threads.begin; other < threads.end; ++other) {
      const Member member = shared.members[other];
      if ((member.leader != leader) | (member.match < end)) continue;
      ++census.requests, census.tokens += member.tokens;
      census.tokens_before += other < thread ? member.tokens : 0;
    }
    return census;
  }

  DEVICE int tile_count(const Census& node) const {
    return ceil_div(node.tokens, p.sharing_height);
  }

  // What sharing the pages from `begin` to `end` saves on one KV head, in the planner's costs.
  DEVICE float gain(const Census& node, int end) const {
    const float per_key = node.requests * p.own_key_cost - tile_count(node) * p.shared_key_cost;
    return per_key * (end - begin) * p.page_size - tile_count(node) * p.prefill_tile_cost -
           node.tokens * p.part_cost;
  }

  // Each cluster makes its best node, whose members leave it. Returns whether any cluster did.
  DEVICE bool make_nodes() {
    Member& own = shared.members[thread];
    const int leader = own.leader;
    shared.per_thread[thread] = 0;
    if (!__syncthreads_or(leader != kNoLeader && leader != thread)) return false;

    // Every member proposes its own match as the node's end. A positive float orders as its bits
    // do, so one atomicMax finds the best gain, with the proposing thread in the low bits.
    Census node;
    if (leader != kNoLeader) {
      node = count_members(leader, own.match);
      if (const float proposal = gain(node, own.match); proposal > 1 && leader != thread)
        atomicMax(&shared.per_thread[leader], __float_as_int(proposal) & -kPlanThreads | thread);
    }
    __syncthreads();
    const int best = leader == kNoLeader ? 0 : shared.per_thread[leader];
    const int end = shared.members[best % kPlanThreads].match;
    const bool joins = best != 0 && own.match >= end;
    if (joins && own.match > end) node = count_members(leader, end);
    if (!__syncthreads_or(joins)) return false;

    // A node's first member reserves its parts, and writes its tiles if there is room for them.
    const bool first = joins && node.tokens_before == 0;
    const int parts_before = running_sum(first ? node.tokens : 0, totals.node_parts);
    const bool writes = first && parts_before + node.tokens <= 2 * p.sharing_tokens;
    if (first) shared.per_thread[leader] = writes ? p.sharing_tokens + parts_before : kNoPart;
    const int first_tile = running_sum(writes ? tile_count(node) : 0, totals.query_tiles);
    if (writes) {
      write_tiles(first_tile, shared.per_thread[leader], node, leader, end);
      totals.own_gain += i64(gain(node, end));
      totals.own_saved_keys += i64(node.requests - tile_count(node)) * (end - begin) * p.page_size;
    }

    if (joins) {
      const int first_part = shared.per_thread[leader];
      if (first_part != kNoPart) join(first_part + node.tokens_before, end);
      own.leader = kNoLeader;
    }
    __syncthreads();
    return true;
  }

  DEVICE void write_tiles(int first_tile, int first_part, const Census& node, int leader,
                          int end) const {
    const Span keys = {begin * p.page_size, end * p.page_size};
    const int height = ceil_div(node.tokens, tile_count(node));
    for (int i = 0; i < tile_count(node); ++i) {
      const int count = min(height, node.tokens - i * height);
      // The diagonal lies past every key, so no mask hides one.
      p.query_tiles[first_tile + i] = {
          {kGathered, 0, first_part + i * height, count, count, keys.end},
          {keys, first_request + leader, keys.begin,
           ceil_div(keys.end - keys.begin, p.prefill_keys)},
          kPrefillTile};
    }
  }

  DEVICE void join(int first_part, int end) {
    ++nodes;
    UNROLL
    for (int i = 1; i <= kMostSharedNodes; ++i)
      first_parts.parts[i] = i == nodes ? first_part : first_parts.parts[i];
    begin = column = end;
  }

  // Own parts come first, in the order of their tokens.
  DEVICE void write_request() {
    const int first_own_part = running_sum(nodes > 0 ? tokens : 0, totals.tokens);
    if (thread >= requests) return;
    first_parts.parts[0] = p.first_own_part[request()] = nodes > 0 ? first_own_part : kNoPart;
    p.shared_keys[request()] = begin * p.page_size;
    for (int i = 0; nodes > 0 && i < tokens; ++i) {
      TokenParts token = first_parts;
      UNROLL
      for (int& part : token.parts)
        if (part != kNoPart) p.part_owners[part += i] = {request(), first_token + i};
      p.token_parts[first_own_part + i] = token;
    }
  }
};

// Appends the shared nodes' tiles to the `query_tiles` of the requests, and returns the new count.
DEVICE int plan_shared_prefixes(const PlanParams& p, int query_tiles, bool allowed) {
  __shared__ PrefixFinder::Shared shared;
  SharingTotals totals = {query_tiles};
  for (int first = 0; allowed && first < p.requests; first += kPlanThreads)
    PrefixFinder(p, shared, totals, first).run();
  // Every block takes part in the last merge, so the nodes together must pay for that too.
  const bool pays = totals.tokens > 0 && sum_over_block(totals.own_gain).total * p.kv_heads >
                                             i64(p.blocks) * p.prefix_merge_cost;
  const i64 saved_keys = pays ? sum_over_block(totals.own_saved_keys).total : 0;
  if (threadIdx.x == 0) *p.sharing = {pays ? totals.tokens : 0, 0, saved_keys};
  __syncthreads();
  return pays ? totals.query_tiles : query_tiles;
}
