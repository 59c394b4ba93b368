// Loads a work item's K and V tiles alternately: one is in flight while the other is multiplied.
#pragma once
#include "kernels/generic/copy.cuh"

namespace generic {

template <class Path>
class Loader {
  // A warp copies consecutive keys of each tile, in runs that never cross a page.
  static constexpr int kOwnKeys = Path::kKeys / (Path::kTeamsShareHead ? Path::kWarps : 1);
  static constexpr int kOwnRunKeys = least(kOwnKeys, kRunKeys), kRuns = kOwnKeys / kOwnRunKeys;
  static constexpr int kStepsPerLookup = 32 / kRuns;
  static_assert(Path::kBuffers == 2 || !kCopiesAsync);

  const AttentionParams& p;
  const int warp;
  Task& task;
  CacheCopy<Cache, typename Path::KeyOperand, kOwnKeys, kHeadSize> key_copy;
  CacheCopy<ValueCache, Operand, kOwnKeys, kValueSize> value_copy;

 public:
  DEVICE Loader(const AttentionParams& p, int warp) : p(p), warp(warp), task(task_of(warp)) {
    start_keys(0);
  }

  // Waits for a step's keys, which stay until `values`.
  DEVICE u32 keys(int step) {
    if (Path::kBuffers == 1) Path::sync();
    key_copy.land(own_keys());
    Path::sync();
    value_copy.start(own_values(), source(step, value_tensor(p)));
    return Path::keys(warp);
  }

  // Waits for its values, which stay until `keys`.
  DEVICE u32 values(int step, bool last) {
    if (Path::kBuffers == 1) Path::sync();
    value_copy.land(own_values());
    Path::sync();
    // Past the end, a copy into registers reads nothing. Skipping it would keep those registers'
    // old values live around the loop.
    if (!kCopiesAsync || !last) start_keys(step + 1);
    return Path::values(warp);
  }

 private:
  DEVICE int own_row() const { return Path::kTeamsShareHead ? warp * kOwnKeys : 0; }
  DEVICE u32 own_keys() const { return Path::keys(warp) + own_row() * kKeyPitch; }
  DEVICE u32 own_values() const { return Path::values(warp) + own_row() * kValuePitch; }

  DEVICE void start_keys(int step) {
    if (u32(step) % kStepsPerLookup == 0) look_up(step);
    key_copy.start(own_keys(), source(step, key_tensor(p)));
  }

  // One trip to the block table serves many steps, a run to a lane.
  DEVICE void look_up(int step) {
    const int lane = lane_index();
    const int first = task.key(step + lane / kRuns) + own_row() + lane % kRuns * kOwnRunKeys;
    task.places[lane] = task.lookup.find(p, first, kOwnRunKeys);
    __syncwarp();
  }

  struct Source {
    const char* runs[kRuns];
    i64 token_stride;
    u32 from_begin, width;

    DEVICE SourceRow operator()(int first, u32 offset) const {
      return {
          runs[first / kOwnRunKeys] + offset * token_stride + first % kOwnRunKeys * token_stride,
          from_begin + offset + first < width};
    }
  };

  DEVICE Source source(int step, KvTensor tensor) const {
    const Span wanted = task.lookup.wanted;
    Source rows = {{},
                   tensor.token_stride,
                   u32(task.key(step) + own_row() - wanted.begin),
                   u32(wanted.end - wanted.begin)};
    UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const KeyPlace at = task.places[u32(step) % kStepsPerLookup * kRuns + run];
      rows.runs[run] = tensor.row(at, task.kv_head);
    }
    return rows;
  }
};

}  // namespace generic
