// Q K^T for one warpgroup, from tiles in shared memory.
#pragma once
#include "pipeline/tile.cuh"
#include "ptx/wgmma.cuh"

namespace sm90 {

// `queries` is the address of the warpgroup's first row.
template <class T, class QueryTile, class KeyTile, class Scores>
DEVICE void issue_qk(Scores& scores, u32 queries, u32 keys) {
  using Descriptor = ptx::MatrixDescriptor<KeyTile::kWidth>;
  const auto q = Descriptor::at(queries), k = Descriptor::at(keys);
  ptx::wgmma_fence();
  UNROLL
  for (int byte = 0; byte < kHeadSize * int(sizeof(T)); byte += 32)
    ptx::Wgmma<kPrefillKeys>::shared<T>(scores, q + QueryTile::column_offset(byte),
                                        k + KeyTile::column_offset(byte), byte > 0);
  ptx::wgmma_commit();
}

}  // namespace sm90
