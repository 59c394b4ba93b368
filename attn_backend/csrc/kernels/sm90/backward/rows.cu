// The backward pass's first kernel, which is bound by memory. A block takes one head of a tile of
// queries, a quad of lanes to a row, and writes the rows' statistics. The first few blocks list the
// tiles instead.
#include "kernels/sm90/backward/renormalise.cuh"
#include "kv/padding.cuh"

DEVICE float dot(const Tokens& a, const Tokens& b, int token) {
  const int own = lane_index() % 4 * 8;
  float sum = 0;
  UNROLL
  for (int first = 0; first < kValueSize; first += 32) {
    const bool wanted = a.live.holds(token) && row_has(kValueSize, first, 32, own);
    float x[8], y[8];
    ptx::unpack<bf16>(ptx::load_or_zero(wanted, a.first + token * a.stride + 2 * (first + own)), x);
    ptx::unpack<bf16>(ptx::load_or_zero(wanted, b.first + token * b.stride + 2 * (first + own)), y);
    UNROLL
    for (int i = 0; i < 8; ++i) sum = fmaf(x[i], y[i], sum);
  }
  return sum;
}

DEVICE void describe_rows(const BackwardParams& p, int index, int head) {
  const HeldTile tile = describe_tile<kQueries>(p, index);
  const int warp = warp_index(), token = tile.origin + tile.first;
  auto tokens = [&](const char* base, i64 request_stride, i64 token_stride, i64 head_stride) {
    return Tokens{base + tile.request * request_stride + token * token_stride + head * head_stride,
                  token_stride, tile.live};
  };
  const Tokens out = tokens(p.out, p.out_request_stride, p.out_token_stride, p.out_head_stride);
  const Tokens d_out =
      tokens(p.d_out, p.d_out_request_stride, p.d_out_token_stride, p.d_out_head_stride);
  const i64 first_entry =
      (i64(p.cu_seqlens_q ? 0 : tile.request) * p.q_heads + head) * p.lse_tokens + token;

  RowState states[2];
  bool large[2];
  UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = lane_row(warp * 16, half);
    const float lse = tile.live.holds(row) ? p.lse[first_entry + row] : 0;
    large[half] = fabsf(lse) > p.large_lse;
    states[half] = {lse * kLog2E, dot(out, d_out, row)};
  }
  UNROLL
  for (RowState& state : states) state.out_dot = quad_sum(state.out_dot);
  const bool renormalised = __any_sync(kAllLanes, large[0] | large[1]);
  if (renormalised) {
    const Tokens q = tokens(p.q, p.q_request_stride, p.q_token_stride, p.q_head_stride);
    renormalise(p, tile, head, warp * 16, q, d_out, large, states);
  }

  const i64 own_half = first_half(p, head, index) + warp / 4;
  RowStatistics& statistics = p.statistics[own_half];
  if (lane_index() == 0) statistics.renormalised[warp % 4] = renormalised;
  if (const int half = lane_index() % 4; half < 2) {
    const int row = lane_row(warp * 16, half), place = RowStatistics::place(row % 64);
    auto own = [&](float RowState::* member) {
      const float first = states[0].*member, second = states[1].*member;
      return half ? second : first;
    };
    float delta = own(&RowState::out_dot);
    if (row < tile.tokens) {
      if (p.d_lse) delta -= p.d_lse[first_entry + row];
      p.delta[first_entry + row] = delta;
    }
    statistics.values[kOffset][place] = own(&RowState::lse);
    statistics.values[kDelta][place] = tile.live.holds(row) ? delta : 0;
    statistics.values[kReference][place] = own(&RowState::reference);
  }
  if (!p.query_sums) return;
  UNROLL
  for (int i = 0; i < kPiecesAcross * kOwnQuads; ++i)
    own_sums(p, own_half * kPiecesAcross)[i * kQuadStride] = {};
}

extern "C" __global__ __launch_bounds__(kSortedTogether, 3) void attn_backend_sm90_backward_rows(
    const __grid_constant__ BackwardParams p) {
  __shared__ int steps[kSortedTogether];
  const int query_shares = ceil_div(p.query_tiles, kSortedTogether);
  const int key_shares = ceil_div(p.key_tiles, kSortedTogether);
  int block = blockIdx.x;
  if (block < query_shares) return list_tiles<kQueries>(p, block, query_shares, steps);
  block -= query_shares;
  if (block < key_shares) return list_tiles<kKeys>(p, block, key_shares, steps);
  block -= key_shares;
  describe_rows(p, block / p.q_heads, block % p.q_heads);
}
