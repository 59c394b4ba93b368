// The run-time factors: softmax scale, descales, softcap and sinks. Logits are kept in base 2.
#pragma once
#include "common/params.cuh"
#include "config.cuh"
#include "ptx/math.cuh"

DEVICE float factor_or_one(const float* factors, int index) {
  return factors ? ptx::load(factors + index) : 1.0f;
}

// Turns products of q and k into logits.
struct LogitScale {
  float before_cap;
  float after_cap;

  LogitScale() = default;

  // `extra` undoes any factor that the kernel itself put on q.
  DEVICE LogitScale(const AttentionParams& p, int request, int kv_head, float extra = 1.0f) {
    const float scale =
        p.softmax_scale * factor_or_one(p.request_scales, request) *
        factor_or_one(p.q_descale, request * p.q_descale_request_stride + kv_head * p.q_descale_head_stride) *
        factor_or_one(p.k_descale, request * p.k_descale_request_stride + kv_head * p.k_descale_head_stride) *
        extra;
    before_cap = kSoftcap ? scale * ptx::reciprocal(p.softcap) : 1.0f;
    // A descale of zero must not turn hidden scores, which are -inf, into NaN.
    after_cap = fmaxf((kSoftcap ? p.softcap : scale) * kLog2E, 1e-35f);
  }

  template <int kCount> DEVICE void cap(float (&scores)[kCount]) const {
    if constexpr (kSoftcap) {
      UNROLL for (float& score : scores) score = ptx::tanh(score * before_cap);
    }
  }
};

DEVICE float value_scale(const AttentionParams& p, int request, int kv_head) {
  return factor_or_one(p.v_descale, request * p.v_descale_request_stride + kv_head * p.v_descale_head_stride);
}

DEVICE float sink_logit(const AttentionParams& p, int head) {
  if (!p.sinks) return -infinity();
  if (p.sink_type == 0) return ptx::load(static_cast<const float*>(p.sinks) + head) * kLog2E;
  const u16 bits = ptx::load(static_cast<const u16*>(p.sinks) + head);
  return (p.sink_type == 1 ? ptx::to_float<f16>(bits) : ptx::to_float<bf16>(bits)) * kLog2E;
}
