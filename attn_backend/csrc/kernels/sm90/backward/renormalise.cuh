// The extra passes for rows with very large logits, which kernels/gradients.py explains. A sound
// model never needs them, so they read global memory as it lies, and are slow.
//
// They must get the same bits for q . k as the gradients' kernels do. mma and wgmma both add
// sixteen products at a time to the same sum, and treat their two operands alike.
#pragma once
#include "attention/row.cuh"
#include "kernels/sm90/backward/statistics.cuh"
#include "ptx/mma.cuh"

// One head of some tokens. A token outside `live` reads as zeros.
struct Tokens {
  const char* first;
  i64 stride;
  Span live;

  // Of the quad's 16 bytes from `column` on, this lane's two values.
  DEVICE u32 pair(int token, int column) const {
    return ptx::load_word_or_zero(live.holds(token),
                                  first + token * stride + 2 * column + lane_index() % 4 * 4);
  }
};

DEVICE float quad_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

DEVICE float max_over_lanes(float value, int lanes) {
  for (int apart = 1; apart < lanes; apart *= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, apart));
  return value;
}

DEVICE float squared_norm(const Tokens& tokens, int token) {
  float sum = 0;
  NO_UNROLL
  for (int column = 0; column < kHeadSize; column += 8) {
    const float2 pair = ptx::unpack<bf16>(tokens.pair(token, column));
    sum += pair.x * pair.x + pair.y * pair.y;
  }
  return quad_sum(sum);
}

// Sixteen rows times eight keys.
template <int kSize>
DEVICE void multiply(float (&sums)[1][4], const Tokens& rows, int first_row, const Tokens& keys,
                     int first_key) {
  const int row = lane_row(first_row, 0), key = lane_row(first_key, 0);
  sums[0][0] = sums[0][1] = sums[0][2] = sums[0][3] = 0;
  NO_UNROLL
  for (int column = 0; column < kSize; column += 16) {
    auto rest = [&](const Tokens& tokens, int token) {
      return column + 8 < kSize ? tokens.pair(token, column + 8) : 0;
    };
    ptx::mma<bf16>(
        sums[0],
        {rows.pair(row, column), rows.pair(row + 8, column), rest(rows, row), rest(rows, row + 8)},
        {keys.pair(key, column), rest(keys, key)});
  }
}

// Of one row. `lse` is in base 2, and becomes the row's offset. `out_dot` is out . d_out.
struct RowState {
  float lse, out_dot;
  float reference = 0;
};

// Replaces the states of those of a lane's two rows that are `large`. The warp's rows start at
// `first_row`.
DEVICE void renormalise(const BackwardParams& p, const HeldTile& tile, int head, int first_row,
                        const Tokens& q, const Tokens& d_out, const bool (&large)[2],
                        RowState (&states)[2]) {
  const int kv_head = head / p.group_size;
  const Tokens k = {p.k + tile.request * p.k_request_stride +
                        tile.passing_origin * p.k_token_stride + kv_head * p.k_head_stride,
                    p.k_token_stride, tile.live_passing};
  const Tokens v = {p.v + tile.request * p.v_request_stride +
                        tile.passing_origin * p.v_token_stride + kv_head * p.v_head_stride,
                    p.v_token_stride, tile.live_passing};
  const Mask mask = mask_of<kQueries>(p, tile.live_passing, tile.diagonal);
  const Span seen = mask.seen_by_any(first_row, first_row + 15);
  LogitScale<> scale;
  scale.set(p, 0, request_scale(p, tile.request));

  float scores[1][4], d_weights[1][4];
  auto score = [&](int key) {
    multiply<kHeadSize>(scores, q, first_row, k, key);
    scale.cap(scores);
    UNROLL
    for (int half = 0; half < 2; ++half)
      RowMask(mask.visible(lane_row(first_row, half)), key).apply<0, 8>(scores[0], half);
  };

  float top[2] = {kNoLogit, kNoLogit}, key_norm = 0;
  NO_UNROLL
  for (int key = seen.begin; key < seen.end; key += 8) {
    score(key);
    UNROLL
    for (int i = 0; i < 4; ++i) top[i / 2] = fmaxf(top[i / 2], scores[0][i]);
    key_norm = fmaxf(key_norm, squared_norm(k, lane_row(key, 0)));
  }
  top[0] = max_over_lanes(top[0], 4), top[1] = max_over_lanes(top[1], 4);
  key_norm = sqrtf(max_over_lanes(key_norm, 32));

  float sum[2] = {}, weighted[2] = {};
  NO_UNROLL
  for (int key = seen.begin; key < seen.end; key += 8) {
    score(key);
    multiply<kValueSize>(d_weights, d_out, first_row, v, key);
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const float weight = ptx::exp2((scores[0][i] - top[i / 2]) * scale.after_cap[0]);
      sum[i / 2] += weight, weighted[i / 2] += weight * d_weights[0][i];
    }
  }

  UNROLL
  for (int half = 0; half < 2; ++half) {
    const RowTotal total = {__fmul_rn(top[half], scale.after_cap[0]), quad_sum(sum[half])};
    const Normaliser own(total, sink_logit(p, head));
    const float size = request_scale(p, tile.request) * kLog2E * key_norm *
                       sqrtf(squared_norm(q, lane_row(first_row, half)));
    // Taken from the same weights, it cancels exactly where one key has them all.
    const float out_dot = quad_sum(weighted[half]) * own.factor;
    RowState& state = states[half];
    const float shortfall = state.lse - own.lse;
    const bool whole = shortfall <= p.logit_noise * (size + fabsf(state.lse));
    if (large[half])
      state = {(whole ? 0 : shortfall) - ptx::log2(own.factor), whole ? out_dot : state.out_dot,
               top[half]};
  }
}
