// The threads, warps and blocks of the launch in progress.
#pragma once
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "interface.h"

#pragma GCC visibility push(hidden)
namespace emu {

// Asynchronous operations, which complete in the groups that they were committed in.
template <class Operation>
class InFlight {
  std::vector<Operation> operations;
  std::vector<size_t> group_ends;

 public:
  Operation& add(const Operation& operation) { return operations.emplace_back(operation); }
  void commit() { group_ends.push_back(operations.size()); }

  template <class Complete>
  void wait(size_t groups_left, Complete complete) {
    if (group_ends.size() <= groups_left) return;
    const size_t count = group_ends[group_ends.size() - groups_left - 1];
    for (size_t i = 0; i < count; ++i) complete(operations[i]);
    operations.erase(operations.begin(), operations.begin() + count);
    group_ends.erase(group_ends.begin(), group_ends.end() - groups_left);
    for (size_t& end : group_ends) end -= count;
  }
};

// TMA and wgmma permute the 16-byte chunks of rows of `width` bytes by bits 7 and up of the
// address.
inline u32 swizzled(u32 address, u32 width) { return address ^ (address >> 3 & (width - 16)); }

struct Copy {
  char* to;
  const char* from;
  u32 bytes, bytes_read;
};

struct BoxCopy {
  u32 to;
  const void* map;
  int coordinates[4];
};

// A warp's sixteen rows of a wgmma.
struct WarpProduct {
  GroupProduct shape;
  float* d[32];
  float a[32][16];       // [depth][row]
  std::vector<float> b;  // empty until shared memory is read
};

struct Warp;
struct Block;

struct Thread {
  void* stack_pointer;
  Warp* warp;
  u32 index;
  // What it last waited for, and where.
  const char* waits_for;
  const void* site;
  const Collective* collective;
  u32 mask;
  InFlight<Copy> copies;

  u32 bit() const { return 1u << index % 32; }
};

struct Warp {
  Block* block;
  int index;
  u32 alive, ready, meeting;  // a bit per lane
  int votes;                  // the result of its last barrier
  void* operands[32];
  Thread lanes[32];
  InFlight<WarpProduct> products;
};

struct Barrier {
  u32 threads, arrived;
  int votes;
  std::vector<Warp*> waiting;
};

struct Mbarrier {
  int arrivals, pending, bytes;
  u32 phase;
  std::vector<BoxCopy> copies;
  std::vector<Copy> byte_copies;
  std::vector<Thread*> waiting;
};

struct Block {
  u32 index;
  char* shared;
  u32 live_warps;
  Barrier barriers[16];
  std::map<u32, Mbarrier> mbarriers;
  std::vector<void*> static_shared;
};

extern Thread* running;
extern std::deque<Warp> warps;  // of the resident blocks

// scheduler.cpp
u32 random_below(u32 limit);
void yield_to(Warp& ready);
void sleep();  // until the lane's bit in `ready` is set again
[[noreturn]] void abandon_launch();

// sync.cpp
void leave_collectives();

// faults.cpp
extern std::string fault;
std::string location(const void* return_address);
[[noreturn]] void report_deadlock();

// While one exists, a crash or a hang in the calling thread ends the launch, not the process.
struct SignalGuard {
  SignalGuard();
  ~SignalGuard();
};

}  // namespace emu
#pragma GCC visibility pop
