// Runs one CUDA block as fibres on the CPU, with just the built-ins that the planner uses.
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(...)

struct int2 {
  int x, y;
};
struct alignas(16) int4 {
  int x, y, z, w;
};
struct {
  unsigned x;
} threadIdx;

namespace host {

constexpr int kMostThreads = 1024;
inline ucontext_t scheduler, fibres[kMostThreads];
inline int block_threads, running;
inline std::function<void()> body;

struct Barrier {
  int arrived = 0, generation = 0;

  void wait(int threads) {
    const int mine = generation;
    if (++arrived == threads) arrived = 0, ++generation;
    while (generation == mine) swapcontext(&fibres[threadIdx.x], &scheduler);
  }
};

inline Barrier block_barrier, warp_barriers[kMostThreads / 32];

// Highest thread first, so that code which forgets a barrier does not work by luck.
inline void launch(int threads, std::function<void()> kernel) {
  constexpr int kStackBytes = 64 << 10;
  static std::vector<char> stacks(kMostThreads * kStackBytes);
  static bool done[kMostThreads];
  block_threads = running = threads;
  body = kernel;
  for (int i = 0; i < threads; ++i) {
    done[i] = false;
    getcontext(&fibres[i]);
    fibres[i].uc_stack = {&stacks[i * kStackBytes], 0, kStackBytes};
    fibres[i].uc_link = &scheduler;
    makecontext(&fibres[i], +[] { body(), done[threadIdx.x] = true, --running; }, 0);
  }
  while (running > 0) {
    for (int i = threads - 1; i >= 0; --i) {
      threadIdx.x = i;
      if (!done[i]) swapcontext(&scheduler, &fibres[i]);
    }
  }
}

}  // namespace host

inline void __syncthreads() { host::block_barrier.wait(host::block_threads); }
inline void __syncwarp() { host::warp_barriers[threadIdx.x / 32].wait(32); }

template <class T, class Read>
auto exchange(T value, Read read) {
  static T values[host::kMostThreads];
  values[threadIdx.x] = value;
  __syncwarp();
  const auto result = read(values + threadIdx.x / 32 * 32, int(threadIdx.x % 32));
  __syncwarp();
  return result;
}

template <class T>
T __shfl_sync(unsigned, T value, int from) {
  return exchange(value, [&](T* warp, int) { return warp[from]; });
}

template <class T>
T __shfl_up_sync(unsigned, T value, int distance) {
  return exchange(
      value, [&](T* warp, int lane) { return warp[lane < distance ? lane : lane - distance]; });
}

inline unsigned __match_any_sync(unsigned, int value) {
  return exchange(value, [&](int* warp, int) {
    unsigned alike = 0;
    for (int i = 0; i < 32; ++i) alike |= unsigned(warp[i] == value) << i;
    return alike;
  });
}

using std::max, std::min;
template <class T>
void atomicAdd(T* to, T value) {
  *to += value;
}
inline void atomicMax(int* to, int value) { *to = max(*to, value); }
inline void atomicMin(int* to, int value) { *to = min(*to, value); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline void __trap() { std::abort(); }
