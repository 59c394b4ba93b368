// What a kernel asks of the runtime. It includes no header, so that kernels compile quickly.
#pragma once

// A collective is known by where it is called from, so all that leads up to one is inlined.
#define EMU_INLINE [[gnu::always_inline]] inline

#pragma GCC visibility push(default)
namespace emu {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 kWholeWarp = ~0u;
constexpr u8 kPoison = 0xff;  // makes a NaN in every float format

struct Entry {
  void (*run)(void* const* parameters);
  int has_static_shared;
  int parameter_sizes[8];
};

struct Allocation {
  u64 begin, end;
};

struct Launch {
  const Entry* entry;
  void* const* parameters;
  const Allocation* allocations;  // up to one that ends at 0
  u64 seed;
  int blocks, threads, shared_base, shared_bytes, seconds;
};

extern Launch launch;

// These describe the running thread.
extern u32 thread_index, block_index;
extern char* shared_memory;

// Ends the launch.
[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);

// Lets another warp run, of any block.
void yield();

// In some launches it seldom does, so that a bounded poll also runs to its end.
void yield_in_poll();

// Poisons a `__shared__` variable the first time that a block comes to it.
void claim_static_shared(void* variable, u64 bytes);

void check_global(u64 address, u32 bytes);

EMU_INLINE char* shared_pointer(u32 address, u32 bytes, u32 alignment) {
  const u32 offset = address - launch.shared_base;
  if (u64(offset) + bytes > u64(launch.shared_bytes))
    fail("shared offset %d is out of bounds: the block has %d bytes", offset, launch.shared_bytes);
  if (address % alignment) fail("shared address %u is not aligned to %u bytes", address, alignment);
  return shared_memory + offset;
}

// An operation of several lanes. The last to arrive runs `combine` for all. It gets each lane's
// operands, or null for a lane that takes no part.
struct Collective {
  enum Rule { kAnywhere, kSameInstruction, kSameInstructionNoneExited };
  const char* name;
  Rule rule;
  void (*combine)(void* const* lanes);
};
void meet(const Collective& collective, u32 mask, void* operands);

// `threads` is 0 for the whole block. Returns for how many threads `vote` held.
int barrier(u32 id, u32 threads, bool waits, bool vote);

void copy_async(char* to, const char* from, u32 bytes, u32 bytes_read);
void commit_copies();
void wait_for_copies(u32 groups_left);
void track_copies(u32 barrier);

void mbarrier_init(u32 address, u32 arrivals);
void mbarrier_arrive(u32 address, u32 expected_bytes);
bool mbarrier_test(u32 address, u32 parity, bool waits);
void copy_bytes(u32 to, const char* from, u32 bytes, u32 barrier);
void copy_box(u32 to, const void* map, const u64* coordinates, u32 barrier);

enum class Format { kF16, kBf16, kE4m3 };

// One lane's part of d = a b + c, a register to an element.
struct Fragments {
  const u64 *a, *b, *c;
  u64* d;
};
template <int kDepth, Format kFormat>
void multiply_m16n8(void* const* lanes);
template <bool kRowMajorA, bool kRowMajorB>
void multiply_m8n8k4(void* const* lanes);

// One lane's part of a wgmma.
struct GroupProduct {
  Format format;
  int columns;
  float* d;
  bool accumulates, a_in_registers, a_transposed, b_transposed;
  u64 a_descriptor, b_descriptor;
  u64 a[4];
};
void issue_product(void* const* lanes);
void commit_products(void* const* lanes);
void wait_for_products(void* const* lanes);  // takes an int: the groups that may stay in flight

}  // namespace emu
#pragma GCC visibility pop
