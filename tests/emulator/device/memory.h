// The PTX instructions that load, store, copy and wait.
#pragma once
#include "device/arithmetic.h"

namespace emu::ptx {

struct generic {
  EMU_INLINE static char* at(u64 address, u32 bytes) {
    if (address % bytes) fail("the address %#llx is not aligned to %u bytes", address, bytes);
    return reinterpret_cast<char*>(address);
  }
};

struct global {
  EMU_INLINE static char* at(u64 address, u32 bytes) {
    check_global(address, bytes);
    return generic::at(address, bytes);
  }
};

struct shared {
  EMU_INLINE static char* at(u32 address, u32 bytes) {
    return shared_pointer(address, bytes, bytes);
  }
};

template <class Space, class T, int kCount = 1>
EMU_INLINE Vector<kCount> ld(u64 address) {
  const volatile T* const from = reinterpret_cast<T*>(Space::at(address, kCount * sizeof(T)));
  Vector<kCount> loaded;
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) {
    if constexpr (sizeof(T) < 4)
      loaded.registers[i] = from[i];  // extends the sign
    else
      loaded.registers[i] = input<u64, T>(from[i]);
  }
  return loaded;
}

template <class Space, class T, int kCount = 1>
EMU_INLINE void st(u64 address, const Vector<kCount>& values) {
  T* const to = reinterpret_cast<T*>(Space::at(address, kCount * sizeof(T)));
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) to[i] = low_bytes<T>(values[i]);
}

// Blocks meet at atomics, so others get a turn on both sides of one.
template <class Space, class Operation, class T>
EMU_INLINE u64 atom(u64 address, u64 b, u64 c = 0) {
  yield();
  const u64 before = ld<Space, T>(address)[0];
  st<Space, T>(address, Vector<1>(combine<Operation, T>(before, b, c)));
  yield();
  return before;
}

EMU_INLINE void red_four(u64 address, const Vector<4>& values) {
  float* const sums = reinterpret_cast<float*>(global::at(address, 16));
  for (int i = 0; i < 4; ++i) sums[i] += as_float(values[i]);
}

// A thread may poll with this kind of load.
template <class Space, class T, int kCount = 1>
EMU_INLINE Vector<kCount> ld_ordered(u64 address) {
  yield_in_poll();
  return ld<Space, T, kCount>(address);
}

EMU_INLINE void cp_async(u32 to, u64 from, u32 bytes, u32 bytes_read) {
  if (bytes_read > bytes) fail("cp.async reads %u bytes of %u", bytes_read, bytes);
  copy_async(shared::at(to, bytes), generic::at(from, bytes), bytes, bytes_read);
}
EMU_INLINE void cp_async(u32 to, u64 from, u32 bytes) { cp_async(to, from, bytes, bytes); }
EMU_INLINE void cp_async_commit_group() { commit_copies(); }
EMU_INLINE void cp_async_wait_group(u32 groups_left) { wait_for_copies(groups_left); }
EMU_INLINE void cp_async_wait_all() { commit_copies(), wait_for_copies(0); }

EMU_INLINE void cp_async_bulk_tensor(u32 to, u64 map, const Vector<4>& at, u32 barrier) {
  copy_box(to, generic::at(map, 64), at.registers, barrier);
}

EMU_INLINE void cp_async_bulk(u32 to, u64 from, u32 bytes, u32 barrier) {
  if (bytes % 16) fail("cp.async.bulk copies %u bytes, which is no multiple of 16", bytes);
  copy_bytes(to, generic::at(from, 16), bytes, barrier);
}

EMU_INLINE void bar_sync(u32 id, u32 threads = 0) { barrier(id, threads, true, false); }
EMU_INLINE void bar_arrive(u32 id, u32 threads) { barrier(id, threads, false, false); }

using emu::mbarrier_init;
using emu::track_copies;

// The state that it returns is of use only to waits without .parity.
EMU_INLINE u64 mbarrier_arrive(u32 address, u32 expected_bytes = 0) {
  return emu::mbarrier_arrive(address, expected_bytes), 0;
}
EMU_INLINE bool mbarrier_try_wait(u32 address, u32 parity, u32 nanoseconds = 0) {
  return mbarrier_test(address, parity, true);
}
EMU_INLINE bool mbarrier_test_wait(u32 address, u32 parity) {
  return mbarrier_test(address, parity, false);
}

}  // namespace emu::ptx
