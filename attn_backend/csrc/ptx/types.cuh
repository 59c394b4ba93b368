// The scalar types, and the little of the standard library that header-free code needs.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_TWICE _Pragma("unroll 2")
#define UNROLL_FOUR_TIMES _Pragma("unroll 4")
#define NO_UNROLL _Pragma("unroll 1")

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct e4m3 {
  unsigned char bits;
};
struct e5m2 {
  unsigned char bits;
};

// The rows of a compact cache, and their codes; see kv/formats/scaled.cuh.
struct i8 {};
struct u4 {};
struct paired_u4 {};
template <class Code, bool kRotated>
struct Scaled {};

// A row of DeepSeek-V3.2's cache; see kv/formats/ds_mla.cuh.
struct DsMla {};

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;

template <bool kFirst, class A, class B>
struct Choice {
  using type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using type = B;
};
template <bool kFirst, class A, class B>
using Either = typename Choice<kFirst, A, B>::type;

constexpr int least(int a, int b) { return a < b ? a : b; }
constexpr int most(int a, int b) { return a > b ? a : b; }
constexpr int ceil_log2(int n) { return n <= 1 ? 0 : 1 + ceil_log2((n + 1) / 2); }
template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

constexpr u32 kAllLanes = 0xffffffffu;

// What follows from the result is computed from here on, and not kept in registers around a loop.
DEVICE int rematerialise(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

#ifdef REMATERIALISE_LANE_ADDRESSES
DEVICE int lane_index() { return rematerialise(threadIdx.x) & 31; }
#else
DEVICE int lane_index() { return threadIdx.x % 32; }
#endif

// The shuffle tells the compiler that all lanes agree, so that what follows from the value can
// live in uniform registers.
DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
DEVICE const char* from_lane(const char* pointer, int lane) {
  return reinterpret_cast<const char*>(
      __shfl_sync(kAllLanes, reinterpret_cast<u64>(pointer), lane));
}

DEVICE int warp_index() { return uniform(threadIdx.x / 32); }
