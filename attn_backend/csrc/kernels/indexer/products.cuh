// The products of one token's heads with a warp's run of sixteen keys. The keys go from global
// memory straight into the matrix instruction, as its rows. e4m3 is exact in fp16.
#pragma once
#include "config.cuh"
#include "pipeline/tile.cuh"
#include "ptx/math.cuh"
#include "ptx/memory.cuh"
#include "ptx/mma.cuh"
#include "ptx/sync.cuh"
#include "ptx/wgmma.cuh"

constexpr int kWarps = 4, kColumns = 128, kSteps = kColumns / 16, kHeadOctets = kHeads / 8;

using Products = float[4 * kHeadOctets];

// A dot product may take its terms in any order. So a lane reads two whole chunks of a row.
struct RowPart {
  uint4 chunks[2];

  DEVICE static RowPart load(const char* row, bool wanted) {
    row += lane_index() % 4 * 16;
    return {{ptx::load_or_zero(wanted, row), ptx::load_or_zero(wanted, row + 64)}};
  }

  DEVICE static RowPart of_head(const char* q, int octet) {
    return load(q + (octet * 8 + lane_index() / 4) * kColumns, true);
  }

  // This lane's fp16 fragment of the step's sixteen columns.
  DEVICE uint2 operand(int step) const {
    const uint4 chunk = chunks[step / 4];
    const u32 words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
    return ptx::unpack_e4m3<f16>(words[step % 4]);
  }
};

DEVICE uint4 key_operand(const RowPart (&rows)[2], int step) {
  const uint2 upper = rows[0].operand(step), lower = rows[1].operand(step);
  return {upper.x, lower.x, upper.y, lower.y};
}

// For mma: each warp holds every head.
class HeadsInRegisters {
  uint2 operands[kHeadOctets][kSteps];

 public:
  DEVICE explicit HeadsInRegisters(const char* q) {
    UNROLL
    for (int octet = 0; octet < kHeadOctets; ++octet) {
      const RowPart part = RowPart::of_head(q, octet);
      UNROLL
      for (int step = 0; step < kSteps; ++step) operands[octet][step] = part.operand(step);
    }
  }

  DEVICE void multiply(const RowPart (&rows)[2], Products& products) const {
    float sums[kHeadOctets][4] = {};
    UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const uint4 keys = key_operand(rows, step);
      UNROLL
      for (int octet = 0; octet < kHeadOctets; ++octet)
        ptx::mma<f16>(sums[octet], keys, operands[octet][step]);
    }
    UNROLL
    for (int i = 0; i < 4 * kHeadOctets; ++i) products[i] = sums[i / 4][i % 4];
  }
};

// For wgmma, which is twice as fast: the heads are the columns of a tile. All warps call together.
template <int kWidth>
struct HeadsInSharedMemory {
  using HeadTile = Tile<f16, kColumns, 64>;

  DEVICE explicit HeadsInSharedMemory(const char* q) {
    ptx::check_shared_base();
    for (int octet = warp_index(); octet < kHeadOctets; octet += kWarps) {
      const RowPart part = RowPart::of_head(q, octet);
      UNROLL
      for (int i = 0; i < 4 * kSteps; ++i) {
        const uint2 pairs = part.operand(i / 4);
        const int row = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
        ptx::shared_at<u16>(kSharedBase + HeadTile::chunk_offset(row, octet) +
                            lane_index() / 4 * 2) = (i & 2 ? pairs.y : pairs.x) >> i % 2 * 16;
      }
    }
    ptx::fence_async_proxy();
    __syncthreads();
  }

  DEVICE void multiply(const RowPart (&rows)[2], Products& products) const {
    const auto heads = ptx::MatrixDescriptor<128, HeadTile::kSlabBytes>::at(kSharedBase);
    u32 keys[4 * kSteps];
    UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const uint4 four = key_operand(rows, step);
      u32* const to = keys + 4 * step;
      to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
    }
    ptx::pin(keys);
    ptx::wgmma_fence();
    UNROLL
    for (int step = 0; step < kSteps; ++step)
      ptx::Wgmma<kWidth>::template transposed<f16>(products, keys + 4 * step,
                                                   heads + step * 16 * 128, step > 0);
    ptx::wgmma_commit();
    ptx::wgmma_wait();
    ptx::pin(products);
  }
};

using Heads = Either<kIsa == 90, HeadsInSharedMemory<kHeads>, HeadsInRegisters>;
