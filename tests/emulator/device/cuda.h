// The keywords, types and functions that NVRTC declares without a header.
#pragma once
#include "device/warp.h"

// `translate.py` deals with __shared__.
#define __device__
#define __host__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__
#define __align__(bytes) alignas(bytes)

#define EMU_VECTORS(name, T)                                     \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };             \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };       \
  EMU_INLINE name##2 make_##name##2(T x, T y) { return {x, y}; } \
  EMU_INLINE name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMU_VECTORS(float, float)
EMU_VECTORS(int, int)
EMU_VECTORS(uint, unsigned)
EMU_VECTORS(ushort, unsigned short)
EMU_VECTORS(uchar, unsigned char)
#undef EMU_VECTORS

using size_t = decltype(sizeof 0);

struct uint3 {
  unsigned x, y, z;
};
#define threadIdx (uint3{emu::thread_index, 0, 0})
#define blockIdx (uint3{emu::block_index, 0, 0})
#define blockDim (uint3{unsigned(emu::launch.threads), 1, 1})
#define gridDim (uint3{unsigned(emu::launch.blocks), 1, 1})
constexpr int warpSize = 32;

extern "C" {
int printf(const char*, ...);
int abs(int);
float fabsf(float), ceilf(float), floorf(float), rintf(float), sqrtf(float), tanhf(float);
float expf(float), exp2f(float), logf(float), log2f(float);
float copysignf(float, float), fmaf(float, float, float);
double fabs(double), ceil(double), floor(double), fmin(double, double), fmax(double, double);
}

template <class A, class B>
EMU_INLINE constexpr auto min(A a, B b) {
  return a < b || b != b ? +a : +b;
}
template <class A, class B>
EMU_INLINE constexpr auto max(A a, B b) {
  return a > b || b != b ? +a : +b;
}
#define fminf min<float, float>
#define fmaxf max<float, float>

EMU_INLINE float __fadd_rn(float a, float b) { return a + b; }
EMU_INLINE float __fadd_ru(float a, float b) {
  const float sum = a + b, own = sum - a, lost = (a - (sum - own)) + (b - own);
  return lost > 0 ? emu::as_float(emu::as_bits(sum) + (sum > 0 ? 1 : -1)) : sum;
}
EMU_INLINE float __fsub_rn(float a, float b) { return a - b; }
EMU_INLINE float __fmul_rn(float a, float b) { return a * b; }
EMU_INLINE float __fdiv_rn(float a, float b) { return a / b; }
EMU_INLINE float __fdividef(float a, float b) { return a / b; }
EMU_INLINE float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
EMU_INLINE float __saturatef(float a) { return min(max(a, 0.0f), 1.0f); }
EMU_INLINE float __int_as_float(int bits) { return emu::as_float(bits); }
EMU_INLINE float __uint_as_float(unsigned bits) { return emu::as_float(bits); }
EMU_INLINE int __float_as_int(float value) { return emu::as_bits(value); }
EMU_INLINE unsigned __float_as_uint(float value) { return emu::as_bits(value); }

EMU_INLINE int __popc(unsigned bits) { return __builtin_popcount(bits); }
EMU_INLINE int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
EMU_INLINE int __ffs(int bits) { return __builtin_ffs(bits); }
EMU_INLINE int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
EMU_INLINE int __ffsll(long long bits) { return __builtin_ffsll(bits); }
EMU_INLINE unsigned __umulhi(unsigned a, unsigned b) { return emu::u64(a) * b >> 32; }

EMU_INLINE unsigned __vmaxu2(unsigned a, unsigned b) {
  return max(a >> 16, b >> 16) << 16 | max(a & 0xffff, b & 0xffff);
}

// Unlike prmt, it has no mode that replicates a sign.
EMU_INLINE unsigned __byte_perm(unsigned a, unsigned b, unsigned selectors) {
  return emu::ptx::prmt(a, b, selectors & 0x7777);
}

EMU_INLINE unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned count) {
  return (emu::u64(high) << 32 | low) << min(count, 32u) >> 32;
}
EMU_INLINE unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned count) {
  return (emu::u64(high) << 32 | low) >> min(count, 32u);
}
EMU_INLINE unsigned __funnelshift_l(unsigned low, unsigned high, unsigned count) {
  return __funnelshift_lc(low, high, count % 32);
}
EMU_INLINE unsigned __funnelshift_r(unsigned low, unsigned high, unsigned count) {
  return __funnelshift_rc(low, high, count % 32);
}

[[noreturn]] EMU_INLINE void __trap() { emu::fail("trap"); }

EMU_INLINE void* __cvta_shared_to_generic(size_t address) {
  return emu::shared_pointer(address, 1, 1);
}

EMU_INLINE size_t __cvta_generic_to_shared(const void* pointer) {
  const size_t offset = static_cast<const char*>(pointer) - emu::shared_memory;
  if (offset > size_t(emu::launch.shared_bytes))
    emu::fail("the emulator has shared addresses only for dynamic shared memory");
  return emu::launch.shared_base + offset;
}

template <class T>
EMU_INLINE T __ldg(const T* address) {
  return *address;
}

#define EMU_ATOMIC(name, operation)                                                     \
  template <class T, class... Values>                                                   \
  EMU_INLINE T name(T* address, Values... values) {                                     \
    return emu::low_bytes<T>(emu::ptx::atom<emu::ptx::generic, emu::ptx::operation, T>( \
        emu::input<emu::u64>(address), emu::input<emu::u64, T>(values)...));            \
  }
EMU_ATOMIC(atomicAdd, op_add)
EMU_ATOMIC(atomicSub, op_sub)
EMU_ATOMIC(atomicMin, op_min)
EMU_ATOMIC(atomicMax, op_max)
EMU_ATOMIC(atomicAnd, op_and)
EMU_ATOMIC(atomicOr, op_or)
EMU_ATOMIC(atomicInc, op_inc)
EMU_ATOMIC(atomicExch, op_exch)
EMU_ATOMIC(atomicCAS, op_cas)
#undef EMU_ATOMIC

EMU_INLINE void __threadfence() {}
EMU_INLINE void __threadfence_block() {}
EMU_INLINE void __nanosleep(unsigned) { emu::yield(); }

EMU_INLINE int __syncthreads_count(int vote) { return emu::barrier(0, 0, true, vote); }
EMU_INLINE int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
EMU_INLINE int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
EMU_INLINE void __syncthreads() { __syncthreads_count(0); }

#include "device/votes.h"
