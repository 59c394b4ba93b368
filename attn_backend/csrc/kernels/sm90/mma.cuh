// Every row of one tile times every row of another, as in Q K^T, for one warpgroup.
#pragma once
#include "pipeline/tile.cuh"
#include "ptx/wgmma.cuh"

namespace sm90 {

// Both tiles are in shared memory, and `rows` is the address of the warpgroup's first row. The
// leading `kHeldBytes` of each of its rows come from the registers `held` instead.
template <class T, int kSize, int kOthers, class RowTile, class OtherTile, int kHeldBytes = 0>
DEVICE void issue_dot_products(float* products, u32 rows, u32 others, const u32* held = nullptr) {
  using Descriptor = ptx::MatrixDescriptor<OtherTile::kWidth>;
  const auto a = Descriptor::at(rows), b = Descriptor::at(others);
  ptx::wgmma_fence();
  UNROLL
  for (int byte = 0; byte < kHeldBytes; byte += 32)
    ptx::Wgmma<kOthers>::template held<T>(products, held + byte / 8,
                                          b + OtherTile::column_offset(byte), byte > 0);
  UNROLL
  for (int byte = kHeldBytes; byte < kSize * int(sizeof(T)); byte += 32)
    ptx::Wgmma<kOthers>::template shared<T>(products, a + RowTile::column_offset(byte),
                                            b + OtherTile::column_offset(byte), byte > 0);
  ptx::wgmma_commit();
}

}  // namespace sm90
