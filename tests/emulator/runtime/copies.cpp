// Asynchronous copies, and the mbarriers that track them. A copy poisons its destination at once,
// and lands only when a thread waits for it.
#include <cstring>

#include "state.h"

namespace emu {
namespace {

// As `tensor_maps.py` packs it. Axis 0 is contiguous, and strides are in bytes.
struct TensorMap {
  const char* data;
  long sizes[4], strides[4], box[4];

  u32 row_bytes() const { return box[0] * strides[0]; }
  u32 box_bytes() const { return row_bytes() * box[1] * box[2] * box[3]; }
};

Mbarrier& mbarrier_at(u32 address) {
  auto& mbarriers = running->warp->block->mbarriers;
  const auto found = mbarriers.find(address);
  if (found == mbarriers.end()) fail("no mbarrier was initialised at %u", address);
  return found->second;
}

void wake_waiters(Mbarrier& barrier) {
  for (Thread* thread : barrier.waiting) thread->warp->ready |= thread->bit();
  barrier.waiting.clear();
}

void advance_if_complete(Mbarrier& barrier) {
  if (barrier.pending || barrier.bytes) return;
  barrier.pending = barrier.arrivals;
  barrier.phase ^= 1;
  wake_waiters(barrier);
}

void land(const BoxCopy& copy, const TensorMap& map) {
  const u32 width = map.row_bytes();
  for (u32 offset = 0; offset < map.box_bytes(); offset += 16) {
    const char* from = map.data;
    bool inside = true;
    long rest = offset / map.strides[0];
    for (int axis = 0; axis < 4; rest /= map.box[axis++]) {
      const long index = copy.coordinates[axis] + rest % map.box[axis];
      inside &= index >= 0 && index < map.sizes[axis];
      from += index * map.strides[axis];
    }
    char* const to = shared_pointer(swizzled(copy.to + offset, width), 16, 16);
    if (inside) check_global(reinterpret_cast<u64>(from), 16);
    inside ? memcpy(to, from, 16) : memset(to, 0, 16);
  }
}

void land(const Copy& copy) {
  memset(copy.to, 0, copy.bytes);
  if (copy.bytes_read) memcpy(copy.to, copy.from, copy.bytes_read);
}

void land_copies(Mbarrier& barrier) {
  for (const BoxCopy& copy : barrier.copies) {
    const TensorMap& map = *static_cast<const TensorMap*>(copy.map);
    land(copy, map);
    barrier.bytes -= map.box_bytes();
    advance_if_complete(barrier);
  }
  barrier.copies.clear();
  for (const Copy& copy : barrier.byte_copies) {
    land(copy);
    barrier.bytes -= copy.bytes;
    advance_if_complete(barrier);
  }
  barrier.byte_copies.clear();
}

}  // namespace

void copy_async(char* to, const char* from, u32 bytes, u32 bytes_read) {
  if (bytes_read) check_global(reinterpret_cast<u64>(from), bytes_read);
  memset(to, kPoison, bytes);
  running->copies.add({to, from, bytes, bytes_read});
}

void commit_copies() { running->copies.commit(); }

void wait_for_copies(u32 groups_left) {
  running->copies.wait(groups_left, [](const Copy& copy) { land(copy); });
}

// The mbarrier takes the copies over, so only a wait for it lands them.
void track_copies(u32 barrier_address) {
  Mbarrier& barrier = mbarrier_at(barrier_address);
  running->copies.commit();
  running->copies.wait(0, [&](const Copy& copy) {
    barrier.byte_copies.push_back(copy);
    barrier.bytes += copy.bytes;
  });
  wake_waiters(barrier);
}

void copy_bytes(u32 to, const char* from, u32 bytes, u32 barrier_address) {
  check_global(reinterpret_cast<u64>(from), bytes);
  char* const landing = shared_pointer(to, bytes, 16);
  memset(landing, kPoison, bytes);
  Mbarrier& barrier = mbarrier_at(barrier_address);
  barrier.byte_copies.push_back({landing, from, bytes, bytes});
  wake_waiters(barrier);
}

void copy_box(u32 to, const void* map, const u64* at, u32 barrier_address) {
  const u32 bytes = static_cast<const TensorMap*>(map)->box_bytes();
  memset(shared_pointer(to, bytes, 128), kPoison, bytes);
  Mbarrier& barrier = mbarrier_at(barrier_address);
  barrier.copies.push_back({to, map, {int(at[0]), int(at[1]), int(at[2]), int(at[3])}});
  wake_waiters(barrier);
}

void mbarrier_init(u32 address, u32 arrivals) {
  memset(shared_pointer(address, 8, 8), kPoison, 8);
  running->warp->block->mbarriers[address] = {int(arrivals), int(arrivals)};
}

void mbarrier_arrive(u32 address, u32 expected_bytes) {
  Mbarrier& barrier = mbarrier_at(address);
  if (barrier.pending == 0) fail("the mbarrier at %u gets more arrivals than it expects", address);
  barrier.bytes += expected_bytes;
  --barrier.pending;
  Thread* const waiter = barrier.waiting.empty() ? nullptr : barrier.waiting.front();
  advance_if_complete(barrier);
  // A buffer that is released too early must be taken at once for that to show.
  if (waiter && barrier.waiting.empty() && random_below(2)) yield_to(*waiter->warp);
}

bool mbarrier_test(u32 address, u32 parity, bool waits) {
  Mbarrier& barrier = mbarrier_at(address);
  running->site = __builtin_return_address(0);
  running->waits_for = "mbarrier.try_wait";
  while (barrier.phase == parity) {
    if (waits || random_below(2)) land_copies(barrier);
    if (barrier.phase != parity) break;
    if (!waits) return yield(), false;
    barrier.waiting.push_back(running);
    sleep();
  }
  return true;
}

}  // namespace emu
