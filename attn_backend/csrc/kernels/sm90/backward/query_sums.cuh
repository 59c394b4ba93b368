// Unordered sums of q's gradient: dQ += dS K, by atomics on global memory.
//
// The product sums over both warpgroups' keys, so dS goes through shared memory. It runs one step
// late. Then a warpgroup seldom waits for the other's dS, and its atomics run beside the products
// for dV and dK.
#pragma once
#include "kernels/sm90/backward/layout.cuh"
#include "ptx/wgmma.cuh"

namespace sm90::backward {

using Packed = u32[kStep / 4];  // the pair for scores i and i + 1 is at i / 2
using Piece = float[kPieceFloats / 128];

// Each warpgroup takes one piece of a step's queries and columns.
class QuerySums {
  static constexpr int kNone = -1;

  const BackwardParams& p;
  const int warp;
  LogitRing written, read;
  int pending = kNone;  // the `first_half` of the step whose product is still to do

 public:
  DEVICE QuerySums(const BackwardParams& p, int warp) : p(p), warp(warp) {}

  // Publishes this warp's dS, and waits for all of the pending step's.
  DEVICE void exchange(const Packed& d_logits) {
    const u32 own_rows = written.data() + warp * 16 * LogitGradients::kWidth;
    written.wait_empty();
    UNROLL
    for (int column = 0; column < kStep; column += 16) {
      const u32* const pairs = d_logits + column / 4;
      stage_columns(own_rows + column / 64 * LogitGradients::kSlabBytes, column % 64,
                    {pairs[0], pairs[1], pairs[2], pairs[3]});
    }
    ptx::fence_async_proxy();
    written.publish();
    if (pending != kNone) read.wait_full();
  }

  // A branch around a wgmma would serialise the step's others. So with no step pending, this
  // multiplies the keys by themselves, which nothing is writing, and `add` drops the result.
  DEVICE void issue(Piece& piece, u32 keys) const {
    using Descriptor = ptx::MatrixDescriptor<128, Held::kSlabBytes>;
    const u32 slab = warp / 4 * Held::kSlabBytes;
    const u32 d_logits = read.data() + (kStep > 64 ? slab : 0);
    const auto a = Descriptor::at(pending == kNone ? keys : d_logits);
    const auto b = Descriptor::at(keys + (kColumns > 64 ? slab : 0));
    UNROLL
    for (int key = 0; key < kHeldRows; key += 16)
      ptx::Wgmma<64>::both_transposed(piece, a + key * 128, b + key * 128, key > 0);
    ptx::wgmma_commit();
  }

  DEVICE void add(Piece& piece) {
    ptx::pin(piece);
    if (pending == kNone) return;
    read.release();
    float4* const sums = own_sums(p, i64(pending) * kPiecesAcross + warp / 4);
    UNROLL
    for (int i = 0; i < kOwnQuads; ++i)
      ptx::add(sums + i * kQuadStride,
               {piece[4 * i], piece[4 * i + 1], piece[4 * i + 2], piece[4 * i + 3]});
  }

  DEVICE void defer(int half) { pending = half; }

  // Does the product of a held tile's last step, and releases the tile.
  DEVICE void finish(HeldRing& held) {
    Piece piece;
    read.wait_full();
    ptx::wgmma_fence();
    issue(piece, held.data());
    ptx::wgmma_wait();
    held.release();
    add(piece);
    pending = kNone;
  }
};

}  // namespace sm90::backward
