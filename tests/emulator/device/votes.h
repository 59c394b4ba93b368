// The built-in functions by which lanes exchange values.
#pragma once
#include "device/arithmetic.h"

namespace emu {

struct Exchange {
  u64 value;
  u32 source;  // a lane
  u64 result;
};

EMU_INLINE Exchange& part_of(void* lane) { return *static_cast<Exchange*>(lane); }

// A lane that takes no part gives an undefined value.
inline void shuffle_values(void* const* lanes) {
  for (int i = 0; i < 32; ++i) {
    if (!lanes[i]) continue;
    void* const source = lanes[part_of(lanes[i]).source];
    part_of(lanes[i]).result = source ? part_of(source).value : ~0ull;
  }
}

template <class Operation, class T>
void reduce_values(void* const* lanes) {
  u64 total = 0;
  for (int i = 0, seen = 0; i < 32; ++i) {
    if (!lanes[i]) continue;
    const u64 value = part_of(lanes[i]).value;
    total = seen++ ? ptx::combine<Operation, T>(total, value) : value;
  }
  for (int i = 0; i < 32; ++i)
    if (lanes[i]) part_of(lanes[i]).result = total;
}

inline void match_values(void* const* lanes) {
  for (int i = 0; i < 32; ++i)
    for (int j = 0; j < 32; ++j)
      if (lanes[i] && lanes[j] && part_of(lanes[i]).value == part_of(lanes[j]).value)
        part_of(lanes[i]).result |= 1u << j;
}

// Cards before sm_70 need the lanes at one instruction, so all are held to that.
template <void (*kCombine)(void* const*)>
EMU_INLINE u64 exchange(u32 mask, u64 value, u32 source = 0) {
  static constexpr Collective kExchange = {"a shuffle or vote", Collective::kSameInstruction,
                                           kCombine};
  Exchange own = {value, source, 0};
  meet(kExchange, mask, &own);
  return own.result;
}

EMU_INLINE u32 lane() { return thread_index % 32; }

template <class T>
EMU_INLINE T shuffle(u32 mask, T value, u32 source) {
  static_assert(sizeof(T) <= 8);
  return low_bytes<T>(exchange<shuffle_values>(mask, low_bytes<u64>(value), source));
}

}  // namespace emu

EMU_INLINE void __syncwarp(unsigned mask = emu::kWholeWarp) {
  static constexpr emu::Collective kSync = {"__syncwarp", emu::Collective::kAnywhere, nullptr};
  emu::meet(kSync, mask, nullptr);
}

template <class T>
EMU_INLINE T __shfl_sync(unsigned mask, T value, unsigned source, unsigned width = 32) {
  return emu::shuffle(mask, value, emu::lane() / width * width + source % width);
}

template <class T>
EMU_INLINE T __shfl_up_sync(unsigned mask, T value, unsigned distance, unsigned width = 32) {
  return emu::shuffle(mask, value, emu::lane() - (emu::lane() % width >= distance ? distance : 0));
}

template <class T>
EMU_INLINE T __shfl_down_sync(unsigned mask, T value, unsigned distance, unsigned width = 32) {
  const bool inside = emu::lane() % width + distance < width;
  return emu::shuffle(mask, value, emu::lane() + (inside ? distance : 0));
}

// A lane can read earlier segments, but not later ones.
template <class T>
EMU_INLINE T __shfl_xor_sync(unsigned mask, T value, unsigned flipped, unsigned width = 32) {
  const unsigned source = emu::lane() ^ flipped % 32;
  return emu::shuffle(mask, value, source <= (emu::lane() | (width - 1)) ? source : emu::lane());
}

#define EMU_REDUCTION(name)                                                                 \
  template <class T>                                                                        \
  EMU_INLINE auto __reduce_##name##_sync(unsigned mask, T value) {                          \
    using Word = decltype(+value);                                                          \
    return Word(emu::exchange<emu::reduce_values<emu::ptx::op_##name, Word>>(mask, value)); \
  }
EMU_REDUCTION(add)
EMU_REDUCTION(min)
EMU_REDUCTION(max)
EMU_REDUCTION(and)
EMU_REDUCTION(or)
EMU_REDUCTION(xor)
#undef EMU_REDUCTION

EMU_INLINE unsigned __ballot_sync(unsigned mask, int vote) {
  return __reduce_or_sync(mask, unsigned(vote != 0) << emu::lane());
}
EMU_INLINE int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
EMU_INLINE int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

template <class T>
EMU_INLINE unsigned __match_any_sync(unsigned mask, T value) {
  return emu::exchange<emu::match_values>(mask, emu::low_bytes<emu::u64>(value));
}
