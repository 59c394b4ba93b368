// The PTX instructions that a warp executes together.
#pragma once
#include "device/memory.h"

namespace emu::ptx {

#define EMU_ALIGNED(name, combine, operands)                                               \
  static constexpr Collective kCollective = {name, Collective::kSameInstructionNoneExited, \
                                             combine};                                     \
  meet(kCollective, kWholeWarp, operands)

constexpr bool trans = true, row = true, col = false;

struct MatrixRows {
  u32 address;
  u64* registers;
};

// Lanes 8m to 8m + 7 name the rows of matrix m, of which each lane holds two elements.
template <int kCount, bool kTransposed, bool kStores>
void move_matrices(void* const* lanes) {
  for (int m = 0; m < kCount; ++m) {
    u16* rows[8];
    for (int i = 0; i < 8; ++i)
      rows[i] = (u16*)shared::at(static_cast<MatrixRows*>(lanes[8 * m + i])->address, 16);
    for (int lane = 0; lane < 32; ++lane) {
      const int line = lane / 4, pair = lane % 4 * 2;
      u16* const low = kTransposed ? rows[pair] + line : rows[line] + pair;
      u16* const high = kTransposed ? rows[pair + 1] + line : low + 1;
      u64& bits = static_cast<MatrixRows*>(lanes[lane])->registers[m];
      if (kStores)
        *low = bits, *high = bits >> 16;
      else
        bits = *low | u32(*high) << 16;
    }
  }
}

template <int kCount, bool kTransposed = false>
EMU_INLINE Vector<kCount> ldmatrix(u32 address) {
  Vector<kCount> loaded;
  MatrixRows own = {address, loaded.registers};
  EMU_ALIGNED("ldmatrix", (move_matrices<kCount, kTransposed, false>), &own);
  return loaded;
}

template <int kCount, bool kTransposed = false>
EMU_INLINE void stmatrix(u32 address, Vector<kCount> values) {
  MatrixRows own = {address, values.registers};
  EMU_ALIGNED("stmatrix", (move_matrices<kCount, kTransposed, true>), &own);
}

template <int kDepth, class T>
EMU_INLINE Vector<4> mma_m16n8(const Vector<kDepth * sizeof(T) / 8>& a,
                               const Vector<kDepth * sizeof(T) / 16>& b, const Vector<4>& c) {
  Vector<4> d;
  Fragments own = {a.registers, b.registers, c.registers, d.registers};
  EMU_ALIGNED("mma", (multiply_m16n8<kDepth, T::kFormat>), &own);
  return d;
}

template <bool kRowMajorA, bool kRowMajorB>
EMU_INLINE Vector<8> mma_m8n8k4(const Vector<2>& a, const Vector<2>& b, const Vector<8>& c) {
  Vector<8> d;
  Fragments own = {a.registers, b.registers, c.registers, d.registers};
  EMU_ALIGNED("mma", (multiply_m8n8k4<kRowMajorA, kRowMajorB>), &own);
  return d;
}

template <int kColumns, int kDepth, class T, class A>
EMU_INLINE void wgmma(Array<kColumns / 2> d, const A& a, u64 b, bool accumulates, int scale_a,
                      int scale_b, bool first_transposed = false, bool second_transposed = false) {
  static_assert(kDepth * sizeof(T) == 32);
  constexpr bool kInRegisters = sizeof(A) == sizeof(Vector<4>);
  if (scale_a != 1 || scale_b != 1) fail("the emulator's wgmma negates no operand");
  GroupProduct own = {T::kFormat,
                      kColumns,
                      (float*)d.first,
                      accumulates,
                      kInRegisters,
                      !kInRegisters && first_transposed,
                      kInRegisters ? first_transposed : second_transposed,
                      0,
                      b};
  __builtin_memcpy(kInRegisters ? own.a : &own.a_descriptor, &a, sizeof a);
  EMU_ALIGNED("wgmma.mma_async", issue_product, &own);
}

EMU_INLINE void wgmma_fence() { EMU_ALIGNED("wgmma.fence", nullptr, nullptr); }
EMU_INLINE void wgmma_commit_group() {
  EMU_ALIGNED("wgmma.commit_group", commit_products, nullptr);
}
EMU_INLINE void wgmma_wait_group(int groups_left) {
  EMU_ALIGNED("wgmma.wait_group", wait_for_products, &groups_left);
}

EMU_INLINE void setmaxnreg(int count) {
  if (count < 24 || count > 256 || count % 8) fail("a thread cannot have %d registers", count);
  EMU_ALIGNED("setmaxnreg", nullptr, nullptr);
}

#undef EMU_ALIGNED

// Gives the leader's lane, and whether that is this one.
EMU_INLINE Vector<2> elect(u32 mask) {
  static constexpr Collective kElect = {"elect", Collective::kSameInstruction, nullptr};
  meet(kElect, mask, nullptr);
  return {__builtin_ctz(mask), __builtin_ctz(mask) == thread_index % 32};
}

}  // namespace emu::ptx
