// Where threads wait for each other: a warp's collectives, and a block's named barriers.
#include "state.h"

namespace emu {
namespace {

// Runs the collective that `first` waits at, if all of its lanes have come.
bool complete(Warp& warp, const Thread& first) {
  const u32 members = first.mask & warp.alive;
  if (members & ~warp.meeting) return false;
  const Collective& collective = *first.collective;
  void* operands[32] = {};
  for (u32 left = members; left; left &= left - 1) {
    const int lane = __builtin_ctz(left);
    const Thread& other = warp.lanes[lane];
    if (other.mask != first.mask) return false;
    if (other.collective != &collective ||
        (other.site != first.site && collective.rule != Collective::kAnywhere))
      fail("a warp has diverged: thread %u is at %s%s\n  but thread %u is at %s%s", first.index,
           collective.name, location(first.site).c_str(), other.index, other.collective->name,
           location(other.site).c_str());
    operands[lane] = warp.operands[lane];
  }
  if (collective.rule == Collective::kSameInstructionNoneExited && members != kWholeWarp)
    fail("%s needs a whole warp, and has the lanes %#x", collective.name, members);
  warp.meeting &= ~members;
  warp.ready |= members;
  if (collective.combine) collective.combine(operands);
  return true;
}

[[gnu::always_inline]] inline void meet_at(const void* site, const Collective& collective, u32 mask,
                                           void* operands) {
  Thread& thread = *running;
  Warp& warp = *thread.warp;
  if (!(mask & thread.bit())) fail("the mask %#x of %s lacks this lane", mask, collective.name);
  thread.site = site;
  thread.collective = &collective;
  thread.waits_for = collective.name;
  thread.mask = mask;
  warp.operands[thread.index % 32] = operands;
  warp.meeting |= thread.bit();
  const bool is_last = !(mask & warp.alive & ~warp.meeting) && complete(warp, thread);
  if (!is_last || !(warp.ready & thread.bit())) sleep();
}

void release_if_full(const Block& block, Barrier& barrier) {
  if (barrier.arrived < (barrier.threads ? barrier.threads : 32 * block.live_warps)) return;
  for (Warp* warp : barrier.waiting) warp->ready = warp->alive, warp->votes = barrier.votes;
  barrier.waiting.clear();
  barrier.arrived = barrier.votes = 0;
}

struct Arrival {
  u32 id, threads;
  bool waits, vote;
};

// A barrier counts whole warps, however many of their lanes have exited.
void arrive_as_warp(void* const* lanes) {
  Warp& warp = *running->warp;
  const Arrival& first = *static_cast<Arrival*>(lanes[__builtin_ctz(warp.alive)]);
  if (first.id >= 16 || first.threads % 32)
    fail("there is no barrier %u of %u threads", first.id, first.threads);
  Barrier& barrier = warp.block->barriers[first.id];
  auto size = [&](u32 threads) { return threads ? threads : 32 * warp.block->live_warps; };
  if (barrier.arrived && size(barrier.threads) != size(first.threads))
    fail("barrier %u is in use for %u threads, not %u", first.id, size(barrier.threads),
         size(first.threads));
  for (int lane = 0; lane < 32; ++lane) {
    const auto* own = static_cast<Arrival*>(lanes[lane]);
    if (own && own->id != first.id) fail("a warp names barriers %u and %u", first.id, own->id);
    barrier.votes += own && own->vote;
  }
  barrier.threads = first.threads;
  barrier.arrived += 32;
  if (first.waits) warp.ready = 0, barrier.waiting.push_back(&warp);
  release_if_full(*warp.block, barrier);
}

}  // namespace

void meet(const Collective& collective, u32 mask, void* operands) {
  meet_at(__builtin_return_address(0), collective, mask, operands);
}

int barrier(u32 id, u32 threads, bool waits, bool vote) {
  static constexpr Collective kBarrier = {"bar", Collective::kSameInstruction, arrive_as_warp};
  Arrival arrival = {id, threads, waits, vote};
  meet_at(__builtin_return_address(0), kBarrier, kWholeWarp, &arrival);
  // Or the last warp to arrive would always be the first to leave.
  if (waits && running->warp->ready == running->warp->alive) yield();
  return running->warp->votes;
}

// The others no longer wait for a thread that has exited.
void leave_collectives() {
  Warp& warp = *running->warp;
  for (const Thread& thread : warp.lanes)
    if (thread.warp && warp.meeting & thread.bit()) complete(warp, thread);
  if (warp.alive) return;
  --warp.block->live_warps;
  for (Barrier& barrier : warp.block->barriers)
    if (barrier.arrived) release_if_full(*warp.block, barrier);
}

}  // namespace emu
