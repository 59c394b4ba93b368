// The tensor copy engine.
#pragma once
#include "ptx/types.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

namespace ptx {

DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Copies one box, and counts its bytes on `barrier`. What lies outside the tensor reads as zero.
DEVICE void load_box(u32 to, const TensorMap& map, u32 barrier, int column, int head, int token,
                     int page) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(column), "r"(head), "r"(token), "r"(page)
      : "memory");
}

// The same for consecutive bytes. Their count and both addresses are multiples of 16.
DEVICE void load_bytes(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

// Draws such bytes into L2.
DEVICE void prefetch_bytes(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

}  // namespace ptx
