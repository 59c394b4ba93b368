// The run-time factors: softmax scale, descales, softcap, slopes and sinks. Logits are kept in
// base 2.
#pragma once
#include "attention/scores.cuh"
#include "config.cuh"
#include "params.cuh"
#include "ptx/math.cuh"
#include "ptx/memory.cuh"

DEVICE float factor_or_one(const float* factors, int index) {
  return factors ? ptx::load(factors + index) : 1.0f;
}

DEVICE float softmax_scale(const AttentionParams& p, int request, int kv_head) {
  return p.softmax_scale * factor_or_one(p.request_scales, request) *
         factor_or_one(p.q_descale,
                       request * p.q_descale_request_stride + kv_head * p.q_descale_head_stride) *
         factor_or_one(p.k_descale,
                       request * p.k_descale_request_stride + kv_head * p.k_descale_head_stride);
}

// Turns products of q and k into logits, for a lane's `kRows` rows, or for all rows alike.
template <int kRows = 1>
struct LogitScale {
  PerRow<kRows> before_cap, after_cap;

  LogitScale() = default;

  DEVICE LogitScale(const AttentionParams& p, int request, int kv_head) {
    set(p, 0, softmax_scale(p, request, kv_head));
  }

  template <class Params>
  DEVICE void set(const Params& p, int row, float scale) {
    before_cap.values[row] = kSoftcap ? scale * ptx::reciprocal(p.softcap) : 1.0f;
    // A descale of zero must not turn hidden scores, which are -inf, into NaN.
    after_cap.values[row] = fmaxf((kSoftcap ? p.softcap : scale) * kLog2E, 1e-35f);
  }

  template <int kBands, int kCount>
  DEVICE void cap(float (&scores)[kBands][kCount]) const {
    if constexpr (kSoftcap) {
      UNROLL
      for (int band = 0; band < kBands; ++band) {
        UNROLL
        for (int i = 0; i < kCount; ++i)
          scores[band][i] = ptx::tanh(scores[band][i] * before_cap[2 * band + i / 2 % 2]);
      }
    }
  }
};

// What a normalised row is multiplied by before it is stored.
DEVICE float value_scale(const AttentionParams& p, int request, int kv_head) {
  const float descale = factor_or_one(
      p.v_descale, request * p.v_descale_request_stride + kv_head * p.v_descale_head_stride);
  return same<Output, e4m3> ? descale * ptx::reciprocal(factor_or_one(p.out_descale, 0)) : descale;
}

DEVICE float alibi_slope(const AttentionParams& p, int request, int head) {
  return ptx::load(p.alibi_slopes + request * p.alibi_request_stride + head * p.alibi_head_stride) *
         kLog2E;
}

// The head's sink, or -inf if there are none. Every dtype is read as one or two 16-bit halves,
// since a branch on the dtype would wait for the load.
template <class Params>
DEVICE float read_sink(const Params& p, int head) {
  const bool is_float32 = p.sink_type == 0;
  const u16* const halves = static_cast<const u16*>(p.sinks) + (is_float32 ? 2 * head : head);
  const u16 high = ptx::load_or(p.sinks != nullptr, halves + is_float32, 0xff80);
  const u16 low = ptx::load_or(p.sinks != nullptr && is_float32, halves, 0);
  return p.sink_type == 1 ? ptx::to_float<f16>(high) : __uint_as_float(high << 16 | low);
}

// The same in base 2.
template <class Params>
DEVICE float sink_logit(const Params& p, int head) {
  return read_sink(p, head) * kLog2E;
}
