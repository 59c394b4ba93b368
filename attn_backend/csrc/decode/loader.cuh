// Streams one warp's K and V tiles into its ring. It runs ahead of the arithmetic, across units.
#pragma once
#include "common/paging.cuh"
#include "decode/layout.cuh"

namespace decode {

class Loader {
  static constexpr int kTileGroups = kDecodeKeys / kGroupKeys;
  static constexpr int kTilesPerLookup = 32 / kTileGroups;

  const AttentionParams& p;
  const Share* share;
  const int warp, pieces;
  int next_piece = 0;

  int request, kv_head, key_base;
  Span wanted;
  int key, key_stride, steps_left = 0;

  // One trip to the block table serves many tiles: each lane holds the rows of one group.
  const char *k_group, *v_group;
  int tiles_used;

 public:
  DEVICE Loader(const AttentionParams& p, const Share* share, int warp, int pieces)
      : p(p), share(share), warp(warp), pieces(pieces) {}

  // Reads only the plan and the block table, so it may run before the previous kernel has ended.
  DEVICE void open(const Unit& unit) {
    const Team team(unit.team_shift, warp);
    ++next_piece;
    request = unit.request;
    kv_head = unit.kv_head + team.index;
    key_base = unit.key_base;
    wanted = Mask(unit, p.window_left, p.window_right).seen_by_any(0, unit.live_tokens - 1);
    key = team.top_key(unit, kDecodeKeys);
    key_stride = team.key_stride(kDecodeKeys);
    steps_left = unit.steps;
    const Row row(p, unit, kv_head, lane_index());
    if (row.live) {
      UNROLL
      for (int byte = 0; byte < kHeadSize * sizeof(Query); byte += 128)
        ptx::prefetch_to_l2(row.query(p) + byte);
    }
    look_up();
  }

  // Draws the first tiles into L2. That too is safe early, since later writes pass through L2.
  DEVICE void prefetch() const {
    const int row = lane_index() % kGroupKeys;
    const int groups = min(steps_left, least(kDecodePrefetchTiles, kTilesPerLookup)) * kTileGroups;
    NO_UNROLL
    for (int group = 0; group < groups; ++group) {
      const char* k_row = from_lane(k_group, group) + row * p.k_token_stride;
      const char* v_row = from_lane(v_group, group) + row * p.v_token_stride;
      if (wanted.holds(group_key(group) + row)) {
        UNROLL
        for (int byte = 0; byte < least(kKeyBytes, kValueBytes); byte += 128)
          ptx::prefetch_to_l2((lane_index() < kGroupKeys ? k_row : v_row) + byte);
      }
    }
  }

  // A short unit is over before its successor's record and pages could be fetched from memory in
  // turn. This draws them into the caches, a piece to a lane.
  DEVICE void preview_later_pieces() const {
    if (next_piece + lane_index() >= pieces || !p.block_table) return;
    const Unit unit = piece_of(share, p.decode_units, next_piece + lane_index(), kDecodeKeys).unit;
    if (unit.first_key >= unit.key_end) return;
    ptx::prefetch_to_l2(table_entry(p, unit.request, table_column(p, unit.first_key)));
    ptx::prefetch_to_l2(table_entry(p, unit.request, table_column(p, unit.key_end - 1)));
  }

  // Always commits a group of copies, if an empty one, so that waiting is a matter of counting.
  DEVICE void load_next(u32 stage) {
    if (steps_left == 0 && next_piece < pieces)
      open(piece_of(share, p.decode_units, next_piece, kDecodeKeys).unit);
    if (steps_left > 0) {
      if (tiles_used == kTilesPerLookup) look_up();
      copy_tile(stage);
      ++tiles_used;
      --steps_left;
      key += key_stride;
    }
    ptx::commit_copies();
  }

 private:
  DEVICE static const char* from_lane(const char* pointer, int lane) {
    return reinterpret_cast<const char*>(
        __shfl_sync(kAllLanes, reinterpret_cast<u64>(pointer), lane));
  }

  DEVICE int group_key(int group) const {
    return key + group / kTileGroups * key_stride + group % kTileGroups * kGroupKeys;
  }

  DEVICE void look_up() {
    const int first = group_key(lane_index());
    const KeyPlace at =
        wanted.meets(first, kGroupKeys) ? locate(p, request, key_base, first) : KeyPlace{};
    k_group =
        p.k + at.page * p.k_page_stride + at.token * p.k_token_stride + kv_head * p.k_head_stride;
    v_group =
        p.v + at.page * p.v_page_stride + at.token * p.v_token_stride + kv_head * p.v_head_stride;
    tiles_used = 0;
  }

  // Eight lanes take 128 bytes of a row. Where K's row is shorter they take V's along with it,
  // which is one request to memory if the two lie side by side. Rows that no query of the unit
  // sees become zeros without being read, and so does a head's padding.
  DEVICE void copy_tile(u32 stage) const {
    constexpr bool kTogether = kRowBytes == 64;
    const int lane_row = lane_index() / 8, lane_chunk = lane_index() % 8;
    const bool takes_v = kTogether && lane_chunk >= kFirstValueChunk;
    const i64 strides[] = {takes_v ? p.v_token_stride : p.k_token_stride, p.v_token_stride};
    const int sizes[] = {takes_v ? kValueBytes : kKeyBytes, kValueBytes};
    const int lane_byte = lane_chunk * 16 % kRowBytes;
    const u32 from_begin = key + lane_row - wanted.begin, width = max(wanted.end - wanted.begin, 0);
    UNROLL
    for (int group = 0; group < kTileGroups; ++group) {
      const int holder = tiles_used * kTileGroups + group;
      const char *k = from_lane(k_group, holder), *v = from_lane(v_group, holder);
      const char* rows[] = {takes_v ? v : k, v};
      UNROLL
      for (int i = 0; i < 2; ++i) rows[i] += lane_row * strides[i] + lane_byte;
      UNROLL
      for (int row = 0; row < kGroupKeys; row += 4) {
        const int tile_row = group * kGroupKeys + row;
        const bool copy = from_begin + tile_row < width;
        const u32 to =
            stage + tile_row / 8 * 8 * kPitch + chunk_offset(lane_row + row % 8, lane_chunk);
        UNROLL
        for (int byte = 0; byte < kPitch; byte += 128) {
          const int part = byte / kRowBytes, first = byte % kRowBytes;
          if (first >= sizes[part]) continue;  // The products stop short of it.
          ptx::copy_async_or_zero(
              to + byte, rows[part] + first,
              copy && row_has(sizes[part], first, least(kRowBytes, 128), lane_byte));
        }
        UNROLL
        for (int i = 0; i < 2; ++i) rows[i] += 4 * strides[i];
      }
    }
  }
};

}  // namespace decode
