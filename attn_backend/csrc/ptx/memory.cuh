// Loads, stores and asynchronous copies. Shared memory is named by 32-bit addresses.
//
// Global loads are volatile because the compiler moves plain ones across `griddepcontrol.wait`,
// where they would read what the previous kernel has yet to write.
#pragma once
#include "config.cuh"
#include "ptx/types.cuh"

// Where dynamic shared memory starts on sm_90, in a kernel that has no static shared memory and no
// cluster. As a constant, it folds into instructions and matrix descriptors.
constexpr u32 kSharedBase = 1024;

namespace ptx {

DEVICE u32 find_shared_base() {
  extern __shared__ __align__(1024) char shared[];
  return u32(__cvta_generic_to_shared(shared));
}

DEVICE u32 shared_base() { return kIsa == 90 ? kSharedBase : find_shared_base(); }

DEVICE void check_shared_base() {
  if (find_shared_base() != shared_base()) __trap();
}

template <class T>
DEVICE T load(const T* address) {
  union {
    T value;
    u16 half;
    u32 word;
    u64 doubleword;
    uint4 vectors[ceil_div<int>(sizeof(T), 16)];
  } data;
  if constexpr (sizeof(T) == 2) {
    asm volatile("ld.global.b16 %0, [%1];" : "=h"(data.half) : "l"(address));
  } else if constexpr (sizeof(T) == 4) {
    asm volatile("ld.global.b32 %0, [%1];" : "=r"(data.word) : "l"(address));
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("ld.global.b64 %0, [%1];" : "=l"(data.doubleword) : "l"(address));
  } else {
    static_assert(alignof(T) == 16);
    UNROLL
    for (int i = 0; i < sizeof(T) / 16; ++i) {
      uint4& v = data.vectors[i];
      asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                   : "l"(reinterpret_cast<const uint4*>(address) + i));
    }
  }
  return data.value;
}

DEVICE u16 load_or(bool wanted, const u16* address, u16 value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.b16 %0, [%2]; }"
               : "+h"(value)
               : "r"(u32(wanted)), "l"(address));
  return value;
}

DEVICE uint4 load_or_zero(bool wanted, const void* address) {
  uint4 v = {};
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%5]; }"
      : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
      : "r"(u32(wanted)), "l"(address));
  return v;
}

DEVICE u32 load_word_or_zero(bool wanted, const void* address) {
  u32 word = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.b32 %0, [%2]; }"
               : "+r"(word)
               : "r"(u32(wanted)), "l"(address));
  return word;
}

// These bypass L1, for what another block has written since this one started.
DEVICE i64 load_from_l2(const i64* address) {
  i64 value;
  asm volatile("ld.global.cg.b64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

DEVICE float2 load_from_l2_or(bool wanted, const float2* address, float2 v) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.cg.v2.f32 {%0, %1}, [%3]; }"
               : "+f"(v.x), "+f"(v.y)
               : "r"(u32(wanted)), "l"(address)
               : "memory");
  return v;
}

DEVICE float4 load_from_l2_or(bool wanted, const float4* address, float4 v) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%5]; }"
      : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w)
      : "r"(u32(wanted)), "l"(address)
      : "memory");
  return v;
}

// A predicate, where the compiler would branch around the store and all that leads up to it.
DEVICE void store_if(bool wanted, void* address, uint4 v) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
          u32(wanted)),
      "l"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}

DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <class T>
DEVICE T& shared_at(u32 address) {
  return *reinterpret_cast<T*>(__cvta_shared_to_generic(address));
}

// Copies 16 bytes, or writes 16 zeros and reads nothing.
DEVICE void copy_async_or_zero(u32 to, const void* from, bool copy) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(copy ? 16 : 0)
               : "memory");
}

DEVICE void copy_word_async_or_zero(u32 to, const void* from, bool copy) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
               "r"(copy ? 4 : 0)
               : "memory");
}

// The mbarrier's present phase does not end before this thread's copies so far have landed.
DEVICE void track_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillInFlight>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillInFlight) : "memory");
}

// Four 8x8 matrices of 16-bit elements. Lanes 8i to 8i + 7 name the rows of matrix i.
DEVICE uint4 load_matrices(u32 row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row)
               : "memory");
  return m;
}

DEVICE uint4 load_matrices_transposed(u32 row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row)
               : "memory");
  return m;
}

DEVICE void store_matrices(u32 row, uint4 m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
               : "memory");
}

}  // namespace ptx
