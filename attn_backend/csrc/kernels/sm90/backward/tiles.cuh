// The backward pass's work. A block holds a tile of queries while their keys pass by, or a tile of
// keys while their queries do. The mask of one is the other's, transposed.
#pragma once
#include "attention/mask.cuh"
#include "config.cuh"
#include "kernels/sm90/backward/params.cuh"
#include "schedule/lengths.cuh"

constexpr int kHeldRows = 128;

enum Side { kQueries, kKeys };

// Tokens count from their request's start. A token is live if it sees, or is seen by, any other.
// The rest may hold NaN.
struct alignas(16) HeldTile {
  int request;
  int first, tokens;
  Span live;  // from `first`
  Span live_passing;
  int diagonal;                // the passing token that lines up with `first`
  int first_passing;           // of the lowest step
  int steps;                   // at least one, unless the tile has no tokens
  int origin, passing_origin;  // where the request starts, along each token axis
};

template <Side kHeld>
DEVICE Mask mask_of(const BackwardParams& p, Span passing, int diagonal) {
  return kHeld == kQueries ? Mask(passing, diagonal, p.window_left, p.window_right)
                           : Mask(passing, diagonal, p.window_right, p.window_left);
}

// Packed request n's tiles start at n + (the tokens before it) / 128. That leaves it enough of them
// and at most one too many, so the host needs no lengths, and a binary search finds a tile's owner.
template <Side kSide>
DEVICE int first_tile(const BackwardParams& p, int request) {
  const int* const edges = kSide == kQueries ? p.cu_seqlens_q : p.cu_seqlens_k;
  const int padded = kSide == kQueries ? p.padded_queries : p.padded_keys;
  return edges ? request + edges[request] / kHeldRows : request * ceil_div(padded, kHeldRows);
}

template <Side kHeld>
DEVICE HeldTile describe_tile(const BackwardParams& p, int index) {
  constexpr bool kHoldsKeys = kHeld == kKeys;
  constexpr int kStep = kHoldsKeys ? kQueryStep : kKeyStep;
  int request = 0;
  for (int end = p.requests; end - request > 1;) {
    const int middle = (request + end) / 2;
    (first_tile<kHeld>(p, middle) <= index ? request : end) = middle;
  }
  const Lengths lengths(p, request);
  const Span queries = {0, lengths.queries}, keys = lengths.keys;
  const int diagonal = lengths.diagonal();
  const Span live_keys = mask_of<kQueries>(p, keys, diagonal).seen_by_any(0, queries.end - 1);
  const Span live_queries =
      mask_of<kKeys>(p, queries, -diagonal).seen_by_any(keys.begin, keys.end - 1);

  HeldTile tile;
  tile.request = request;
  tile.first = (index - first_tile<kHeld>(p, request)) * kHeldRows;
  const int owned = (kHoldsKeys ? lengths.key_room : lengths.rows) - tile.first;
  tile.tokens = tile.first < 0 ? 0 : min(max(owned, 0), kHeldRows);
  const Span live = kHoldsKeys ? live_keys : live_queries;
  tile.live = {max(live.begin - tile.first, 0), min(live.end - tile.first, tile.tokens)};
  tile.live_passing = kHoldsKeys ? live_queries : live_keys;
  tile.diagonal = tile.first + (kHoldsKeys ? -diagonal : diagonal);
  tile.origin = kHoldsKeys ? lengths.first_key : lengths.first_row;
  tile.passing_origin = kHoldsKeys ? lengths.first_row : lengths.first_key;

  // A tile that sees nothing still takes a step, so that its rows are written like any others.
  const Span seen = mask_of<kHeld>(p, tile.live_passing, tile.diagonal)
                        .seen_by_any(tile.live.begin, tile.live.end - 1);
  tile.first_passing = seen.begin / kStep * kStep;
  tile.steps = tile.tokens ? max(ceil_div(seen.end - tile.first_passing, kStep), 1) : 0;
  return tile;
}

constexpr int kSortedTogether = 256;

// Lists the tiles longest first. Each of `shares` blocks sorts every `shares`-th tile, and their
// results interleave, which is near enough for a longer list.
template <Side kHeld>
DEVICE void list_tiles(const BackwardParams& p, int share, int shares, int* steps) {
  const int tiles = kHeld == kKeys ? p.key_tiles : p.query_tiles;
  const int own = threadIdx.x, count = ceil_div(tiles - share, shares);
  const HeldTile tile = describe_tile<kHeld>(p, min(own, count - 1) * shares + share);
  steps[own] = tile.steps;
  __syncthreads();
  int rank = 0;
  for (int other = 0; other < count; ++other) rank += steps[other] + (other < own) > tile.steps;
  if (own < count) (kHeld == kKeys ? p.key_list : p.query_list)[rank * shares + share] = tile;
}

DEVICE float request_scale(const BackwardParams& p, int request) {
  return p.request_scales ? p.softmax_scale * p.request_scales[request] : p.softmax_scale;
}
