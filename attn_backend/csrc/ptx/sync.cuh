// Barriers, fences and the ordering between launches.
#pragma once
#include "config.cuh"
#include "ptx/types.cuh"

namespace ptx {

// Before sm_90, a kernel never starts early.
DEVICE void wait_for_previous_kernel() {
  if constexpr (kIsa >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

DEVICE void let_next_kernel_start() {
  if constexpr (kIsa >= 90) asm volatile("griddepcontrol.launch_dependents;");
}

DEVICE void fence() { asm volatile("membar.gl;" ::: "memory"); }

DEVICE void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts up to `last` and then returns to zero. Gives the count before.
DEVICE u32 increment(u32* counter, u32 last) {
  u32 before;
  asm volatile("atom.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(last));
  return before;
}

// Both acquires and releases.
DEVICE u32 fetch_add(u32* word, u32 amount) {
  u32 before;
  if constexpr (kIsa >= 70) {
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(word), "r"(amount)
                 : "memory");
  } else {
    fence();
    asm volatile("atom.global.add.u32 %0, [%1], %2;" : "=r"(before) : "l"(word), "r"(amount));
    fence();
  }
  return before;
}

DEVICE void add(u32* word, u32 amount) {
  asm volatile("red.global.add.u32 [%0], %1;" ::"l"(word), "r"(amount) : "memory");
}

DEVICE void add(float4* sums, float4 v) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums), "f"(v.x), "f"(v.y),
               "f"(v.z), "f"(v.w)
               : "memory");
}

DEVICE u32 load_acquire(const u32* word) {
  u32 value;
  if constexpr (kIsa >= 70) {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  } else {
    asm volatile("ld.volatile.global.u32 %0, [%1];" : "=r"(value) : "l"(word));
    fence();
  }
  return value;
}

// The lanes that hold the same value as this one, in its low `kBits`.
template <int kBits, class T>
DEVICE u32 lanes_alike(T value) {
  if constexpr (kIsa >= 70) {
    return __match_any_sync(kAllLanes, value);
  } else {
    u32 alike = kAllLanes;
    UNROLL
    for (int bit = 0; bit < kBits; ++bit) {
      const u32 set = __ballot_sync(kAllLanes, value >> bit & 1);
      alike &= value >> bit & 1 ? set : ~set;
    }
    return alike;
  }
}

DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

DEVICE void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void mbarrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Returns once the phase of this parity has completed.
DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 0x989680;\n"
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

DEVICE bool mbarrier_test(u32 barrier, u32 parity) {
  u32 done;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, "
      "p; }"
      : "=r"(done)
      : "r"(barrier), "r"(parity)
      : "memory");
  return done;
}

// Orders this thread's shared-memory accesses before later ones by TMA and wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int kRegisters>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace ptx
