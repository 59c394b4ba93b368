// Hands buffers from warp to warp, through mbarriers.
#pragma once
#include "ptx/sync.cuh"

// Which lanes of a warp arrive at an mbarrier. Where lanes read or write the buffers themselves,
// each must arrive: the compiler drops a __syncwarp that it can prove redundant, and
// compute-sanitizer then reports a race between the lanes.
enum Arrivals { kOneLane = 1, kEachLane = 32 };

template <Arrivals kArrivals>
DEVICE void arrive(u32 barrier) {
  if constexpr (kArrivals == kEachLane) {
    ptx::mbarrier_arrive(barrier);
  } else {
    __syncwarp();
    if (ptx::elect_one()) ptx::mbarrier_arrive(barrier);
  }
}

// A multi-stage producer-consumer pipeline. Each stage is a buffer with a `full` mbarrier and, 8
// bytes on, an `empty` one. `kBarriers` and `kData` are shared-memory addresses, and `init` counts
// writers and readers in warps. Each warp keeps its own copy of the stage and phase.
template <u32 kBarriers, u32 kData, int kStages, int kStageBytes, Arrivals kWriting = kOneLane,
          Arrivals kReading = kOneLane>
struct Ring {
  static constexpr u32 kBarriersEnd = kBarriers + 16 * kStages;
  static constexpr u32 kDataEnd = kData + kStages * kStageBytes;
  u32 stage = 0, phase = 0;

  DEVICE static void init(int writers, int readers) {
    UNROLL
    for (int i = 0; i < kStages; ++i) {
      ptx::mbarrier_init(kBarriers + 16 * i, kWriting * writers);
      ptx::mbarrier_init(kBarriers + 16 * i + 8, kReading * readers);
    }
  }

  DEVICE u32 data() const { return kData + stage * kStageBytes; }
  DEVICE u32 full() const { return kBarriers + 16 * stage; }
  DEVICE void wait_full() const { ptx::mbarrier_wait(full(), phase); }

  DEVICE bool is_full() const { return ptx::mbarrier_test(full(), phase); }
  DEVICE void wait_empty() const { ptx::mbarrier_wait(full() + 8, phase ^ 1); }

  DEVICE void advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }

  DEVICE void publish() {
    arrive<kWriting>(full());
    advance();
  }

  DEVICE void release() {
    arrive<kReading>(full() + 8);
    advance();
  }
};

// A ring whose barriers and buffers follow those of another.
template <class Before, int kStages, int kStageBytes, Arrivals kWriting = kOneLane,
          Arrivals kReading = kWriting>
using RingAfter =
    Ring<Before::kBarriersEnd, Before::kDataEnd, kStages, kStageBytes, kWriting, kReading>;
