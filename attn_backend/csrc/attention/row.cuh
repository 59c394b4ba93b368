// One row of a work tile: where its query and result lie, and how its result is normalised.
#pragma once
#include "attention/logits.cuh"
#include "attention/softmax.cuh"

// What to multiply a row's weighted sum of values by, and the row's base-2 LSE.
struct Normaliser {
  float factor, lse;

  DEVICE Normaliser(RowTotal total, float sink) {
    const float top = fmaxf(total.reference, sink);
    const float own = ptx::exp2(total.reference - top);
    const float denominator = fmaf(total.sum, own, ptx::exp2(sink - top));
    factor = denominator == 0 ? 0 : own * ptx::reciprocal(denominator);
    lse = top + ptx::log2(denominator);
  }
};

struct Row {
  int request, token, head;
  int token_in_tile;
  bool exists, live;  // whether it is inside the tile, and whether it also sees keys

  // A gathered row's `request` and `token` are right only after `gather`.
  DEVICE Row(const AttentionParams& p, const QueryRows& rows, int kv_head, int row)
      : request(rows.request), token_in_tile(token_of_row(p, row)) {
    token = rows.first_token + token_in_tile;
    head = (kv_head - token_in_tile) * p.group_size + row;
    exists = token_in_tile < rows.tokens;
    live = token_in_tile < rows.live_tokens;
  }

  DEVICE Row(PartOwner owner, int head)
      : request(owner.request), token(owner.token), head(head), exists(true), live(true) {}

  DEVICE Row& gather(const AttentionParams& p) {
    if (kShares && request == kGathered) {
      const PartOwner owner = ptx::load(p.part_owners + (exists ? token : token - token_in_tile));
      request = owner.request, token = owner.token;
    }
    return *this;
  }

  DEVICE const char* query(const AttentionParams& p) const {
    return p.q + u32(request) * p.q_request_stride + u32(token) * p.q_token_stride +
           u32(head) * p.q_head_stride;
  }

  DEVICE Output* output(const AttentionParams& p) const {
    return reinterpret_cast<Output*>(p.out + u32(request) * p.out_request_stride +
                                     u32(token) * p.out_token_stride +
                                     u32(head) * p.out_head_stride);
  }

  DEVICE Normaliser normaliser(RowTotal total, float sink) const {
    return {live ? total : RowTotal{kNoLogit, 0}, sink};
  }

  DEVICE void store_lse(const AttentionParams& p, const Normaliser& normaliser) const {
    if (p.lse)
      p.lse[request * p.lse_request_stride + head * p.lse_head_stride +
            token * p.lse_token_stride] = normaliser.lse * kLn2;
  }

  // Stores columns 4 * chunk and on. A row that is not live gets zeros, even from NaN.
  template <class T>
  DEVICE void store(T* row, int chunk, float4 sums, float factor) const {
    const float4 v =
        live ? float4{sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor}
             : float4{};
    if constexpr (same<T, float>)
      reinterpret_cast<float4*>(row)[chunk] = v;
    else if constexpr (same<T, e4m3>)
      reinterpret_cast<u32*>(row)[chunk] = ptx::pack_e4m3(v.x, v.y) | u32(ptx::pack_e4m3(v.z, v.w))
                                                                          << 16;
    else
      reinterpret_cast<uint2*>(row)[chunk] = {ptx::pack<T>(v.x, v.y), ptx::pack<T>(v.z, v.w)};
  }
};

DEVICE void add_weighted(float4& sums, float weight, float4 v) {
  sums = {fmaf(weight, v.x, sums.x), fmaf(weight, v.y, sums.y), fmaf(weight, v.z, sums.z),
          fmaf(weight, v.w, sums.w)};
}
