// Runs each CUDA thread as a fibre, in an order that is as unkind as the card's may be.
//
// A lane runs until it must wait, and a warp until none of its lanes can run. Which comes next is
// drawn at random, among a few blocks that are resident together.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "state.h"

extern "C" [[gnu::visibility("hidden")]] void switch_stacks(void** save, void* load);
asm(R"(
  .text
switch_stacks:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
)");

namespace emu {

Launch launch;
u32 thread_index, block_index;
char* shared_memory;
Thread* running;
std::deque<Warp> warps;

namespace {

constexpr int kMostResident = 6, kMostThreads = 1024;
constexpr int kSavedRegisters = 6;
// An odd number of cache lines, or the tops of all stacks would compete for the same few sets.
constexpr size_t kStackBytes = (128 << 10) + 17 * 64;
constexpr size_t kMostShared = 256 << 10;

u64 random_state;
void* host_stack;
u32 patience;  // one in so many polls yields

char* reserve(size_t bytes, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return static_cast<char*>(mmap(nullptr, bytes, protection, flags, -1, 0));
}

// It ends at an unmapped page, which stops accesses through generic pointers too.
char* poisoned_shared_memory(int rank) {
  static char* const arena = reserve((2 * kMostResident + 1) * kMostShared, PROT_NONE);
  char* const region = arena + (2 * rank + 1) * kMostShared;
  mprotect(region, kMostShared, PROT_READ | PROT_WRITE);
  const size_t bytes = (launch.shared_bytes + 127) / 128 * 128;
  return static_cast<char*>(memset(region + kMostShared - bytes, kPoison, bytes));
}

Warp* any_ready_warp() {
  Warp* chosen = nullptr;
  u32 seen = 0;
  for (Warp& warp : warps)
    if (warp.ready && random_below(++seen) == 0) chosen = &warp;
  return chosen;
}

void resume_a_lane(Warp& warp, void** save) {
  const u32 start = random_below(32);
  const u32 lane = (start + __builtin_ctzll((u64(warp.ready) << 32 | warp.ready) >> start)) % 32;
  if (running == &warp.lanes[lane]) return;
  running = &warp.lanes[lane];
  thread_index = running->index;
  block_index = warp.block->index;
  shared_memory = warp.block->shared;
  switch_stacks(save, running->stack_pointer);
}

[[noreturn]] void run_thread() {
  launch.entry->run(launch.parameters);
  running->warp->alive &= ~running->bit();
  leave_collectives();
  sleep();
  __builtin_unreachable();
}

// As `switch_stacks` would have left it, on the way into a call of `run_thread`.
void* fresh_stack(int rank, int thread) {
  static char* const stacks =
      reserve(kMostResident * kMostThreads * kStackBytes, PROT_READ | PROT_WRITE);
  void** top = reinterpret_cast<void**>(stacks + (rank * kMostThreads + thread + 1) * kStackBytes);
  *--top = nullptr;
  *--top = reinterpret_cast<void*>(run_thread);
  return top - kSavedRegisters;
}

void run_together(const u32* indices, int count) {
  std::vector<Block> blocks(count);
  warps.clear();
  for (int rank = 0; rank < count; ++rank) {
    Block& block = blocks[rank];
    block.index = indices[rank];
    block.shared = poisoned_shared_memory(rank);
    for (int index = 0; index < launch.threads; ++index) {
      if (index % 32 == 0) warps.emplace_back().index = block.live_warps++;
      Warp& warp = warps.back();
      Thread& thread = warp.lanes[index % 32];
      thread.stack_pointer = fresh_stack(rank, index);
      thread.warp = &warp;
      thread.index = index;
      warp.block = &block;
      warp.ready = warp.alive |= thread.bit();
    }
  }
  running = nullptr;
  patience = random_below(2) ? 1 : 64;
  resume_a_lane(*any_ready_warp(), &host_stack);
}

}  // namespace

u32 random_below(u32 limit) {
  random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
  return (random_state >> 32) * limit >> 32;
}

void sleep() {
  Warp* warp = running->warp;
  warp->ready &= ~running->bit();
  if (!warp->ready) warp = any_ready_warp();
  if (warp) return resume_a_lane(*warp, &running->stack_pointer);
  if (std::any_of(warps.begin(), warps.end(), [](Warp& w) { return w.alive; })) report_deadlock();
  abandon_launch();
}

void yield_to(Warp& ready) { resume_a_lane(ready, &running->stack_pointer); }

void yield() { yield_to(*any_ready_warp()); }

void yield_in_poll() {
  if (random_below(patience) == 0) yield();
}

void abandon_launch() {
  switch_stacks(&running->stack_pointer, host_stack);
  __builtin_unreachable();
}

void claim_static_shared(void* variable, u64 bytes) {
  std::vector<void*>& claimed = running->warp->block->static_shared;
  if (std::count(claimed.begin(), claimed.end(), variable)) return;
  claimed.push_back(variable);
  memset(variable, kPoison, bytes);
}

// Returns what went wrong, or null.
extern "C" const char* emulate(const Launch* wanted) {
  launch = *wanted;
  random_state = launch.seed;
  fault.clear();
  std::vector<u32> order(launch.blocks);
  std::iota(order.begin(), order.end(), 0);
  for (int i = 1; i < launch.blocks; ++i) std::swap(order[i], order[random_below(i + 1)]);

  const SignalGuard guard;
  for (int done = 0; done < launch.blocks && fault.empty();) {
    // A `__shared__` variable exists once, so it can serve only one block at a time.
    const int room = launch.entry->has_static_shared ? 1 : 1 + random_below(kMostResident);
    const int count = std::min(room, launch.blocks - done);
    run_together(&order[done], count);
    done += count;
  }
  return fault.empty() ? nullptr : fault.c_str();
}

}  // namespace emu
