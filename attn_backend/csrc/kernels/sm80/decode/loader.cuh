// Streams one warp's K and V tiles into its ring. It runs ahead of the arithmetic, across work
// items.
#pragma once
#include "kernels/sm80/decode/layout.cuh"
#include "kv/source.cuh"

namespace decode {

class Loader {
  static constexpr int kTileRuns = kDecodeKeys / kRunKeys;
  static constexpr int kTilesPerLookup = 32 / kTileRuns;

  const AttentionParams& p;
  const int warp, items;
  int next_item = 0;

  int kv_head;
  KeyLookup lookup;
  int key, key_stride, steps_left = 0;

  // One trip to the block table serves many tiles: each lane holds the rows of one run.
  const char *k_run, *v_run;
  int tiles_used;

 public:
  DEVICE Loader(const AttentionParams& p, int warp, int items) : p(p), warp(warp), items(items) {}

  // Reads only the plan and the block table, so it may run before the previous kernel has ended.
  DEVICE void open(const WorkTile& work) {
    const Team team(work.team_shift, warp);
    ++next_item;
    kv_head = work.rows.kv_head + team.index;
    lookup = {Mask(p, work).seen_by_any(), work.keys.origin};
    key = team.top_key(work.keys, kDecodeKeys);
    key_stride = team.key_stride(kDecodeKeys);
    steps_left = work.keys.steps;
    const Row row(p, work.rows, kv_head, lane_index());
    if (row.live) {
      UNROLL
      for (int byte = 0; byte < kHeadSize * sizeof(Query); byte += 128)
        ptx::prefetch_to_l2(row.query(p) + byte);
    }
    look_up();
  }

  // Prefetches the first tiles into L2. That too is safe before the previous kernel has ended,
  // since its writes pass through L2.
  DEVICE void prefetch_first_tiles() const {
    const int runs = min(steps_left, least(kDecodePrefetchTiles, kTilesPerLookup)) * kTileRuns;
    NO_UNROLL
    for (int run = 0; run < runs; ++run) kCompact ? prefetch_run(run) : prefetch_rows(run);
  }

  // A short item is too short to hide the next one's two dependent loads, of its work tile and then
  // of the block table. So prefetch those, one item per lane.
  DEVICE void prefetch_later_items() const {
    const int index = next_item + lane_index();
    if (index < items) prefetch_lookups(p, range_of(p).tile(index).keys);
  }

  // How many items it will have begun after the next `load_next`.
  DEVICE int items_reached() const { return next_item + (steps_left == 0); }

  // Always commits a cp.async group, even an empty one, so that the main loop can wait for a fixed
  // number of groups.
  DEVICE void load_next(u32 stage) {
    if (steps_left == 0 && next_item < items) open(range_of(p).tile(next_item));
    if (steps_left > 0) {
      if (tiles_used == kTilesPerLookup) look_up();
      kCompact ? copy_runs(stage) : copy_rows(stage);
      ++tiles_used;
      --steps_left;
      key += key_stride;
    }
    ptx::commit_copies();
  }

 private:
  DEVICE int run_key(int run) const {
    return key + run / kTileRuns * key_stride + run % kTileRuns * kRunKeys;
  }

  DEVICE void look_up() {
    const KeyPlace at = lookup.find(p, run_key(lane_index()), kRunKeys);
    k_run = key_tensor(p).row(at, kv_head);
    v_run = value_tensor(p).row(at, kv_head);
    tiles_used = 0;
  }

  DEVICE void prefetch_rows(int run) const {
    const int row = lane_index() % kRunKeys;
    const char* k_row = from_lane(k_run, run) + row * p.k_token_stride;
    const char* v_row = from_lane(v_run, run) + row * p.v_token_stride;
    if (!lookup.wanted.holds(run_key(run) + row)) return;
    UNROLL
    for (int byte = 0; byte < least(kKeyBytes, kValueBytes); byte += 128)
      ptx::prefetch_to_l2((lane_index() < kRunKeys ? k_row : v_row) + byte);
  }

  DEVICE void prefetch_run(int run) const {
    const char* const first = from_lane(k_run, run);
    if (!lookup.wanted.meets(run_key(run), kRunKeys)) return;
    for (int byte = lane_index() * 128; byte < kRunKeys * kPitch; byte += 32 * 128)
      ptx::prefetch_to_l2(first + byte);
  }

  // A run of a compact cache is one piece, scales and all. It comes whole, dead slots included.
  DEVICE void copy_runs(u32 stage) const {
    constexpr int kRunBytes = kRunKeys * kPitch;
    const int lane_byte = lane_index() * 16;
    UNROLL
    for (int run = 0; run < kTileRuns; ++run) {
      const char* const from = from_lane(k_run, tiles_used * kTileRuns + run) + lane_byte;
      const bool copy = lookup.wanted.meets(key + run * kRunKeys, kRunKeys);
      UNROLL
      for (int byte = 0; byte < kRunBytes; byte += 32 * 16)
        if (row_has(kRunBytes, byte, 32 * 16, lane_byte))
          ptx::copy_async_or_zero(stage + run * kRunBytes + byte + lane_byte, from + byte, copy);
    }
  }

  // Eight lanes take 128 bytes of a row. Where K's row is shorter they take V's along with it,
  // which is one request to memory if the two lie side by side. Rows that no query of the tile
  // sees become zeros without being read, and so does a head's padding.
  DEVICE void copy_rows(u32 stage) const {
    constexpr bool kTogether = kRowBytes == 64;
    const int own_row = lane_index() / 8, lane_chunk = lane_index() % 8;
    const bool takes_v = kTogether && lane_chunk >= kFirstValueChunk;
    const i64 strides[] = {takes_v ? p.v_token_stride : p.k_token_stride, p.v_token_stride};
    const int sizes[] = {takes_v ? kValueBytes : kKeyBytes, kValueBytes};
    const int lane_byte = lane_chunk * 16 % kRowBytes;
    const u32 from_begin = key + own_row - lookup.wanted.begin,
              width = max(lookup.wanted.end - lookup.wanted.begin, 0);
    UNROLL
    for (int run = 0; run < kTileRuns; ++run) {
      const int holder = tiles_used * kTileRuns + run;
      const char *k = from_lane(k_run, holder), *v = from_lane(v_run, holder);
      const char* rows[] = {takes_v ? v : k, v};
      UNROLL
      for (int i = 0; i < 2; ++i) rows[i] += own_row * strides[i] + lane_byte;
      UNROLL
      for (int row = 0; row < kRunKeys; row += 4) {
        const int tile_row = run * kRunKeys + row;
        const bool copy = from_begin + tile_row < width;
        const u32 to =
            stage + tile_row / 8 * 8 * kPitch + chunk_offset(own_row + row % 8, lane_chunk);
        UNROLL
        for (int byte = 0; byte < kPitch; byte += 128) {
          const int tensor = byte / kRowBytes, first = byte % kRowBytes;
          if (first >= sizes[tensor]) continue;  // The products stop short of it.
          ptx::copy_async_or_zero(
              to + byte, rows[tensor] + first,
              copy && row_has(sizes[tensor], first, least(kRowBytes, 128), lane_byte));
        }
        UNROLL
        for (int i = 0; i < 2; ++i) rows[i] += 4 * strides[i];
      }
    }
  }
};

}  // namespace decode
