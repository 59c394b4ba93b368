// The warpgroup's matrix instruction: d[64 x N] (+)= a[64 x 32 bytes] b[32 bytes x N].
#pragma once
#include "config.cuh"
#include "ptx/types.cuh"

namespace ptx {

// Describes a swizzled operand whose rows are `kSwizzleBytes` wide and lie next to each other.
// A transposed operand continues `kSlabBytes` further on after each such width.
template <int kSwizzleBytes, int kSlabBytes = 16>
struct MatrixDescriptor {
  u32 low;

  DEVICE static MatrixDescriptor at(u32 address) {
    return {address / 16 + (kSlabBytes / 16 << 16)};
  }
  DEVICE MatrixDescriptor operator+(int bytes) const { return {low + bytes / 16}; }

  DEVICE operator u64() const {
    constexpr u32 kMode = kSwizzleBytes == 128 ? 1 : 2;
    constexpr u32 kHigh = 8 * kSwizzleBytes / 16 | kMode << 30;
    u64 bits;
    asm("mov.b64 %0, {%1, %2};" : "=l"(bits) : "r"(low), "n"(kHigh));
    return bits;
  }
};

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillInFlight = 0>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillInFlight) : "memory");
}

// Keeps the compiler from moving accesses to an accumulator across this point.
template <int kCount>
DEVICE void pin(float (&registers)[kCount]) {
  UNROLL
  for (float& r : registers) asm volatile("" : "+f"(r)::"memory");
}

// The same for an operand.
template <int kCount>
DEVICE void pin(u32 (&registers)[kCount]) {
  UNROLL
  for (u32& r : registers) asm volatile("" : "+r"(r)::"memory");
}

template <int kColumns>
struct Wgmma;

// An asm statement cannot loop over its operands, so the configuration spells out each width that
// it uses: D names the accumulators, X0 to X5 the operands after them, and the rest binds `d`.
#define WGMMA_SHARED(N, SHAPE, TAIL, D, X0, X1, X2, ...)                                           \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " X2                                                \
               ", 0;\n"                                                                            \
               "wgmma.mma_async.sync.aligned.m64n" #N SHAPE " " D ", " X0 ", " X1 ", p, 1, 1" TAIL \
               "; }"                                                                               \
               : __VA_ARGS__                                                                       \
               : "l"(a), "l"(b), "r"(int(accumulate)))

#define WGMMA_REGISTERS(N, SHAPE, TAIL, D, X0, X1, X2, X3, X4, X5, ...)                            \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " X5                                                \
               ", 0;\n"                                                                            \
               "wgmma.mma_async.sync.aligned.m64n" #N SHAPE " " D ", {" X0 ", " X1 ", " X2 ", " X3 \
               "}, " X4 ", p, 1, 1" TAIL "; }"                                                     \
               : __VA_ARGS__                                                                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)))

#define WGMMA_WIDTH(N, D, X0, X1, X2, X3, X4, X5, ...)                                          \
  template <>                                                                                   \
  struct Wgmma<N> {                                                                             \
    /* Both operands are in shared memory, with the summed axis contiguous. */                  \
    template <class T>                                                                          \
    DEVICE static void shared(float* d, u64 a, u64 b, bool accumulate) {                        \
      if constexpr (same<T, e4m3>)                                                              \
        WGMMA_SHARED(N, "k32.f32.e4m3.e4m3", "", D, X0, X1, X2, __VA_ARGS__);                   \
      else if constexpr (same<T, f16>)                                                          \
        WGMMA_SHARED(N, "k16.f32.f16.f16", ", 0, 0", D, X0, X1, X2, __VA_ARGS__);               \
      else                                                                                      \
        WGMMA_SHARED(N, "k16.f32.bf16.bf16", ", 0, 0", D, X0, X1, X2, __VA_ARGS__);             \
    }                                                                                           \
    /* The same with `a` in registers. */                                                       \
    template <class T>                                                                          \
    DEVICE static void held(float* d, const u32* a, u64 b, bool accumulate) {                   \
      if constexpr (same<T, e4m3>)                                                              \
        WGMMA_REGISTERS(N, "k32.f32.e4m3.e4m3", "", D, X0, X1, X2, X3, X4, X5, __VA_ARGS__);    \
      else if constexpr (same<T, f16>)                                                          \
        WGMMA_REGISTERS(N, "k16.f32.f16.f16", ", 0", D, X0, X1, X2, X3, X4, X5, __VA_ARGS__);   \
      else                                                                                      \
        WGMMA_REGISTERS(N, "k16.f32.bf16.bf16", ", 0", D, X0, X1, X2, X3, X4, X5, __VA_ARGS__); \
    }                                                                                           \
    /* Both are in shared memory, and `b` has its columns contiguous. */                        \
    template <class T>                                                                          \
    DEVICE static void shared_transposed(float* d, u64 a, u64 b, bool accumulate) {             \
      if constexpr (same<T, f16>)                                                               \
        WGMMA_SHARED(N, "k16.f32.f16.f16", ", 0, 1", D, X0, X1, X2, __VA_ARGS__);               \
      else                                                                                      \
        WGMMA_SHARED(N, "k16.f32.bf16.bf16", ", 0, 1", D, X0, X1, X2, __VA_ARGS__);             \
    }                                                                                           \
    /* Both are in shared memory, in bf16, with the summed axis along their rows. */            \
    DEVICE static void both_transposed(float* d, u64 a, u64 b, bool accumulate) {               \
      WGMMA_SHARED(N, "k16.f32.bf16.bf16", ", 1, 1", D, X0, X1, X2, __VA_ARGS__);               \
    }                                                                                           \
    /* `a` is in registers, and `b` has its columns contiguous. */                              \
    template <class T>                                                                          \
    DEVICE static void transposed(float* d, const u32* a, u64 b, bool accumulate) {             \
      if constexpr (same<T, f16>)                                                               \
        WGMMA_REGISTERS(N, "k16.f32.f16.f16", ", 1", D, X0, X1, X2, X3, X4, X5, __VA_ARGS__);   \
      else                                                                                      \
        WGMMA_REGISTERS(N, "k16.f32.bf16.bf16", ", 1", D, X0, X1, X2, X3, X4, X5, __VA_ARGS__); \
    }                                                                                           \
  };

WGMMA_WIDTHS

}  // namespace ptx
